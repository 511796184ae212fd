"""What must hold when one of three workers dies or falls silent, whatever the cause."""

import concurrent.futures
import contextlib
import contextvars
import ctypes
import fcntl
import itertools
import math
import os
import signal
import threading
import time

import psutil
import pytest
import torch

import opmesh as om
from tests.stopping import worker_pid
from tests.support import W0, W1, W2, eventually

WORKERS = (W0, W1, W2)

_group_keys = itertools.count(1000)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def frozen_whole(pid):
    """With all its descendants, as a machine freezes. Some may end meanwhile."""
    root = psutil.Process(pid)

    def signal_each(processes, number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    with frozen(pid):
        signal_each(family := root.children(recursive=True), signal.SIGSTOP)
        try:
            yield
        finally:
            signal_each(family, signal.SIGCONT)


def hold_the_gil(seconds):
    """Returns the longest time for which another thread of this process could not run."""
    ticks, done = [time.monotonic()], threading.Event()

    def tick():
        while not done.wait(0.05):
            ticks.append(time.monotonic())

    ticker = threading.Thread(target=tick)
    ticker.start()
    ctypes.PyDLL(None).sleep(seconds)
    done.set()
    ticker.join()
    return max(b - a for a, b in itertools.pairwise([*ticks, time.monotonic()]))


def issue_reduction(tasks, size, group):
    """Each task's call, with no time limit."""
    results = []
    for task in tasks:
        with om.device(task):
            results.append(
                om.collective.all_reduce(torch.ones(2), size, group, 1, timeout=math.inf)
            )
    return results


def reduce_once(tasks, group=None):
    """Checks that the tasks can reduce, by default as a new group, and returns its key."""
    group = group or next(_group_keys)
    for result in issue_reduction(tasks, len(tasks), group):
        assert result.tolist() == [len(tasks)] * 2
    return group


def loss_of(read):
    """The task that is named by the UnavailableError that `read` must raise."""
    with pytest.raises(om.errors.UnavailableError) as raised:
        read()
    return raised.value.task


def start_loading():
    return iter(torch.utils.data.DataLoader(torch.arange(8), num_workers=1))


def check_kill_and_restart(kill, restart, during=contextlib.nullcontext):
    """`kill()` ends W1 and `restart(W1)` brings it back, both inside `during()`."""
    here, there = om.to(torch.ones(1 << 20), W0), om.to(torch.ones(1 << 20), W1)
    with om.device(W1):
        queue, variable = om.FIFOQueue(1), om.Variable(1.0)
    loading = om.create(start_loading, device=W1)
    assert om.to(there, W0).sum().item() == om.to(here, W1).sum().item()
    with during(), concurrent.futures.ThreadPoolExecutor() as threads:
        with om.device(W1):
            call = om.function(lambda: time.sleep(3600)).submit()
        stuck = there + 1
        copy_out, copy_in = om.to(stuck, W0), om.to(here, W1)
        with om.device(W2):
            nested = om.function(lambda: queue.dequeue()).submit()
            dependent = om.function(lambda value: value).submit(call)
        waits = [
            threads.submit(loss_of, wait)
            for wait in (stuck.cpu, queue.dequeue, lambda: om.remote_call(queue.dequeue, target=W1))
        ]
        kill()

        assert [wait.result() for wait in waits] == [W1] * 3
        for wait in (call.result, nested.result, dependent.result, copy_out.cpu, copy_in.cpu):
            assert loss_of(wait) == W1
        assert not om.check_alive(W1)
        assert loss_of(lambda: om.to(here, W1)) == W1
        om.async_wait()
        restart(W1)

    assert om.check_alive(W1)
    new = [om.to(here * 7, W1) for _ in range(10)]
    assert new[-1].mean().item() == 7
    for old in (
        there.cpu,
        lambda: (new[0] + there).cpu(),
        lambda: om.to(there, W0).cpu(),
        lambda: om.remote_call(lambda x: x.sum().item(), there, target=W1),
        lambda: om.remote_call(lambda x: x.sum().item(), there, target=W2),
        lambda: variable.read_value().item(),
        lambda: om.remote_call(next, loading, target=W1),
        queue.size,
    ):
        assert loss_of(old) == W1
    assert om.to(new[0], W0).mean().item() == 7
    om.async_wait()


@om.function
def _add_now_and_late(total, folder):
    """The late part has a thread of its own, which a cancellation does not interrupt."""

    def late():
        while not (folder / "go").exists():
            time.sleep(0.01)
        try:
            total.assign_add(100)
            total.read_value().item()
        except om.errors.OpmeshError:
            (folder / "refused").touch()

    total.assign_add(1)
    om.async_wait()
    fcntl.flock(os.open(folder / "alive", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    threading.Thread(target=contextvars.copy_context().run, args=(late,), daemon=True).start()
    (folder / "started").touch()
    time.sleep(3600)


def check_loss_and_return(victim, outage, folder):
    """`outage` is a context manager, inside which the coordinator does not hear the victim."""
    survivors = [task for task in WORKERS if task != victim]
    group = reduce_once(WORKERS)
    pid = om.remote_call(worker_pid, target=victim)
    old, kept = om.to(torch.ones(1), victim), om.to(torch.ones(1), survivors[0])
    with om.device(survivors[1]):
        total = om.Variable(torch.tensor(0))
    om.async_wait()
    with om.executor_scope(om.Executor()), om.device(victim):
        call = _add_now_and_late.submit(total, folder)
    eventually((folder / "started").exists)

    waiting = issue_reduction(survivors, 3, group)
    with outage:
        assert [loss_of(result.tolist) for result in waiting] == [victim] * 2
        assert loss_of(call.result) == loss_of(old.item) == victim
        assert [task for task in WORKERS if om.check_alive(task)] == survivors
        reduce_once(survivors)
        (folder / "go").touch()

    with (folder / "alive").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Once its process has ended, in whatever container.
    eventually(lambda: om.check_alive(victim))
    assert om.remote_call(worker_pid, target=victim) == pid
    assert om.to(kept, victim).item() == 1
    assert loss_of(old.item) == victim
    reduce_once(WORKERS)
    assert total.read_value().item() == 1
