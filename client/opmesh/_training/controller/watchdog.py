"""Deals with runs that are stuck: it frees, reports or ends them."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import statistics
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opmesh._functions.calls import Call
from opmesh._session.ambient import current_client
from opmesh._training.controller.replica_calls import ReplicaCalls, host_device, internal_calls
from opmesh._training.controller.run import PendingAnswer, Run
from opmesh._training.protocol.messages import StepDone, StepStatus
from opmesh._training.protocol.run_log import RunLog
from opmesh._training.replica import service
from opmesh_runtime.base import clock, error_codec, threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    CancelledError,
    DeadlineExceededError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.engine.report import RunningCall, running_calls
from opmesh_runtime.transport.dialer import kill_peer

_log = logging.getLogger("opmesh")

#: No call is a stall before this many seconds, nor before this many of its function's usual
#: durations. The rest of ten is for the report.
STALL_SECONDS, _STALL_DURATIONS = 20.0, 9
_DURATIONS_KEPT, _FUNCTIONS_KEPT = 15, 256
# All in seconds. How often it looks, and how long a task gets to say where its calls are.
_TICK, _ANSWER = 0.2, 3.0
# When it suspects that a replica waits in a collective that the others will never make.
_SUSPICION_SECONDS = 2.0
# After Ctrl-C, a run gets this long, or some of its usual durations if that is longer.
_AFTER_CTRL_C, _USUAL_DURATIONS = 2.0, 3
# How long past its limit a replica may stay silent, before it is given up.
_SILENCE = 10.0
_LISTED = 3


class Watchdog:
    """Watches the oldest run in flight, on a thread that reads the log without a lock."""

    def __init__(self, log: RunLog[Run], calls: ReplicaCalls, timeout: float) -> None:
        self._log, self._calls, self._timeout = weakref.ref(log), weakref.ref(calls), timeout
        self._controller, self._stalls = calls.controller, StallPolicy()
        self._lock = threading.Lock()  # Guards `_awake`.
        self._awake = False

    def wake(self) -> None:
        """Once a run has been issued."""
        with self._lock:
            asleep, self._awake = not self._awake, True
        if asleep:
            threads.spawn(self._watch, "opmesh-watchdog", may_wait=True)

    def note_answers(self, run: Run) -> None:
        done = [answer for answer in run.answers if isinstance(answer, StepDone)]
        if len(done) == len(run.answers):
            self._stalls.finished(run.name, done[0].seconds)

    def _watch(self) -> None:
        watched, since, reported, began, suspected = None, 0.0, 0.0, 0.0, 0.0
        while True:
            time.sleep(_TICK)
            with self._lock:
                if (head := self._head()) is None:
                    self._awake = False
                    return
            if (key := (id(head[0]), head[0].number, id(head[1][0].settled))) != watched:
                watched, since, reported = key, clock.now() - _TICK, 0.0
                began = suspected = time.monotonic() - _TICK  # Waiters are freed in a debugger too.
            waited = clock.now() - since
            try:
                if self._unbundle(head[0], time.monotonic() - began):
                    continue
                if time.monotonic() > suspected + _SUSPICION_SECONDS and self._free_waiters(*head):
                    suspected = time.monotonic()
                reported = self._look(*head, waited, reported)
            except Exception:
                with self._lock:
                    self._awake = False
                raise
            finally:
                del head

    def _head(self) -> tuple[Run, list[Call]] | None:
        """The oldest run in flight, with the calls of the replicas that have yet to answer."""
        for run in self._log() or ():
            if calls := run.awaited():
                return run, calls
        return None

    def _unbundle(self, run: Run, waited: float) -> bool:
        """One late replica hides the answers of a whole branch, or keeps the run from it."""
        late = max(_SUSPICION_SECONDS, _USUAL_DURATIONS * self._stalls.usual(run.name))
        calls = self._calls()
        return (
            calls is not None and waited > min(late, self._limit(run) - _TICK) and calls.go_direct()
        )

    def _free_waiters(self, run: Run, awaited: list[Call]) -> bool:
        """A replica that has ended the run leaves waiting any other that makes more collectives.

        In a call with several runs, the client cannot see whether one has.
        """
        pending, calls = run.calls, self._calls()
        multi_run = any(isinstance(each, PendingAnswer) and each.multi_run for each in pending)
        if calls is None or len(pending) < 2 or not (multi_run or len(awaited) < len(pending)):
            return False
        calls.fail_extra_collectives()
        return True

    def _look(self, run: Run, calls: list[Call], waited: float, reported: float) -> float:
        """Returns how long the run had taken when it was last reported."""
        limit = self._limit(run)
        report_at = max(self._stalls.threshold(run.name), 2 * reported)
        if waited < min(limit, report_at):
            return reported
        states = _concurrently(lambda call: _ReplicaProbe(call, self._controller), calls)
        states = list(filter(None, states))
        # The others wait for those that do not. A call may have several runs, one after another.
        stuck = [each for each in states if not (each.status and each.status.waits)] or states
        if not states or all(call.settled.done for call in calls):
            return reported
        seconds = max(each.status.seconds if each.status else waited for each in stuck)
        if seconds >= limit:
            self._end(run, [each for each in stuck if each.is_past(limit, waited)], limit)
        if seconds < report_at:
            return reported
        limited = run.timed and self._timeout < math.inf
        ends = f"at its timeout of {self._timeout:g} s, or " if limited else ""
        _log.warning(
            "A run of %s has not finished after %.0f s. It ends %son Ctrl-C.\n%s",
            *(run.name, seconds, ends, _stacks(stuck)),
        )
        return seconds

    def _limit(self, run: Run) -> float:
        limit = self._timeout if run.timed else math.inf
        if run.given_up and run.timed:
            return min(limit, max(_AFTER_CTRL_C, _USUAL_DURATIONS * self._stalls.usual(run.name)))
        return limit

    def _end(self, run: Run, stuck: Sequence[_ReplicaProbe], limit: float) -> None:
        if not stuck:
            return
        error: OpmeshError = DeadlineExceededError(
            f"A run of {run.name} did not finish in {limit:g} s, and was ended. Mend what it is "
            f"stuck in, or raise the strategy's `timeout`.\n{_stacks(stuck)}"
        )
        if limit < self._timeout:
            run.ended_by_ctrl_c = True
            error = CancelledError(f"A run of {run.name} was ended by Ctrl-C.\n{_stacks(stuck)}")
        _concurrently(lambda each: each.abort(error), stuck)


class _ReplicaProbe:
    """What one replica has said of the run that it is in."""

    def __init__(self, call: Call, controller: int) -> None:
        self.call, self._controller = call, controller
        self.status: StepStatus | None = None
        self._answers = False
        with contextlib.suppress(OpmeshError):
            self.status, self._answers = self._ask(service.status, timeout=_ANSWER), True

    def is_past(self, limit: float, waited: float) -> bool:
        if self.status is not None:
            return self.status.seconds >= limit
        # One that answers is still loading the function, as when it imports a large package.
        return waited >= (max(limit, 10 * _SILENCE) if self._answers else limit + _SILENCE)

    def describe(self) -> str:
        name = short_task(self.call.device.name)
        if self.status is None:
            return f"The replica on {name}:\n{stack_of(self.call)}"
        verb = "waits for other replicas" if self.status.waits else "is running"
        return f"Replica {self.status.rank}, on {name}, {verb}:\n{self.status.stack}"

    def abort(self, error: OpmeshError) -> None:
        if self.status is not None:
            data = error_codec.to_proto(error).SerializeToString()
            with contextlib.suppress(OpmeshError):
                self._ask(service.abort, self.status.number, data, timeout=math.inf)
        elif self.call.cancel(error) and not self._answers:
            peer = self.call.device.peer
            link, directory = peer.link, peer.client.engine.directory
            if link.peer.context and directory is not None:
                kill_peer(link, directory, _ANSWER)
            why = "was given up, since it was stuck and did not answer."
            link.end(UnavailableError(f"{short_task(link.peer.task)} {why}", link.peer.task))

    def _ask(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        device = self.call.device
        return internal_calls.run(
            host_device(device), function, device.name, self._controller, *args, timeout=timeout
        )


def _concurrently(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The result is None for an item whose work fails."""
    promises = [Promise[Any]() for _ in items]

    def do(item: Any, promise: Promise[Any]) -> None:
        try:
            promise.resolve(work(item))
        finally:
            promise.resolve(None)

    for pair in zip(items, promises, strict=True):
        threads.spawn(functools.partial(do, *pair), "opmesh-watchdog", may_wait=True)
    return [promise.result() for promise in promises]


def _stacks(stuck: Sequence[_ReplicaProbe]) -> str:
    lines = [each.describe() for each in stuck[:_LISTED]]
    return "\n".join(lines + [f"So are {len(stuck) - _LISTED} more."] * (len(stuck) > _LISTED))


class StallPolicy:
    """Learns how long each function usually takes. It has no clock, and its owner guards it."""

    def __init__(self) -> None:
        # The function that finished longest ago is first.
        self._durations: OrderedDict[Hashable, deque[float]] = OrderedDict()

    def finished(self, function: Hashable, seconds: float) -> None:
        """Notes the duration of a call that has returned."""
        durations = self._durations.pop(function, None) or deque(maxlen=_DURATIONS_KEPT)
        durations.append(seconds)
        self._durations[function] = durations
        if len(self._durations) > _FUNCTIONS_KEPT:
            self._durations.popitem(last=False)

    def threshold(self, function: Hashable) -> float:
        """After how many seconds a call of that function is reported."""
        return max(STALL_SECONDS, _STALL_DURATIONS * self.usual(function))

    def usual(self, function: Hashable) -> float:
        """The low median, since a first call that compiles is no guide to the second."""
        return statistics.median_low(self._durations.get(function) or (0.0,))


def stack_of(call: Call) -> str:
    """Indented lines for a log or an error. It waits for a few seconds at most."""
    try:
        calls = internal_calls.run(call.device, _list_calls, timeout=_ANSWER)
    except OpmeshError:
        return "  Its task does not answer: it may be frozen, or in C code that holds the GIL."
    key = call.device.name, call.request
    its = (each.stack for each in calls if (each.device, each.request) == key)
    return next(its, "  It is not running there: it waits for earlier work, or has just ended.")


def _list_calls() -> list[RunningCall]:
    return running_calls(current_client().engine)
