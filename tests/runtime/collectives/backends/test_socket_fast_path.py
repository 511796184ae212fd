"""The fast path between hosts: all processes come to the same outcome, whatever the timing."""

import contextlib
import itertools
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opmesh_runtime.base import errors
from opmesh_runtime.collectives.backends import socket_fast_path
from opmesh_runtime.collectives.backends.socket_fast_path import SocketFastPath
from opmesh_runtime.collectives.control import member
from opmesh_runtime.collectives.control.backend import TransportError
from tests.runtime.collectives.rig import reduce, until
from tests.runtime.collectives.staging import ONES, over_sockets, works


class Member:
    def __init__(self, check=lambda absent: None):
        self.check, self.withdrawals = check, []
        self.withdrawing = self.withdrawals.append

    def combine(self, buffers, source):
        return [buffer[0].item() for buffer in buffers]


@contextlib.contextmanager
def paths(size):
    sockets = [{} for _ in range(size)]
    for a, b in itertools.combinations(range(size), 2):
        sockets[a][b], sockets[b][a] = socket.socketpair()
    everyone = [each for own in sockets for each in own.values()]
    for each in everyone:
        each.setblocking(False)
    made = [SocketFastPath(own, rank) for rank, own in enumerate(sockets)]
    with ThreadPoolExecutor(size) as pool:
        try:
            yield made, pool
        finally:
            for path in made:
                path.leave()
    until(lambda: all(each.fileno() < 0 for each in everyone))


def exchange(path, value, signature=b"key", member=None, length=1):
    return path.exchange(signature, torch.full([length], value), None, member or Member())


@pytest.mark.parametrize("seed", range(4))
def test_all_have_the_same_outcome_however_late_or_different_they_are(seed, monkeypatch):
    monkeypatch.setattr(socket_fast_path, "PEER_TIMEOUT", 0.002)
    monkeypatch.setattr(socket_fast_path, "WAIT_SLICE", 0.002)
    monkeypatch.setattr(socket_fast_path, "_LOOK_SECONDS", 0.001)
    chance, size, outcomes = random.Random(seed), 2 + seed, set()

    def take_part(path, value, how, pause, length):
        time.sleep(pause)
        if how == "at the leader":
            path.bypass(1)
            path.bypass(-1)
        elif how != "absent":
            return exchange(path, value, how.encode(), length=length)
        return None

    with paths(size) as (made, pool):
        for turn in range(60):
            calm, length = chance.random() < 0.5, chance.choice([1, 30_000])
            hows = ["same"] * 9 + ([] if calm else ["other", "absent", "at the leader"])
            plans = [(chance.choice(hows), 0 if calm else chance.random() / 200) for _ in made]
            values = [turn * 10 + rank for rank in range(size)]
            futures = [
                pool.submit(take_part, path, value, *plan, length)
                for path, value, plan in zip(made, values, plans, strict=True)
            ]
            assert [future.result() for future in futures] in ([values] * size, [None] * size)
            outcomes.add(futures[0].result() is None)
    assert outcomes == {False, True}


def test_an_offer_that_is_given_up_is_not_used_by_a_process_that_was_frozen():
    def give_up(absent):
        raise errors.CancelledError(f"It waited for {absent}.")

    with paths(2) as ((first, frozen), _):
        with frozen._lock:
            with pytest.raises(errors.CancelledError, match=r"waited for \[1\]"):
                exchange(first, 9, member=(quitter := Member(give_up)))
            assert not quitter.withdrawals[0].done
            assert exchange(first, 1) is None
            assert exchange(frozen, 2) is None
        quitter.withdrawals[0].result()


def test_a_busy_process_refuses_a_round_that_follows_one_settled_without_it():
    def give_up_late(absent):
        assert time.monotonic() < deadline, f"It waited for {absent}."

    deadline = time.monotonic() + 10
    with paths(3) as ((first, second, _), pool):
        for signature in (b"other", b"key"):
            waiting = pool.submit(exchange, first, 1, member=Member(give_up_late))
            assert exchange(second, 2, signature, Member(give_up_late)) is None
            assert waiting.result() is None


def test_a_socket_that_ends_before_a_vote_is_a_failure_but_leaving_is_not():
    with paths(2) as ((first, second), pool), second._lock:
        waiting = pool.submit(exchange, first, 1)
        until(lambda: first._round)
        second._peers[0].connection.shutdown(socket.SHUT_RDWR)
        assert isinstance(waiting.exception(), TransportError)
    with paths(2) as ((first, second), pool), second._lock:
        waiting = pool.submit(exchange, first, 1)
        until(lambda: first._round)
        second.leave()
        assert waiting.result() is None


def pair_in(rig):
    workers = [rig.worker(index) for index in range(2)]
    devices = [worker.device() for worker in workers]
    assert works(devices)
    made = [c.fast_path for worker in workers for c in worker.state._communicators.values()]
    return workers, devices, made


@over_sockets
def test_members_that_come_together_agree_without_their_leader(rig, monkeypatch):
    workers, devices, made = pair_in(rig)
    monkeypatch.setattr(socket_fast_path, "PEER_TIMEOUT", 60)
    for path in made:
        until(lambda path=path: not path._peers[0].at_the_leader and not path._bypassing)
    for worker in workers:
        worker.awake.clear()
    for number in range(50):
        assert [each[0] for each in reduce(devices, [ONES * number, ONES])] == [number + 1] * 2


@over_sockets
def test_a_timeout_names_a_member_whose_process_is_frozen(rig, monkeypatch):
    monkeypatch.setattr(member, "WITHDRAWAL_GRACE", 0.1)
    _, devices, (own, frozen) = pair_in(rig)
    until(lambda: not own._peers[0].at_the_leader and not own._bypassing)
    with frozen._lock, pytest.raises(errors.DeadlineExceededError, match=f"for {devices[1].name}"):
        devices[0].run(ONES, 2, timeout=0.1)
    assert isinstance(devices[1].start(ONES, 2).exception(), errors.DeadlineExceededError)
