"""Collectives of GPUs. Those between different GPUs, which NCCL takes, need a machine with two."""

import os

import pytest
import torch

import opmesh as om
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.nccl import NcclBackend
from opmesh_runtime.collectives.control.backend import PromisedWork
from tests.gpu.probes import gpu, need_gpus
from tests.runtime.collectives.control.test_values import FLOATS, INTEGERS, OPS, oracle, sample
from tests.support import W0, W1, eventually, full
from tests.xla.test_collectives import every_collective, expected, on_each, samples

pytestmark = pytest.mark.gpu

PAIR = [gpu(0), gpu(1)]


def _backends():
    from opmesh_runtime.collectives.backends.exit_guard import (
        exit_guard,  # A global would be sent a copy.
    )

    return [owner for owner in list(exit_guard.owners) if isinstance(owner, NcclBackend)]


def nccl_groups(task=W0):
    return om.remote_call(lambda: len(_backends()), target=f"{task}/cpu:0")


def reduce(value, group=1, **options):
    return om.collective.all_reduce(value, 2, group, 1, **options)


def ones(devices=PAIR):
    return [om.to(torch.ones(4), device) for device in devices]


def works(group=1, **options):
    totals = on_each(PAIR, lambda value: reduce(value, group, **options), ones())
    return [total.tolist() for total in totals] == [[2] * 4] * 2


@pytest.fixture
def cluster(gpu_cluster):
    eventually(lambda: not nccl_groups())  # Those of earlier tests.
    return gpu_cluster


@pytest.mark.parametrize(
    "devices", [[gpu(0), gpu(1), gpu(2)], [gpu(0), full(W1), gpu(1)]], ids=["GPUs", "with a CPU"]
)
def test_every_kind_and_op(cluster, devices):
    values = samples()
    placed = list(map(om.to, values, devices))
    for rank, results in enumerate(on_each(devices, every_collective, placed, range(3))):
        assert {om.device_of(result) for result in results} == {devices[rank]}
        torch.testing.assert_close(om.fetch(results), expected(values, rank))
    apart = torch.cuda.device_count() >= 3 and full(W1) not in devices
    assert nccl_groups() == int(apart)


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS, torch.cfloat], ids=str)
def test_dtypes_and_ops_that_nccl_lacks_equal_pytorch(cluster, dtype):
    values = [sample(dtype) for _ in PAIR]
    refused = ("min", "max") if dtype.is_complex else ("mean",) if dtype is torch.bool else ()
    for op in (op for op in OPS if op not in refused):
        for total in om.all_reduce(list(map(om.to, values, PAIR)), op=op):
            torch.testing.assert_close(om.fetch(total), oracle(values, op), msg=op)


def test_different_gpus_use_nccl_unless_asked_for_a_ring(cluster):
    need_gpus(2)
    assert works(implementation="ring")
    assert nccl_groups() == 0
    assert works(implementation="nccl")  # A warning would fail the test.
    assert (nccl_groups(W0), nccl_groups(W1)) == (1, 1)


def test_a_result_comes_back_where_its_input_was(cluster):
    @om.function
    def member(on_host):
        total = reduce(torch.ones(2).cpu() if on_host else torch.ones(2))
        return total.device.type, total.tolist()

    futures = on_each(PAIR, member.submit, [True, False])
    assert [future.result() for future in futures] == [("cpu", [2, 2]), ("cuda", [2, 2])]


def test_a_body_may_reduce_on_a_stream_of_its_own(cluster):
    @om.function
    def member():
        with torch.cuda.stream(torch.cuda.Stream()):
            value = torch.zeros(1 << 22)
            torch.cuda._sleep(1 << 28)  # So the input is not ready when the collective is issued.
            total = reduce(value.add_(1)) + 1
            return [bound.item() for bound in total.aminmax()]

    assert [future.result() for future in on_each(PAIR, member.submit)] == [[3, 3]] * 2


def test_logical_gpus_of_one_process_are_reduced_on_their_hardware(fresh):
    first = om.config.list_physical_devices("GPU")[0]
    om.config.set_logical_device_configuration(
        first, [om.config.LogicalDeviceConfiguration(memory_limit=64)] * 2
    )
    devices = [f"/job:localhost/device:GPU:{index}" for index in range(2)]
    assert [total.tolist() for total in om.all_reduce(ones(devices))] == [[2] * 4] * 2
    assert not _backends()


def _withhold_data():
    """This worker agrees to the next all-reduce, and never launches it."""

    def all_reduce(*_):
        del NcclBackend.all_reduce
        return PromisedWork(Promise())

    NcclBackend.all_reduce = all_reduce


def _is_in_nccl():
    return any(backend._pending for backend in _backends())


def _has_withheld():
    return "all_reduce" not in vars(NcclBackend)


def stall(**options):
    """Returns the totals, once the first worker's GPU is waiting for the second's."""
    need_gpus(2)
    assert works()
    om.remote_call(_withhold_data, target=f"{W1}/cpu:0")
    totals = on_each(PAIR, lambda value: reduce(value, **options), ones())
    eventually(lambda: om.remote_call(_is_in_nccl, target=f"{W0}/cpu:0"))
    eventually(lambda: om.remote_call(_has_withheld, target=f"{W1}/cpu:0"))
    return totals


def pids():
    return [om.remote_call(os.getpid, target=f"{task}/cpu:0") for task in (W0, W1)]


def test_a_timeout_ends_the_operation_and_not_the_process(cluster):
    before = pids()
    for total in stall(timeout=5):
        with pytest.raises(om.errors.DeadlineExceededError):
            total.tolist()
    eventually(lambda: not nccl_groups())
    assert works(group=2)
    assert (pids(), nccl_groups()) == (before, 1)


def test_an_abort_ends_the_operation_and_not_the_process(cluster):
    before, totals = pids(), stall()
    om.collective.abort(om.errors.UnavailableError("peer down"))
    for total in totals:
        with pytest.raises(om.errors.UnavailableError, match="peer down"):
            total.tolist()
    eventually(lambda: not nccl_groups())
    om.collective.reset()
    assert works()
    assert (pids(), nccl_groups()) == (before, 1)


def test_a_killed_member_is_named_and_its_replacement_takes_part(fresh):
    need_gpus(2)
    with om.local_cluster(workers=2, devices="gpu:1") as cluster:
        total = stall()[0]
        cluster.kill(W1)
        with pytest.raises(om.errors.UnavailableError) as raised:
            total.tolist()
        assert raised.value.task == W1
        eventually(lambda: not nccl_groups())
        cluster.restart(W1)
        om.collective.reset()
        assert works()
