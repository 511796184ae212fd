"""The way of GPU members, with stand-ins for the hardware and for NCCL."""

import contextlib
import os
import time
import types
from concurrent.futures import wait

import pytest
import torch
import torch.distributed as dist

from opmesh_protos.v1.collective_pb2 import Eras
from opmesh_runtime.base import error_codec, errors
from opmesh_runtime.base.promise import CancelToken
from opmesh_runtime.collectives.backends import supervised
from opmesh_runtime.collectives.backends.nccl import NcclBackend
from opmesh_runtime.collectives.backends.sockets import SocketBackend
from opmesh_runtime.collectives.control import member
from tests.runtime.collectives.rig import PATIENCE, reduce, start_all, until
from tests.runtime.collectives.staging import ONES, STOP, works

pytestmark = pytest.mark.parametrize("rig", ["shared memory"], indirect=True)


@pytest.fixture
def pair(rig, nccl, monkeypatch):
    monkeypatch.setattr(member, "BLAME_GRACE", 0.2)
    return [rig.worker(0).gpu("a"), rig.worker(1).gpu("b")]


def stall(nccl, pair, **fields):
    """Returns once NCCL has an operation on both that does not end."""
    assert works(pair)
    nccl.flowing.clear()
    futures = start_all(pair, [ONES] * 2, **fields)
    until(lambda: len(nccl.inputs) == 4)
    return futures


@contextlib.contextmanager
def past_the_timeout(module, name="time"):
    """A short timeout would not do: it may pass before NCCL has the operation."""
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 2 * PATIENCE)
    clock.sleep, clock.now = time.sleep, clock.monotonic
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, clock)
        yield


def assert_rebuilt(nccl, pair, **fields):
    until(lambda: [group.aborted for group in nccl.groups] == [True] * 2)
    nccl.flowing.set()
    assert works(pair, **fields)
    assert [group.aborted for group in nccl.groups[2:]] == [False] * 2
    assert not any(group.polled_after_abort for group in nccl.groups)


def test_the_members_of_a_process_are_reduced_before_nccl(rig, nccl):
    first, second = rig.worker(0), rig.worker(1)
    devices = [first.gpu("a"), first.gpu("a"), first.gpu("b"), second.gpu("c")]
    results = reduce(devices, [torch.tensor([value]) for value in (1, 10, 100, 1000)])
    assert [result.item() for result in results] == [1111] * 4
    assert {group.rank: group.inputs for group in nccl.groups} == {0: [111], 1: [1000]}


@pytest.mark.parametrize("case", ["one process", "one GPU", "a CPU", "one member's hint"])
def test_what_nccl_cannot_or_must_not_take_goes_without_it(rig, nccl, case):
    first, second = rig.worker(0), rig.worker(1)
    ours = first.gpu("a")
    theirs = {
        "one process": lambda: first.gpu("b"),
        "one GPU": lambda: second.gpu("a"),
        "a CPU": second.device,
        "one member's hint": lambda: second.gpu("b"),
    }[case]()
    hint = "ring" if "hint" in case else "nccl"
    for _ in range(2):
        futures = [ours.start(ONES, 2), theirs.start(2 * ONES, 2, implementation=hint)]
        assert [future.result().tolist() for future in futures] == [[3] * 4] * 2
    assert not nccl.groups


def test_one_group_may_take_turns_between_nccl_and_sockets(nccl, pair):
    for implementation in ["auto", "ring", "nccl", "ring"]:
        assert works(pair, implementation=implementation)
    assert [len(group.inputs) for group in nccl.groups] == [2, 2]
    _, ring = pair[0].engine.state._communicators.values()
    assert (type(ring._backend), ring._next_sequence) == (SocketBackend, 2)


def test_groups_have_no_watchdog_and_the_users_settings_stay(nccl, pair, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    assert works(pair)
    for group in nccl.groups:
        assert group.environment["TORCH_NCCL_BLOCKING_WAIT"] == "1"
        assert group.environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        assert group.options.config.blocking == 0
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


@pytest.mark.parametrize(
    ("variable", "value"), [("TORCH_NCCL_USE_COMM_NONBLOCKING", "0"), ("NCCL_COMM_BLOCKING", "1")]
)
def test_a_switch_makes_nccl_block(nccl, pair, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert works(pair)
    assert [group.options.config.blocking for group in nccl.groups] == [1, 1]


@pytest.mark.parametrize("place", [0, 3], ids=["a new leader", "the same leader"])
def test_growth_frees_the_old_communicator_once_its_work_has_ended(rig, nccl, place):
    pair = [rig.worker(1).gpu("a"), rig.worker(2).gpu("b")]
    running = stall(nccl, pair)
    three = sorted([*pair, rig.worker(place).gpu("c")], key=lambda device: device.name)
    grown = start_all(three, [ONES] * 3, group=2)
    until(lambda: len(nccl.inputs) == 7)
    assert not any(group.aborted for group in nccl.groups)
    nccl.flowing.set()
    assert [future.result()[0] for future in running + grown] == [2, 2, 3, 3, 3]
    until(lambda: [group.aborted for group in nccl.groups] == [True] * 2 + [False] * 3)

    # A program that does use both sets connects once more, and then keeps both.
    for _ in range(2):
        assert works(pair) and works(three, group=2)
    assert [group.aborted for group in nccl.groups[2:]] == [False] * 5


def test_a_timeout_aborts_the_operation(nccl, pair):
    futures = stall(nccl, pair)
    with past_the_timeout(member, "clock"):
        for future in futures:
            assert isinstance(future.exception(), errors.DeadlineExceededError)
    assert_rebuilt(nccl, pair, group=2)


def test_an_abort_ends_the_operation(nccl, pair):
    futures = stall(nccl, pair, no_timeout=True)
    abort = error_codec.to_proto(errors.UnavailableError("peer down"))
    pair[1].engine.eras.learn(Eras(aborted_below=1, abort=abort))
    assert [future.exception().message for future in futures] == ["peer down"] * 2
    assert_rebuilt(nccl, pair, era=1)


def test_a_lost_member_ends_the_operation(rig, nccl, pair):
    futures = stall(nccl, pair, no_timeout=True)
    rig.declare_lost(pair[1].engine)
    assert futures[0].exception().task == "/job:worker/task:1"
    assert_rebuilt(nccl, [pair[0], rig.worker(1).gpu("b")], group=2)


def test_an_operation_that_all_have_left_is_aborted_at_its_timeout(nccl, pair):
    token = CancelToken()
    futures = stall(nccl, pair, token=token)
    token.cancel(STOP)
    assert all(isinstance(future.exception(), errors.CancelledError) for future in futures)
    assert not any(group.aborted for group in nccl.groups)
    with past_the_timeout(supervised):
        until(lambda: all(group.aborted for group in nccl.groups))


def test_a_fault_in_nccl_fails_even_the_member_whose_operation_seems_to_end_well(nccl, pair):
    futures = stall(nccl, pair)
    nccl.groups[0].error = RuntimeError("NCCL error: remote process exited")
    nccl.flowing.set()
    failures = [future.exception() for future in futures]
    assert all(isinstance(failure, errors.UnavailableError) for failure in failures)
    assert_rebuilt(nccl, pair)


def test_members_do_not_wait_for_a_launch_that_cannot_connect(nccl, pair):
    nccl.connecting.clear()
    token = CancelToken()
    futures = start_all(pair, [ONES] * 2, token=token)
    until(lambda: len(nccl.inputs) == 2)
    token.cancel(STOP)
    assert not wait(futures, timeout=60).not_done
    nccl.connecting.set()
    assert works(pair)


@pytest.mark.skipif(
    not dist.is_nccl_available() or torch.cuda.device_count(),
    reason="it needs a CUDA build of PyTorch, and no GPU",
)
def test_pytorch_takes_the_arguments_of_a_real_group(rig, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "60")
    backend = NcclBackend(dist.HashStore(), 0, 2)
    backend.ready.wait()
    assert "no GPUs found" in backend.ready.error.message
    backend._destroy()
