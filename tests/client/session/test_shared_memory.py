import pytest
import torch

import opmesh as om
from opmesh_runtime.transport import transfers
from tests.support import W0, W1, eventually, metric

VALUES = torch.arange(3_000_001)


@pytest.fixture
def shared_bytes(monkeypatch):
    """How much this process has sent through shared memory."""
    sizes, fill = [], transfers.Ring.fill

    def counted(self, data):
        if (part := fill(self, data)) is not None:
            sizes.append(part.size)
        return part

    monkeypatch.setattr(transfers.Ring, "fill", counted)
    return lambda: sum(sizes)


def trip():
    return torch.equal(om.fetch(om.to(om.to(VALUES, W0), W1)), VALUES)


def test_large_tensors_go_through_shared_memory_and_are_counted(cluster, shared_bytes):
    assert trip()
    before = shared_bytes(), metric(cluster, W0, "opmesh_received_bytes_total")
    assert trip()
    assert shared_bytes() - before[0] == VALUES.nbytes
    assert metric(cluster, W0, "opmesh_received_bytes_total") - before[1] >= VALUES.nbytes
    eventually(lambda: len(transfers.own_ring()._free) == 4)


def test_either_end_may_turn_it_off(cluster, shared_bytes, monkeypatch):
    monkeypatch.setenv("OPMESH_SHARED_MEMORY", "0")
    assert trip() and trip()
    assert not shared_bytes()


def test_slots_that_a_slow_receiver_holds_keep_no_other_transfer_waiting(cluster, shared_bytes):
    assert trip()
    own = transfers.own_ring()
    eventually(lambda: len(own._free) == 4)
    taken = [own.fill(memoryview(b"x")) for _ in range(4)]
    try:
        assert trip()
    finally:
        for part in taken:
            own.free(part)


def test_a_tensor_that_came_that_way_is_ordinary_memory(cluster):
    assert trip()
    local = om.fetch(om.to(VALUES, W0))
    assert local.resize_(2 * len(VALUES))[len(VALUES) - 1] == VALUES[-1]
