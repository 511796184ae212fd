import math
import threading

import pytest
import torch

import opmesh as om
from tests.client.collectives.collecting import ONES, failure_of, issue, issue_all, works
from tests.support import W0, W1, split_cpu

PEER_DOWN = om.errors.UnavailableError("peer down")


def held_back(device):
    """Blocks the current executor on that device, until the result is called."""
    with om.executor_scope(om.Executor()), om.device(device):
        gate = om.FIFOQueue(1)
    with om.device(device):
        om.function(lambda: gate.dequeue()).submit()

    def release():
        with om.executor_scope(om.Executor()):
            gate.enqueue(torch.ones(()))

    return release


@pytest.mark.parametrize("formed", [False, True])
def test_an_abort_fails_waiters_and_later_calls_until_the_reset(devices, formed):
    kept = om.to(ONES, devices[2])
    assert not formed or works(devices)
    waiter = issue(devices[2], kept, 3, timeout=math.inf)
    with om.executor_scope(om.Executor()):
        assert works(devices, group=2)
    aborter = threading.Thread(target=om.collective.abort, args=[PEER_DOWN])
    aborter.start()
    assert failure_of(waiter, om.errors.UnavailableError).message == "peer down"
    aborter.join()

    om.collective.abort(om.errors.InternalError("too late"))
    for later in (
        lambda: issue(devices[0], ONES, 1, group=9),
        lambda: om.all_reduce([kept]),
        lambda: om.remote_call(om.collective.all_gather, kept, 3, 1, 1, target=devices[1]),
    ):
        with pytest.raises(om.errors.UnavailableError, match="peer down"):
            later()
    assert (kept + 1).tolist() == [2] * 4

    om.collective.reset()
    assert [t.tolist() for t in issue_all(devices, [kept] * 3)] == [[3] * 4] * 3


def test_resetting_everything_clears_an_abort_too(fresh):
    om.collective.abort(PEER_DOWN)
    om.reset()
    split_cpu(2)
    assert works(["CPU:0", "CPU:1"])


def test_any_exception_is_raised_as_itself(devices):
    class Stop(Exception):
        pass

    with om.device(devices[2]):
        inside = om.function(lambda: om.collective.all_reduce(ONES, 2, 1, 1)).submit()
    queued = issue(devices[1], ONES, 2, group=2)
    om.collective.abort(Stop("enough"))
    for read in (inside.result, queued.tolist, lambda: issue(devices[0], ONES, 2)):
        with pytest.raises(Stop, match="enough"):
            read()
    with pytest.raises(TypeError, match="takes an exception"):
        om.collective.abort("enough")


def test_a_function_may_abort_and_reset_for_the_whole_context(devices):
    waiter = issue(devices[1], ONES, 2, timeout=math.inf)
    om.remote_call(om.collective.abort, PEER_DOWN, target=devices[2])
    assert failure_of(waiter, om.errors.UnavailableError).message == "peer down"
    om.remote_call(om.collective.reset, target=devices[2])
    assert works(devices)


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("fault", [om.errors.UnavailableError, om.errors.DeadlineExceededError])
def test_what_was_queued_before_a_reset_never_meets_what_comes_after(devices, fault, in_a_function):
    pair = devices[1:]
    assert works(pair)
    release = held_back(pair[1])
    if in_a_function:
        with om.device(pair[1]):
            stale = om.function(lambda: om.collective.all_reduce(9 * ONES, 2, 1, 1)).submit()
    else:
        stale = issue(pair[1], 9 * ONES, 2)
    if fault is om.errors.UnavailableError:
        om.collective.abort(PEER_DOWN)
    else:
        failure_of(issue(pair[0], ONES, 2, timeout=0.1), fault)
    om.collective.reset()
    results = issue_all(pair, [ONES] * 2)
    release()
    failure_of(stale, fault)
    assert [result.tolist() for result in results] == [[2] * 4] * 2


def test_after_a_reset_a_key_may_stand_for_other_devices(devices):
    before = issue_all(devices, [ONES] * 3)
    assert before[0].tolist() == [3] * 4
    om.collective.reset()
    assert works(devices[1:])
    assert [result.tolist() for result in before] == [[3] * 4] * 3


def test_members_that_each_reset_and_try_again_meet(devices):
    @om.function
    def member(size):
        try:
            om.collective.all_reduce(ONES, size, 1, 1)
        except om.errors.InternalError:
            om.collective.reset()
            return om.collective.all_reduce(ONES, 2, 1, 1).tolist()

    futures, release = [], held_back(devices[1])
    for device, size in zip(devices[1:], (2, 3), strict=True):
        with om.device(device):
            futures.append(member.submit(size))
    release()
    assert [future.result() for future in futures] == [[2] * 4] * 2


def test_a_function_that_has_seen_the_abort_goes_on_after_the_clients_reset(cluster):
    with om.device(W0):
        news, gate = om.FIFOQueue(1), om.FIFOQueue(1)

    @om.function
    def member():
        try:
            om.collective.all_reduce(ONES, 2, 1, 1)
        except om.errors.UnavailableError:
            news.enqueue(ONES)
            gate.dequeue()
            return om.collective.all_reduce(ONES, 2, 1, 1).tolist()

    with om.executor_scope(om.Executor()), om.device(W0):
        future = member.submit()
    om.collective.abort(PEER_DOWN)
    news.dequeue()
    om.collective.reset()
    gate.enqueue(ONES)
    assert issue(W1, ONES, 2).tolist() == future.result() == [2] * 4
