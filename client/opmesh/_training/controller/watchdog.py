"""Reports a run that has stalled, and ends one that is overdue or that Ctrl-C has given up on."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opmesh._functions.calls import Call
from opmesh._session.peer import PeerDevice
from opmesh._tensor import scope
from opmesh._training.controller.calls import shipment_of
from opmesh._training.controller.dispatch import awaited, call_of
from opmesh._training.controller.run import Run
from opmesh._training.controller.stalls import StallPolicy, stack_of
from opmesh._training.protocol.messages import StepStatus
from opmesh._training.protocol.run_log import RunLog
from opmesh._training.replica import service
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import host_of, short_task
from opmesh_runtime.base.errors import (
    CancelledError,
    DeadlineExceededError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.promise import Promise

_log = logging.getLogger("opmesh")

# All in seconds. How often it looks, and how long a replica gets to say where it is.
_TICK, _ANSWER = 0.2, 3.0
# After Ctrl-C, a run gets this long, or some of its usual durations if that is longer.
_AFTER_CTRL_C, _USUAL_DURATIONS = 2.0, 3
# How long past its limit a replica may stay silent, before it is given up.
_SILENCE = 10.0
_LISTED = 3


class Watchdog:
    """It has a thread while runs are in flight, which reads the log without a lock."""

    def __init__(self, controller: int, log: RunLog, timeout: float, stalls: StallPolicy) -> None:
        self._controller, self._log, self._timeout, self._stalls = (
            controller,
            weakref.ref(log),
            timeout,
            stalls,
        )
        self._lock = threading.Lock()  # Guards `_awake`.
        self._awake = False

    def wake(self) -> None:
        """Once a run has been issued."""
        with self._lock:
            asleep, self._awake = not self._awake, True
        if asleep:
            threads.spawn(self._watch, "opmesh-watchdog", may_wait=True)

    def _watch(self) -> None:
        watched, since, reported = None, 0.0, 0.0
        while True:
            time.sleep(_TICK)
            with self._lock:
                if (head := self._head()) is None:
                    self._awake = False
                    return
            if (key := (id(head[0]), head[0].number, id(head[1][0].settled))) != watched:
                watched, since, reported = key, time.monotonic() - _TICK, 0.0
            try:
                reported = self._look(*head, time.monotonic() - since, reported)
            except Exception:
                with self._lock:
                    self._awake = False
                raise
            del head

    def _head(self) -> tuple[Run, list[Call]] | None:
        """The oldest run in flight, with the calls of the replicas that have yet to answer."""
        for run in self._log() or ():
            if calls := [call_of(each) for each in list(run.calls) if awaited(each)]:
                return run, calls
        return None

    def _look(self, run: Run, calls: list[Call], waited: float, reported: float) -> float:
        """Returns how long the run had taken when it was last reported."""
        limit = self._limit(run)
        report_at = max(self._stalls.threshold(run.name), 2 * reported)
        if waited < min(limit, report_at):
            return reported
        states = _side_by_side(lambda call: _Replica(call, self._controller), calls)
        states = list(filter(None, states))
        # The others wait for those that do not. A call may have several runs, one after another.
        stuck = [each for each in states if not (each.progress and each.progress.waits)] or states
        if not states or all(call.settled.done for call in calls):
            return reported
        seconds = max(each.progress.seconds if each.progress else waited for each in stuck)
        if seconds >= limit:
            self._end(run, [each for each in stuck if each.is_past(limit, waited)], limit)
        if seconds < report_at:
            return reported
        ends = f"at its timeout of {self._timeout:g} s, or " * (
            run.timed and self._timeout < math.inf
        )
        _log.warning(
            "A run of %s has not finished after %.0f s. It ends %son Ctrl-C.\n%s",
            *(run.name, seconds, ends, _whereabouts(stuck)),
        )
        return seconds

    def _limit(self, run: Run) -> float:
        limit = self._timeout if run.timed else math.inf
        if run.given_up and run.timed:
            return min(limit, max(_AFTER_CTRL_C, _USUAL_DURATIONS * self._stalls.usual(run.name)))
        return limit

    def _end(self, run: Run, stuck: Sequence[_Replica], limit: float) -> None:
        if not stuck:
            return
        error: OpmeshError = DeadlineExceededError(
            f"A run of {run.name} did not finish in {limit:g} s, and was ended. Mend what it is "
            f"stuck in, or raise the strategy's `timeout`.\n{_whereabouts(stuck)}"
        )
        if limit < self._timeout:
            run.ended_by_ctrl_c = True
            error = CancelledError(
                f"A run of {run.name} was ended by Ctrl-C.\n{_whereabouts(stuck)}"
            )
        _side_by_side(lambda each: each.halt(error), stuck)


class _Replica:
    """What one has said of the run that it is in."""

    def __init__(self, call: Call, controller: int) -> None:
        self.call, self._controller = call, controller
        self.progress: StepStatus | None = None
        self._answers = False
        with contextlib.suppress(OpmeshError):
            self.progress, self._answers = self._ask(service.progress, timeout=_ANSWER), True

    def is_past(self, limit: float, waited: float) -> bool:
        if self.progress is not None:
            return self.progress.seconds >= limit
        # One that answers is still loading the function, as when it imports a large package.
        return waited >= (max(limit, 10 * _SILENCE) if self._answers else limit + _SILENCE)

    def describe(self) -> str:
        name = short_task(self.call.device.name)
        if self.progress is None:
            return f"The replica on {name}:\n{stack_of(self.call)}"
        verb = "waits for other replicas" if self.progress.waits else "is running"
        return f"Replica {self.progress.rank}, on {name}, {verb}:\n{self.progress.stack}"

    def halt(self, error: OpmeshError) -> None:
        if self.progress is not None:
            data = error_codec.to_proto(error).SerializeToString()
            with contextlib.suppress(OpmeshError):
                self._ask(service.halt, self.progress.number, data, timeout=math.inf)
        elif self.call.cancel(error) and not self._answers:
            link = self.call.device.peer.link
            why = (
                f"{short_task(link.peer.task)} was given up, since it was stuck and did not answer."
            )
            link.end(UnavailableError(why, link.peer.task))

    def _ask(self, entry: Callable[..., Any], *args: Any, timeout: float) -> Any:
        """On the host, since a call on a lazy device would cut the graph of the run."""
        device: PeerDevice = self.call.device
        host = device.peer.device(host_of(device.name))
        with torch.no_grad(), scope.entered(None):
            call = Call(shipment_of(entry), (device.name, self._controller, *args), {}, host)
            return call.run_outside_lanes(timeout)


def _side_by_side(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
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


def _whereabouts(stuck: Sequence[_Replica]) -> str:
    lines = [each.describe() for each in stuck[:_LISTED]]
    return "\n".join(lines + [f"So are {len(stuck) - _LISTED} more."] * (len(stuck) > _LISTED))
