import os
import resource
import stat
import threading

import pytest
import torch

from opmesh_protos.v1.common_pb2 import SharedSegment
from opmesh_runtime.base import errors
from opmesh_runtime.base.promise import CancelToken
from opmesh_runtime.collectives.backends import shared_fast_path
from opmesh_runtime.collectives.backends.shared_memory import SharedMemoryBackend
from opmesh_runtime.collectives.backends.sockets import SocketBackend
from opmesh_runtime.collectives.control.backend import BorrowedBuffer
from opmesh_runtime.collectives.control.reduction import reduction_for
from opmesh_runtime.tensors.shared_memory import Segment
from tests.runtime.collectives.rig import reduce, until

ONES = torch.ones(4)

pytestmark = pytest.mark.parametrize("rig", ["shared memory"], indirect=True)


def pair_in(rig):
    workers = [rig.worker(index) for index in range(2)]
    devices = [worker.device() for worker in workers]
    assert reduce(devices, [ONES] * 2)[0].tolist() == [2] * 4
    backends = {type(c._backend.chosen) for w in workers for c in w.state._communicators.values()}
    return workers, devices, backends


def test_members_that_come_together_agree_without_their_leader(rig, monkeypatch):
    workers, devices, backends = pair_in(rig)
    assert backends == {SharedMemoryBackend}
    monkeypatch.setattr(shared_fast_path, "PEER_TIMEOUT", 60)
    for worker in workers:
        worker.awake.clear()
    for number in range(50):
        results = reduce(devices, [ONES * number, ONES])
        assert [result[0].item() for result in results] == [number + 1] * 2


@pytest.mark.parametrize("length", [300_001, 2_500_003])
def test_a_large_input_is_read_in_place_and_left_as_it_was(rig, length):
    _, devices, _ = pair_in(rig)
    inputs = [torch.arange(float(length)), torch.ones(length)]
    for result in reduce(devices, inputs):
        assert torch.equal(result, torch.arange(1.0, length + 1))
    assert torch.equal(inputs[0], torch.arange(float(length)))


def test_a_member_that_gives_up_may_change_its_input_at_once(rig):
    segment = Segment.create(SharedMemoryBackend.bytes_for(2))
    quitter, other = (SharedMemoryBackend(segment, rank, 2) for rank in range(2))
    quitter.initialize()
    given, sums = torch.ones(3 << 20), reduction_for("sum", torch.float32)
    quitter.all_reduce(torch.empty_like(given), sums, 60, borrowed := BorrowedBuffer(given))
    borrowed.release()
    given.zero_()
    assert other.all_reduce(torch.ones_like(given), sums, 60, None).wait(60).unique() == 2
    quitter.close()
    other.close()


def test_a_cancelled_members_input_may_change_before_it_has_noticed(rig):
    workers, (quitter, other), _ = pair_in(rig)
    [communicator] = workers[0].state._communicators.values()
    work, gate, token = (
        communicator._backend.chosen._instances._work,
        threading.Event(),
        CancelToken(),
    )
    work.put(gate.wait)
    until(work.empty)
    given = torch.ones(300_000)
    cancelled = quitter.start(given, 2, token=token)
    total = other.start(torch.ones_like(given), 2)
    until(lambda: not work.empty())
    token.cancel(errors.CancelledError("It was cancelled."))
    given.zero_()
    gate.set()
    assert total.result().unique().tolist() == [2]
    cancelled.exception()


def test_a_failed_use_of_a_key_is_not_overtaken_by_the_next(rig, monkeypatch):
    _, (first, second), _ = pair_in(rig)
    monkeypatch.setattr(shared_fast_path, "PEER_TIMEOUT", 60)
    assert first.start(errors.InternalError("no input"), 2).exception()
    again = first.start(ONES, 2)
    assert "no input" in second.start(9 * ONES, 2).exception().message
    assert second.start(ONES, 2).result().tolist() == again.result().tolist() == [2] * 4


@pytest.mark.parametrize("step", ["create", "open"])
def test_sockets_serve_where_memory_cannot_be_shared(rig, monkeypatch, step):
    monkeypatch.setattr(Segment, step, lambda _: None)
    assert pair_in(rig)[2] == {SocketBackend}


def test_a_segment_is_private_fixed_in_size_and_only_for_its_own_host(rig):
    segment = Segment.create(4096)
    assert stat.S_IMODE(os.fstat(segment.fd).st_mode) == 0o600
    with pytest.raises(PermissionError):
        os.ftruncate(segment.fd, 0)
    segment.memory[:2] = b"hi"
    assert Segment.open(segment.description).memory[:2] == b"hi"
    for wrong in ({"name": "opmesh-other"}, {"fd": 0}, {"pid": 2**22 + 1}, {"size": 1 << 40}):
        description = SharedSegment()
        description.CopyFrom(segment.description)
        for field, value in wrong.items():
            setattr(description, field, value)
        assert Segment.open(description) is None


def test_no_room_is_no_segment(rig):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, hard))
    try:
        assert Segment.create(2 << 30) is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
