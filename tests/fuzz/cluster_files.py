"""A file is refused with a ValueError, or means the same once it is written out or sent."""

import json

from opmesh_runtime.membership import cluster_file
from opmesh_runtime.membership.spec import server_def_from_proto, server_def_to_proto
from tests.fuzz import mutation

SEEDS = [
    b'{"cluster": {"chief": ["a:1"], "worker": {"3": "[::1]:2"}}, "task": {"type": "worker", '
    b'"index": "3"}}',
    b'\xef\xbb\xbf{"worker": ["grpc://a:1", // why\r\n "b:2",]}',
    b"version: 3\ncluster:\n  ps: &p [a:1, [fe80::1%eth0]:2]\n  worker:\n    0: b:1 # c\n"
    b"device_filters:\n  worker: &f [/job:ps]\n  /job:ps/task:0: *f\n",
    "worker:\n- 'a:1'\n- \"b:\\x32\"\n".encode("utf-16"),
]
mutate = mutation.of_text(
    [
        *"{}[]:,\"'#&*!|>?-%@ \t\n\r\0\x85\xa0\ufeff\udcff09",
        *("null", "true", "1e999", "NaN", "&a ", "*a", "<<: ", "---\n", "!!int ", "%YAML 1.", "//"),
        *("\\u", "\\ud800", "\\U", "\\UFFFFFFFF", "\\x", "9" * 200, "[::1]:1", "c:3", "cpu:0"),
        *("cluster", "task", "type", "index", "device_filters", "localhost"),
    ]
)


def check(data):
    _read(cluster_file.read_tf_config, data.decode(errors="surrogateescape"))
    if (server_def := _read(cluster_file.read_server_def, data)) is not None:
        assert (
            cluster_file.read_server_def(json.dumps(cluster_file.to_document(server_def)))
            == server_def
        )
        assert server_def_from_proto(server_def_to_proto(server_def)) == server_def


def _read(parse, data):
    try:
        return parse(data)
    except ValueError as error:
        assert type(error) is ValueError  # A subclass comes from a library, in its own words.
        return None
