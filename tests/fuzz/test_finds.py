"""Inputs that once broke a target's invariant."""

import json
import shutil
from pathlib import Path

import pytest

from opmesh._checkpoint import index, restore, shards
from opmesh._projects.project import ProjectSource
from opmesh_coordinator.jobs import trees
from opmesh_coordinator.jobs.folders import JobFolders
from opmesh_protos.v1.project_pb2 import FileEntry, FileTree
from opmesh_runtime.base.errors import DataLossError, InvalidArgumentError
from opmesh_runtime.jobs import manifest
from opmesh_runtime.membership import cluster_file
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.tensors.meta import dtype_named
from tests.fuzz import input_states, targets

RANGE = {"type": "range", "items": [0, 1 << 50, 1]}


@pytest.mark.parametrize("zone", ["eth0\udcff", "a b", "a\0", "a]", "a" * 64])
def test_the_zone_of_an_address_is_the_name_of_an_interface(zone):
    assert Address.parse("[fe80::1%eth0.2]:1").host == "fe80::1%eth0.2"
    with pytest.raises(ValueError, match="not the name of an interface"):
        Address.parse(f"[fe80::1%{zone}]:1")


@pytest.mark.parametrize(
    "text",
    ['w: ["\\UFFFFFFFF"]', 'w: ["\\U00110000"]', f"%YAML 1.{'9' * 5000}\n---\nw: []"],
    ids=len,
)
def test_yaml_with_an_escape_or_a_number_out_of_range_is_refused(text):
    with pytest.raises(ValueError, match=r"neither JSON nor YAML.*out of range"):
        cluster_file.read_server_def(text)


def interpret(node, files):
    state = {"type": "dict", "entries": {"x": node}}
    text = index.render({"shards": {}, "state": state, "processes": []})
    return restore.interpret(index.parse(text, "it"), files, "it")


@pytest.mark.parametrize(
    "node",
    [
        *({"type": kind, "items": RANGE} for kind in ("tuple", "Size", "complex", "range")),
        {"type": "deque", "items": RANGE, "maxlen": 1},
        {"type": "dict", "keys": RANGE, "items": []},
        {"type": "dict", "keys": [], "items": RANGE},
        {"type": "numpy.dtype", "dtype": {"type": "tuple", "items": ["<f4", RANGE]}},
    ],
    ids=json.dumps,
)
def test_a_range_in_an_index_cannot_stand_for_a_list(node):
    with pytest.raises(DataLossError, match=r"not a list|more than names and sizes"):
        interpret(node, {})


def part(dtype, *shape):
    return {"dtype": dtype, "shape": shape, "shard": "shard", "name": f"{dtype}{shape}"}


def assert_damaged(node, words):
    parts = node.get("parts", ())
    forms = {p["name"]: shards.form_of(dtype_named(p["dtype"]), p["shape"]) for p in parts}
    with pytest.raises(DataLossError, match=words):
        interpret(node, {"shard": (None, forms)})


@pytest.mark.parametrize("dtype", ["|S0", "<U0", "|V0", []], ids=str)
def test_elements_of_no_size_cannot_be_countless(dtype):
    node = {"type": "numpy.array", "dtype": dtype, "shape": [1 << 40], "parts": [part("uint8", 0)]}
    assert_damaged(node, "wrong size")


def test_a_numpy_dtype_cannot_add_axes_to_its_array():
    dtype = {"type": "tuple", "items": ["<f4", 2]}
    node = {"type": "numpy.array", "dtype": dtype, "shape": [1], "parts": [part("uint8", 8)]}
    assert_damaged(node, "wrong size")


def test_a_numpy_dtype_that_does_not_parse_is_damage():
    assert_damaged({"type": "numpy.dtype", "dtype": "(2,,)f4,"}, "is damaged")


@pytest.mark.parametrize(
    ("layout", "dtype", "parts"),
    [
        ("sparse_coo", "float64", [part("int64", 1, 1), part("float32", 1), part("bool")]),
        ("sparse_csr", "int64", [part("int64", 3), part("int64", 1), part("float32", 1)]),
        ("per_tensor_affine", "quint8", [part("int8", 2), part("float64"), part("int64")]),
        ("per_tensor_affine", "qint8", [part("int8", 3), part("float64"), part("int64")]),
    ],
)
def test_a_tensor_in_parts_must_be_what_the_index_says(layout, dtype, parts):
    """A restore checks what fits by the index alone, before it changes anything."""
    node = {"type": "tensor", "layout": layout, "dtype": dtype, "shape": [2], "parts": parts}
    assert_damaged(node, "another shape or dtype")


@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("ignore_files", b"*" * 80 + b"x"),
        ("requirements", b"-f loop"),
        ("requirements", b"a" + b" " * 200_000 + b"[" * 200_000),
        ("state_files", b"a\x9d\xf5"),
        ("job_folders", b"\0\x97u\x9f"),
        ("job_folders", b"\x0172Q"),
        ("job_folders", b"\2\xe5j\x8e\xe4\xa5*"),
        ("weights", rb'{"index": {"weight_map": {"bias": "\ud800"}}}'),
        ("rendezvous", b'{"own": 0, "card": ["of", "another", "version"]}'),
        ("control_sockets", b"\3\x80\0\0\0"),
        ("archives", b"\2\1\6\3\2\1\0\3\0"),
        ("archives", b"\0\x08\0\xc3\1\0\0\x09\0"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_the_target_holds(name, data):
    targets.load(name).check(data)


def test_a_file_in_two_encodings_is_refused_by_name(tmp_path):
    """As `>>` leaves it, in a shell other than the one that made it."""
    (tmp_path / ".gitignore").write_bytes("*.pt\r\n".encode("utf-16") + b"data\n")
    with pytest.raises(InvalidArgumentError, match=r"\.gitignore begins as utf-16"):
        ProjectSource(tmp_path)
    (pip := tmp_path / "pip.txt").write_bytes(b"einops\n" + "timm\r\n".encode("utf-16-le"))
    with pytest.raises(InvalidArgumentError, match=r"Line 2 of .*pip\.txt .* not text"):
        ProjectSource(pip=pip)


@pytest.mark.parametrize("path", [trees.CONFLICTS, b"/".join([b"a" * 204] * 5)], ids=len)
def test_any_file_that_two_workers_wrote_can_be_downloaded(path):
    written = [FileEntry(path=path, digest=bytes([n]) * 32) for n in (1, 2)]
    copies = {str(n): FileTree(entries=[entry]) for n, entry in enumerate(written)}
    manifest.check_tree(joined := trees.changes(FileTree(), copies))
    assert [e.digest for e in joined.entries if e.digest] == [e.digest for e in written]


def test_a_damaged_list_of_a_jobs_files_is_named_and_costs_no_file(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "coordinator/jobs/format_1", root := tmp_path / "j")
    (job,) = [path for path in root.iterdir() if path.is_dir()]
    (job / "script").write_bytes(b"\xff")
    folders, before = JobFolders(root), set(job.glob("files/*"))
    with pytest.raises(DataLossError, match=r"script, .* is damaged"), folders.in_use(job.name):
        folders.outputs(job.name)
    assert set(job.glob("files/*")) == before


def test_a_damaged_state_of_an_input_is_refused():
    state = json.loads(input_states.SEEDS[0])
    far = json.loads(state["now"]["numpy"])
    far["state"]["pos"] = 1 << 30
    with pytest.raises(InvalidArgumentError, match="does not fit the generator numpy"):
        input_states.make(False).load_state_dict({**state, "now": {"numpy": json.dumps(far)}})
    del state["position"]["start"]
    with pytest.raises(InvalidArgumentError, match="damaged: 'start' is missing"):
        input_states.make(False).load_state_dict(state)
