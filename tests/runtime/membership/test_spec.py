import copy
import pickle

import numpy as np
import pytest

from opmesh import ClusterSpec, ServerDef
from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.membership.spec import server_def_from_proto, server_def_to_proto


def test_every_spelling_of_a_cluster_is_the_same_cluster():
    clean = ClusterSpec({"ps": {3: "[::1]:1"}, "worker": ["a:1", "b:1"]})
    assert clean.as_dict() == {"ps": {3: "[::1]:1"}, "worker": {0: "a:1", 1: "b:1"}}
    for jobs in (
        clean,
        {"worker": ("A:1", " grpc://b:1/ "), "ps": {" 03": "[0:0::1]:1"}},
        {"worker": {np.int64(1): "b:1", "0": "a:1"}, "ps": {3: "[::1]:1"}, "idle": []},
    ):
        assert ClusterSpec(jobs) == clean
        assert hash(ClusterSpec(jobs)) == hash(clean)
    assert clean != ClusterSpec({"ps": ["[::1]:1"], "worker": ["a:1", "b:1"]})
    assert eval(repr(clean)) == pickle.loads(pickle.dumps(clean)) == clean


def test_nothing_that_it_takes_or_gives_can_change_it():
    jobs, filters = {"worker": ["a:1"]}, {"worker": ["/job:ps"]}
    server_def = ServerDef(jobs, filters)
    before = copy.deepcopy(server_def)
    jobs["worker"].clear()
    filters["worker"].clear()
    server_def.cluster.as_dict()["worker"].clear()
    server_def.device_filters["/job:worker"].clear()
    with pytest.raises(AttributeError):
        server_def.version = 5
    assert server_def == before == ServerDef({"worker": ["a:1"]}, {"worker": ["/job:ps"]})


@pytest.mark.parametrize(
    ("jobs", "kind", "message"),
    [
        ({"worker": ["a:1", "b"]}, ValueError, "/job:worker/task:1: 'b'.*no port"),
        ({"worker": ["a:1"], "ps": ["grpc://A:1"]}, ValueError, "a:1 is repeated.*worker.*ps"),
        ({"worker": {-1: "a:1"}}, ValueError, "'worker'.*-1, which is negative"),
        ({"worker": {True: "a:1"}}, ValueError, "True, which is not a whole number"),
        ({"worker": {10**9: "a:1"}}, ValueError, "too large"),
        ({"worker": {1: "a:1", "01": "b:1"}}, ValueError, "task:1 is given twice"),
        ({"worker": [], "worker ": []}, ValueError, "'worker' is given twice"),
        ({"localhost": ["a:1"]}, ValueError, "stands for the client"),
        ({"worker": "a:1"}, TypeError, "list of addresses"),
        ({"worker": [7471]}, TypeError, "task:0: An address is a string"),
        (["a:1"], TypeError, "maps jobs to addresses"),
    ],
)
def test_a_bad_cluster_is_refused_by_name(jobs, kind, message):
    with pytest.raises(kind, match=message):
        ClusterSpec(jobs)


def test_filters_are_canonical_and_survive_the_wire():
    filters = {"worker": ["job:ps/cuda:0", "/job:ps/gpu:0"], "/job:ps/replica:0/task:7": []}
    server_def = ServerDef({"worker": {2: "a:1"}}, filters, version=4)
    assert server_def.device_filters == {
        "/job:ps/task:7": [],
        "/job:worker": ["/job:ps/device:GPU:0"],
    }
    assert server_def_from_proto(server_def_to_proto(server_def)) == server_def
    assert eval(repr(server_def)) == pickle.loads(pickle.dumps(server_def)) == server_def
    with pytest.raises(ValueError, match="no port"):
        server_def_from_proto(coordinator_pb2.ServerDef(jobs={"worker": {"tasks": {0: "a"}}}))


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"/task:0": []}, "'/task:0' cannot have a device filter"),
        ({"/job:worker/cpu:0": []}, "cannot have a device filter"),
        ({"/job:worker/replica:1/task:0": []}, "cannot have a device filter"),
        ({"worker": [], "/job:worker": []}, "/job:worker has two"),
        ({"worker": ["/jbo:ps"]}, "filter of /job:worker: '/jbo:ps' is not a device name"),
    ],
)
def test_a_bad_filter_is_refused_by_name(filters, message):
    with pytest.raises(ValueError, match=message):
        ServerDef({}, filters)
