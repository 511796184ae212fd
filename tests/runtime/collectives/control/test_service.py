import random

import pytest
import torch

from opmesh_protos.v1.collective_pb2 import CollectiveControl
from opmesh_runtime.base import errors
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from tests.runtime.collectives.rig import reduce, start_all, until

ONES = torch.ones(4)


def test_overlapping_groups_have_their_own_instance_keys(devices):
    small = start_all(devices[:2], [ONES] * 2, group=1, instance=1)
    large = start_all(devices, [2 * ONES] * 3, group=2, instance=1)
    assert [future.result().tolist() for future in small] == [[2] * 4] * 2
    assert [future.result().tolist() for future in large] == [[6] * 4] * 3


def test_keys_may_be_any_int64_and_used_again(devices):
    keys = {"group": -(2**63), "instance": 2**63 - 1}
    futures = [
        start_all(devices[:2], [torch.tensor(a), torch.tensor(b)], **keys)
        for a, b in [(1, 10), (2, 20)]
    ]
    assert [sum(pair[rank].result().item() for pair in futures) for rank in (0, 1)] == [33, 33]


def test_many_instances_issued_in_different_orders_each_get_their_own_sum(devices):
    calls = [(device, key) for device in devices for key in range(30)]
    random.Random(0).shuffle(calls)
    futures = [
        (key, device.start(torch.full((key + 1,), key), 3, group=key % 4, instance=key))
        for device, key in calls
    ]
    for key, future in futures:
        assert future.result().tolist() == [3 * key] * (key + 1)


@pytest.mark.parametrize("rig", ["sockets"], indirect=True)
def test_fresh_group_keys_share_one_communicator_which_ends_with_the_context(rig):
    before = set(exit_guard.interrupts)
    workers = [rig.worker(0), rig.worker(1)]
    for key in range(100):
        reduce([worker.device() for worker in workers], [ONES] * 2, group=key)
    assert len(exit_guard.interrupts - before) == 2
    for worker in workers:
        worker.collectives.close()
    until(lambda: exit_guard.interrupts <= before)


def test_a_formed_group_needs_no_coordinator_but_a_new_one_does(rig, monkeypatch):
    monkeypatch.setattr("opmesh_runtime.collectives.control.rendezvous.OUTAGE_SECONDS", 0.2)
    devices = [rig.worker(index).device() for index in range(2)]
    reduce(devices, [ONES] * 2)
    rig.stop_coordinator()
    assert reduce(devices, [ONES] * 2)[0].tolist() == [2] * 4
    with pytest.raises(errors.UnavailableError, match="coordinator"):
        devices[0].run(ONES, 2, group=2)


def test_members_that_differ_on_the_size_both_fail(devices):
    for future in [devices[0].start(ONES, 2), devices[1].start(ONES, 3)]:
        with pytest.raises(errors.InternalError, match="but that group has size"):
            future.result()


def test_a_member_too_many_is_refused_and_the_group_goes_on(devices):
    reduce(devices[:2], [ONES] * 2)
    with pytest.raises(errors.InternalError, match="already full"):
        devices[2].run(ONES, 2)
    with pytest.raises(errors.InternalError, match="but that group has size 2"):
        devices[0].run(ONES, 3)
    assert reduce(devices[:2], [ONES] * 2)[0].tolist() == [2] * 4


def test_members_that_differ_on_the_instance_all_fail_and_the_group_goes_on(devices):
    for value, op, words in [
        (ONES, "max", "op=max"),
        (ONES.int(), "sum", "dtype=int32"),
        (torch.ones(2, 2), "sum", "shape=[2, 2]"),
        (torch.ones(400), "sum", "shape=[400]"),
    ]:
        futures = [devices[0].start(ONES, 3), devices[1].start(ONES, 3, op="sum")]
        for future in [*futures, devices[2].start(value, 3, op=op)]:
            error = future.exception()
            assert isinstance(error, errors.InvalidArgumentError)
            assert words in error.message.partition(f"{devices[2].name} said")[2]
    assert reduce(devices, [ONES] * 3)[0].tolist() == [3] * 4


def test_a_bad_spec_is_refused_and_harms_no_group(devices):
    for size, fields, words in [
        (0, {}, "at least 1"),
        (3, {"op": "median"}, "unknown op"),
        (3, {"implementation": "mpi"}, "unknown implementation"),
        (3, {"timeout": -1}, "negative timeout"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=words):
            devices[0].run(ONES, size, **fields)
    assert reduce(devices, [ONES] * 3, implementation="nccl")[0].tolist() == [3] * 4


def test_a_sparse_input_fails_every_member_by_name(devices):
    for future in start_all(devices, [ONES, ONES.to_sparse(), ONES]):
        with pytest.raises(errors.UnimplementedError, match="to_dense"):
            future.result()


def test_malformed_controls_are_refused(rig):
    worker = rig.worker(0)
    group = {"members": [{"device": "d", "endpoint": worker.endpoint}]}
    for fields in [{}, {"announcement": {}}, {"announcement": {"group": group, "rank": 1}}]:
        answer = worker.collectives.handle(CollectiveControl(**fields))
        assert answer.error or answer.value.error.code == errors.InvalidArgumentError.code.value[0]


def test_metrics_count_collectives_bytes_and_failures(rig):
    worker = rig.worker(0)
    reduce([worker.device(0), worker.device(1)], [ONES] * 2)
    with pytest.raises(errors.InvalidArgumentError):
        worker.device().run(ONES, 0)

    def sample(name, **labels):
        labels["kind"] = "all_reduce"
        return worker.registry.get_sample_value(f"opmesh_collective_{name}", labels)

    assert sample("duration_seconds_count") == 2
    assert sample("input_bytes_total") == 32
    assert sample("failures_total", code="INVALID_ARGUMENT") == 1
