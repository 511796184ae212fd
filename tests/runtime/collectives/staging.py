"""Brings a collective to the point at which a test makes it fail."""

import pytest
import torch

from opmesh_runtime.base import errors
from tests.runtime.collectives.rig import reduce, until

ONES = torch.ones(4)
STOP = errors.CancelledError("stop")


def works(devices, **fields):
    results = reduce(devices, [ONES] * len(devices), **fields)
    return all(result.tolist() == [len(devices)] * 4 for result in results)


over_sockets = pytest.mark.parametrize("rig", ["sockets"], indirect=True)


def stall_moving(leader, follower, **fields):
    """The follower announces and then hears nothing, which leaves the leader's data waiting."""
    assert works([leader.device(), follower.device()])
    follower.awake.clear()
    late = follower.device().start(ONES, 2)
    leader.await_announcements(1)
    waiter = leader.device().start(ONES, 2, **fields)
    until(lambda: any(c._next_sequence == 2 for c in leader.state._communicators.values()))
    return waiter, late
