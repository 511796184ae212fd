"""States that the checkpoint tests share. The stored fixture of format 1 holds `everything()`."""

import json
import math
from collections import Counter, OrderedDict, deque

import numpy as np
import torch

from opmesh._checkpoint import index


def everything():
    weight = torch.arange(6.0).view(2, 3)
    module = OrderedDict(weight=weight, tied=weight)
    module._metadata = OrderedDict({"": {"version": 2}})
    return {
        "module": module,
        "transposed": weight.t(),
        "bfloat16": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "complex128": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3, dtype=torch.complex64),
        "sparse": torch.eye(3).to_sparse(),
        "numbers": [0, -(3**200), 0.1, -0.0, math.inf, -math.inf, math.nan, 1 - 2j, True, None],
        "text": ("é\ud800", b"\x00\xff", bytearray(b"a"), {"type": "tensor"}),
        "keys": {1: "int", "1": "str", (2, None): [{}], 0.5: ()},
        "milestones": Counter({30: 1, 80: 2}),
        "collections": [{1, 2}, frozenset("a"), deque([1], maxlen=4), range(1, 9, 2)],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([2, 3])],
        "numpy": [
            np.float64(0.25),
            np.str_("ab"),
            np.dtype(">i2"),
            np.arange(6, dtype=np.uint16).reshape(2, 3).T,
            np.array([(1, 2.0)], dtype=[("a", "<i4"), ("b", "<f8")]),
            np.empty((0, 2)),
        ],
        "__metadata__": torch.ones(1),
        3: "a key that is a number",
    }


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, dict):
        assert_identical(list(ours.items()), list(theirs.items()))
        assert getattr(ours, "_metadata", None) == getattr(theirs, "_metadata", None)
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    else:
        assert repr(ours) == repr(theirs)


def index_of(folder):
    return json.loads((folder / index.NAME).read_text())


def shards_in(folder):
    return sorted(folder.glob("*.safetensors"))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
