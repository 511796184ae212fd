import json

import pytest
import yaml

from opmesh_runtime.base.limits import MAX_CLUSTER_FILE_BYTES
from opmesh_runtime.membership.cluster_file import (
    normalize,
    read_server_def,
    read_unnormalized,
    to_document,
)
from opmesh_runtime.membership.spec import ServerDef

JOBS = {"ps": {10: "10:22"}, "no": ["[::1]:7471", "node-b:7471"]}
JSON = json.dumps(JOBS, indent="\t") + "\n"
YAML = "# Café's cluster\nps:\n  010: 10:22\nno:\n  - [::1]:7471  # or [::2]:1\n  - node-b:7471\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", " \t\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", [JSON, YAML], ids=["json", "yaml"])
def test_how_a_file_was_saved_makes_no_difference(text, encoding, newline):
    assert read_server_def(text.replace("\n", newline).encode(encoding)) == ServerDef(JOBS)


@pytest.mark.parametrize(
    "text",
    [
        '{"cluster": {"ps": {"10": "10:22"}, "no": ["[::1]:7471", "node-b:7471"]},'
        ' "task": {"type": "ps", "index": "10"}, "environment": "cloud"}',
        '{" ps ": {" 10 ": " 10:22 "}, "no": ["GRPC://[0:0::0001]:7471/", "grpc://Node-B: 7471"]}',
        "{\n\t'ps': {10: '10:22'},\n\t'no': [' [::1]:7471', 'node-b:7471',],\n}",
        '// Ours\n{"ps": {"10": "10:22"}, // One\n"no": ["[::1]:7471", "grpc://node-b:7471"]}',
        "---\nps: {10: 10:22}\nno: [[::1]:7471, node-b:7471]",
        "version: 9\ndevice_filters:\ncluster:\n  ps:\t{10: 10:22}\n"
        "  no:\n    1: node-b:7471\n    0: grpc://[::1]:7471/",
    ],
)
def test_how_a_file_was_typed_makes_no_difference(text):
    assert read_server_def(text) == ServerDef(JOBS)


def test_a_jobs_case_makes_no_difference_unless_it_is_running_so():
    text = "cluster: {' Worker': [a:1], PS: [b:1], Feed: [c:1]}\n"
    text += "device_filters: {WORKER: [/job:Ps/task:0, /job:feed]}"
    jobs = {"worker": ["a:1"], "ps": ["b:1"], "Feed": ["c:1"]}
    assert read_server_def(text) == ServerDef(jobs, {"worker": ["/job:ps/task:0", "/job:Feed"]})
    beside_others = normalize(read_unnormalized(text), running=["Worker", "feed"])
    assert set(beside_others.cluster.as_dict()) == {"Worker", "ps", "feed"}
    with pytest.raises(ValueError, match="'worker' is given twice"):
        read_server_def("{worker: [a:1], Worker: [b:1]}")


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
@pytest.mark.parametrize("jobs", [JOBS, {}, {"cluster": ["a:1"], "null": ["b:1"]}])
def test_what_is_written_is_read_back(dump, jobs):
    server_def = ServerDef(jobs, {"no": ["/job:ps", "cpu"], "/job:ps/task:10": []})
    assert read_server_def(dump(to_document(server_def))) == server_def


def test_an_alias_may_share_a_filter():
    text = "cluster: {}\ndevice_filters:\n  a: &servers [/job:ps]\n  b: *servers"
    assert read_server_def(text) == ServerDef({}, {"a": ["/job:ps"], "b": ["/job:ps"]})


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
REFUSALS = [
    ("", "empty"),
    ("# nothing\n", "empty"),
    ("{}", "empty"),
    ("worker:", "'worker' needs a list"),
    ("worker:\n  0:", "task:0 has no address"),
    ("- a:1", "must be a mapping"),
    ("worker: [node-a]", "task:0: 'node-a'.*no port"),
    ("worker:\n- [::1]", r"'\[::1\]'.*no port"),
    ("worker:\n- fe80::1:7471", "needs brackets"),
    ("worker: [a:1, A:1]", "a:1 is repeated"),
    ("worker: {-1: a:1}", "'-1', which is negative"),
    ("worker: {0x1: a:1}", "'0x1', which is not a whole number"),
    ("worker: {yes: a:1}", "'yes', which is not a whole number"),
    ("worker: {1: a:1, 01: b:1}", "task:1 is given twice"),
    ("worker: [a:1]\nworker: [b:1]", "'worker' is given twice"),
    ('{"worker": {"0": "a:1", "0": "b:1"}}', "'0' is given twice"),
    ("clutser: {worker: [a:1]}", "'clutser' is unknown. Did you mean 'cluster'"),
    ("cluster: {}\ndevice-filter: {}", "Did you mean 'device_filters'"),
    ("cluster:\nworker: [a:1]", "'worker' is unknown.*Jobs go under cluster"),
    ("device_filters: {worker: []}", 'no "cluster"'),
    ('{"worker": ["a:1"\n"b:1"]}', "not valid JSON.*line 2"),
    ("worker:\n  - a:1\n - b:1", "neither JSON nor YAML.*line 3"),
    ("worker:\n\t- a:1", "Line 2 is indented with a tab"),
    ("a: [a:1]\n---\nb: [b:1]", "single document"),
    ("? [a]\n: [a:1]", "line 1 is not a name"),
    ("worker: !!python/object/apply:os.getcwd [x]", "no port"),
    (b"\x89PNG\x00\x01", "neither JSON nor YAML"),
    (BOMB, "aliases expanded"),
    ("a: &a [*a]", "nested too deeply"),
    ("[" * 100_000, "nested too deeply"),
    ("a:\n" + "- " * 5_000, "nested too deeply"),
    (" " * (MAX_CLUSTER_FILE_BYTES + 1), "too large"),
]


@pytest.mark.parametrize(("text", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_mistake_is_refused_by_name(text, message):
    with pytest.raises(ValueError, match=message):
        read_server_def(text)
