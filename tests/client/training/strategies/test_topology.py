"""Topologies and assignments, which need no XLA."""

import numpy as np
import pytest
import torch

import opmesh as om
from tests.support import W0, W1, full


def name(task, index):
    return f"/job:worker/replica:0/task:{task}/device:XLA:{index}"


def topology(*counts):
    return om.xla.Topology(name(t, i) for t, count in enumerate(counts) for i in range(count))


def test_a_topology_describes_tasks_that_differ():
    found = topology(2, 1)
    assert found.devices == [name(0, 0), name(0, 1), name(1, 0)]
    assert (found.num_devices, found.num_tasks, found.num_devices_per_task) == (3, 2, 2)
    assert found.mesh_shape == (2, 1, 1, 2)
    assert found.device_coordinates.tolist()[1] == [[1, 0, 0, 0], [-1] * 4]


@pytest.mark.parametrize(
    "table",
    [
        [[1, 0], [2, 3]],
        (np.array([1, 0]), range(2, 4)),
        torch.tensor([[1, 0], [2, 3]]),
        [[name(0, 1), "/task:0/device:TPU:0"], [om.DeviceSpec.from_string(name(1, 0)), 3]],
        [[[0, 0, 0, 1], [0, 0, 0, 0]], topology(2, 2).device_coordinates[1]],
    ],
)
def test_an_assignment_takes_indexes_names_and_coordinates(table):
    assignment = om.xla.DeviceAssignment(topology(2, 2), table)
    assert assignment.core_assignment == [[1, 0], [2, 3]]
    assert (assignment.num_replicas, assignment.num_cores_per_replica) == (2, 2)
    assert (assignment.device(), assignment.device(1, 1)) == (name(0, 1), name(1, 1))
    assert (assignment.host_device(0), assignment.host_device(1)) == (full(W0), full(W1))
    assert assignment.coordinates(1, 1) == (1, 0, 0, 1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "non-empty row"),
        ([], "non-empty row"),
        ([[]], "non-empty row"),
        ([0, 1], "non-empty row"),
        ([name(0, 0)], "non-empty row"),
        ([[0, 1], [2]], "same number of logical cores"),
        ([[0], [name(0, 0)]], "XLA:0 2 times"),
        ([[0], [4]], "core 0 of replica 1: 4 is out of range"),
        ([[-1]], "out of range"),
        ([[0.5]], "not a device's index"),
        ([[True]], "not a device's index"),
        ([[[0, 0]]], "4 coordinates"),
        ([[[0, 1, 0, 0]]], r"shape \[2, 1, 1, 2\]"),
        ([["XLA:0"]], "several devices"),
        ([["CPU:0"]], "no device"),
        ([["what?"]], "core 0 of replica 0"),
    ],
)
def test_a_malformed_assignment_says_what_is_wrong(table, message):
    with pytest.raises(ValueError, match=message):
        om.xla.DeviceAssignment(topology(2, 2), table)


def test_building_keeps_replicas_on_one_task_where_it_can():
    build = om.xla.DeviceAssignment.build
    assert build(topology(3, 3), 2, 2).core_assignment == [[0, 1], [3, 4]]
    assert build(topology(3, 3), cores_per_replica=2).core_assignment == [[0, 1], [3, 4], [2, 5]]
    assert build(topology(3), 2).core_assignment == [[0], [1]]
    with pytest.raises(ValueError, match="need 4 XLA devices, but the topology has 3"):
        build(topology(3), 2, 2)
    with pytest.raises(ValueError, match="num_replicas must be"):
        build(topology(3), 0)
    with pytest.raises(ValueError, match="initialize_system"):
        build(None, 1, 1)


@pytest.mark.parametrize("start", [om.xla.initialize_system, om.XLAStrategy])
def test_with_no_xla_devices_the_error_says_how_to_get_some(start, fresh, request):
    with pytest.raises(RuntimeError, match=r"no cluster.*--devices xla.*`xla` extra"):
        start()
    request.getfixturevalue("cluster")
    with pytest.raises(RuntimeError, match="No worker has any"):
        start()


def test_a_second_initialization_warns_until_a_reset(fresh, monkeypatch):
    monkeypatch.setattr(
        "opmesh._training.strategies.xla.list_devices", lambda: [full(W0), name(0, 0)]
    )
    assert om.xla.initialize_system() == topology(1)
    with pytest.warns(UserWarning, match="already been initialized"):
        om.xla.initialize_system()
    om.reset()
    om.xla.initialize_system()


def test_a_strategy_refuses_bad_arguments(fresh):
    with pytest.raises(ValueError, match="steps_per_run must be"):
        om.XLAStrategy(steps_per_run=0)
    with pytest.raises(ValueError, match=r"must be an om\.xla\.DeviceAssignment"):
        om.XLAStrategy([[0, 1]])
