"""An index is refused as damaged or too new, or all its values can be read, as it describes them.

An input is the fields that differ from a real index's. It is given the right checksum.
"""

import contextlib
import json
import warnings
from pathlib import Path

from opmesh._checkpoint import index, restore, shards, state_tree, stored
from opmesh_runtime.base.device_spec import LOCAL_TASK
from opmesh_runtime.base.errors import DataLossError, FailedPreconditionError
from tests.fuzz import mutation

FOLDER = Path(__file__).parents[1] / "client/checkpoint/format_1"
_REAL = json.loads((FOLDER / index.NAME).read_bytes())
_BASE = {"shards": _REAL["shards"], "state": {"type": "dict", "entries": {}}, "processes": []}
_REFUSALS = (DataLossError, FailedPreconditionError)


def _verified(name, shard):
    stamp, forms = shards.verify(str(FOLDER / name), shard["bytes"], shard["sha256"])
    return stored.ShardFile(str(FOLDER / name), stamp, "", LOCAL_TASK, private=False), forms


def _pair(key, item):
    return {"type": "dict", "keys": [{"type": "tuple", "items": key}], "items": [item]}


def holding(node):
    return json.dumps({"state": {"type": "dict", "entries": {"x": node}}}).encode()


_FILES = {name: _verified(name, shard) for name, shard in _REAL["shards"].items()}
_NODES = [n for n in mutation.nodes(_REAL["state"]) if isinstance(n, dict) and "type" in n]
_TENSOR = next(node for node in _NODES if node["type"] == "tensor")
_LATEST = json.loads((FOLDER.with_name("format_2") / index.NAME).read_bytes())
SEEDS = [
    *dict.fromkeys(holding(node) for node in _NODES if len(str(node)) < 1200),
    json.dumps({"processes": _REAL["processes"]}).encode(),
    json.dumps({"processes": _LATEST["processes"]}).encode(),
    json.dumps({"gradients": _pair(["x"], _pair(["weight"], _TENSOR))}).encode(),
    json.dumps({"format_version": 1, "shards": _REAL["shards"]}).encode(),
]
_RANGE = {"type": "range", "items": [0, 1 << 40, 1]}
_DTYPES = [
    *("qint8", "bits8", "|V0", "|S0", "<U0", "|O", "<U99999999", "(2,,)f4,", "a4", "<M8[0s]"),
    *([], [["a", "<f4", [1 << 20]]], {"type": "tuple", "items": ["<f4", 2]}),
]
mutate = mutation.of_json(
    [
        _REAL,
        {"items": _RANGE, "keys": _RANGE, "shape": [1 << 40], "value": "cuda:999"},
        *({"dtype": dtype} for dtype in _DTYPES),
        *({"layout": layout} for layout in stored.PARTS),
    ]
)


def check(data):
    with contextlib.suppress(*_REFUSALS):
        index.parse(data, "it")
    try:
        text = index.render({**_BASE, **json.loads(data)})
    except (ValueError, TypeError, RecursionError):
        return
    with contextlib.suppress(*_REFUSALS), warnings.catch_warnings(action="ignore"):
        checkpoint = restore.interpret(index.parse(text, "it"), _FILES, "it")
        for _, leaf in state_tree.leaves([checkpoint.state, checkpoint.gradients]):
            if isinstance(leaf, stored.StoredTensor):
                value = stored.read(leaf)
                assert (tuple(value.shape), value.dtype) == (leaf.shape, leaf.dtype)
        stored.read(checkpoint.state)
