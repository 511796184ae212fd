"""Collectives that their own side ends: by cancelling, aborting, closing or exiting."""

import pathlib
import subprocess
import sys

import pytest
import torch

from opmesh_protos.v1.collective_pb2 import Eras
from opmesh_runtime.base import error_codec, errors
from opmesh_runtime.base.promise import CancelToken
from tests.runtime.collectives.rig import PATIENCE, until
from tests.runtime.collectives.staging import ONES, STOP, stall_moving, works


def test_cancelling_fails_that_instance_and_its_keys_work_afterwards(devices):
    assert works(devices)
    token = CancelToken()
    cancelled, other = devices[2].start(9 * ONES, 3, token=token), devices[1].start(9 * ONES, 3)
    devices[0].engine.await_announcements(2)
    token.cancel(STOP)
    assert cancelled.exception().message == "stop"
    with pytest.raises(errors.CancelledError, match=f"cancelled on {devices[2].name}"):
        other.result()
    assert works(devices)


def test_a_canceller_can_learn_when_the_leader_has_heard(rig):
    leader, follower, token, heard = rig.worker(0), rig.worker(1), CancelToken(), []
    assert works([leader.device(), follower.device()])
    cancelled = follower.device().start(9 * ONES, 2, token=token)
    leader.await_announcements(1)
    leader.awake.clear()
    token.cancel(STOP)
    assert cancelled.exception().message == "stop"
    follower.collectives.after_withdrawals(lambda: heard.append(True))
    assert not heard
    leader.awake.set()
    until(lambda: heard)
    assert works([leader.device(), follower.device()])


def test_cancelling_while_the_group_forms_does_the_same(devices):
    token = CancelToken()
    futures = [devices[2].start(9 * ONES, 3, token=token), devices[1].start(9 * ONES, 3)]
    devices[0].engine.rig.await_joins(2)
    token.cancel(STOP)
    assert all(isinstance(future.exception(), errors.CancelledError) for future in futures)
    assert works(devices)


def test_with_private_keys_latecomers_hear_of_a_cancellation(devices):
    token = CancelToken()
    token.cancel(STOP)
    for instance in (1, 2):  # Before the group has formed, and after.
        keys = {"private_keys": True, "instance": instance}
        assert devices[1].start(ONES, 3, token=token, **keys).exception().message == "stop"
        for future in [devices[rank].start(ONES, 3, **keys) for rank in (0, 2)]:
            assert isinstance(future.exception(), errors.CancelledError)
    assert works(devices, private_keys=True, instance=3)


def test_a_member_that_is_cancelled_too_late_still_gives_its_input(rig):
    leader, follower = rig.worker(0), rig.worker(1)
    assert works([leader.device(), follower.device()])
    token, value = CancelToken(), torch.ones(4)
    follower.awake.clear()
    cancelled = follower.device().start(value, 2, token=token)
    leader.await_announcements(1)
    waiter = leader.device().start(ONES, 2)
    leader.await_announcements(0)
    token.cancel(STOP)
    assert cancelled.exception().message == "stop"
    value.fill_(99)
    follower.awake.set()
    assert waiter.result().tolist() == [2] * 4
    assert works([leader.device(), follower.device()])


def test_cancelling_while_data_moves_leaves_the_communicator_working(rig):
    leader, follower, token = rig.worker(0), rig.worker(1), CancelToken()
    waiter, late = stall_moving(leader, follower, token=token)
    token.cancel(STOP)
    assert waiter.exception().message == "stop"
    follower.awake.set()
    assert late.result().tolist() == [2] * 4
    assert works([leader.device(), follower.device()])


def test_an_abort_while_data_moves_ends_the_wait_and_spares_the_next_era(rig):
    leader, follower = rig.worker(0), rig.worker(1)
    waiter, late = stall_moving(leader, follower)
    abort = error_codec.to_proto(errors.UnavailableError("peer down"))
    leader.eras.learn(Eras(aborted_below=1, abort=abort))
    assert waiter.exception().message == "peer down"
    follower.awake.set()
    assert late.result().tolist() == [2] * 4
    assert works([leader.device(), follower.device()], era=1)


def test_closing_a_context_ends_its_waits_and_refuses_later_calls(devices):
    assert works(devices)
    engine = devices[0].engine
    futures = [devices[0].start(ONES, 3, group=group) for group in (1, 2)]
    engine.await_announcements(1)
    engine.rig.await_joins(1)
    engine.collectives.close()
    for future in [*futures, devices[0].start(ONES, 3)]:
        assert isinstance(future.exception(), errors.CancelledError)
    assert not engine.state._communicators


EXIT_WITH_WORK_PENDING = """
import threading, torch
from tests.runtime.collectives import rig, staging

cluster = rig.Rig()
workers = [cluster.worker(index) for index in range(4)]
staging.stall_moving(workers[0], workers[1], no_timeout=True)
workers[0].device().start(torch.ones(4), 2, group=2, no_timeout=True)
workers[0].device().start(torch.ones(4), 2, instance=2, no_timeout=True)
cluster.await_joins(1)
workers[3].awake.clear()
rig.start_all([workers[2].device(), workers[3].device()], [torch.ones(4)] * 2, group=3)
rig.until(lambda: workers[2].state._communicators)
print("done")
"""


@pytest.mark.parametrize("sharing", ["0", "1"])
def test_the_interpreter_exits_quietly_with_work_pending_at_every_stage(monkeypatch, sharing):
    monkeypatch.setenv("OPMESH_SHARED_MEMORY", sharing)
    finished = subprocess.run(
        [sys.executable, "-c", EXIT_WITH_WORK_PENDING],
        cwd=pathlib.Path(__file__).parents[4],
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout == "done\n"
