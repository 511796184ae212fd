"""A set of processes that grows leaves no communicator behind, and cuts off no instance."""

import random

import pytest
import torch

from opmesh_runtime.collectives.backends import shared_fast_path, socket_fast_path
from tests.runtime.collectives.rig import reduce, until
from tests.runtime.collectives.staging import stall_moving, works


def open_sizes(worker):
    communicators = list(worker.state._communicators.values())
    return sorted(len(each.processes) for each in communicators if each._backend)


@pytest.mark.parametrize("place", [0, 3], ids=["a new leader", "the same leader"])
def test_the_old_communicator_closes_once_its_instances_have_ended(rig, place):
    first, second, new = rig.worker(1), rig.worker(2), rig.worker(place)
    pair = [first.device(), second.device()]
    three = sorted([*pair, new.device()], key=lambda device: device.name)
    running = stall_moving(first, second)
    grown = [device.start(torch.ones(4), 3, group=2) for device in three]
    until(lambda: 3 in open_sizes(first))
    assert open_sizes(first) == [2, 3]
    second.awake.set()
    assert [future.result()[0] for future in (*running, *grown)] == [2, 2, 3, 3, 3]
    until(lambda: open_sizes(first) == open_sizes(second) == [3])

    # A program that does use both sets connects once more, and then keeps both.
    for _ in range(3):
        assert works(pair) and works(three, group=2)
    assert open_sizes(first) == [2, 3] and len(first.state._communicators) == 3


@pytest.mark.parametrize("seed", range(2))
def test_groups_that_take_turns_as_others_grow_have_the_right_sums(rig, seed, monkeypatch):
    for module in (shared_fast_path, socket_fast_path):
        monkeypatch.setattr(module, "PEER_TIMEOUT", 0.01)
    chance, devices = random.Random(seed), [rig.worker(index).device() for index in range(4)]
    for turn in range(40):
        size = chance.randint(2, 2 + turn // 14)
        values = [torch.tensor([chance.randrange(1000)]) for _ in range(size)]
        assert reduce(devices[:size], values, group=size) == [sum(values)] * size
    assert len(devices[0].engine.state._communicators) <= 6
