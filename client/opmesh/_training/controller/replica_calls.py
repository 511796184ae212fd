"""Makes a training controller's calls on its replicas, and reads their answers."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opmesh._functions.calls import Call
from opmesh._functions.internal import InternalCalls, ReplicaCall, ignore, result_or_error
from opmesh._functions.serialized import SerializedFunction
from opmesh._session.ambient import executor_scope
from opmesh._session.executor import Executor
from opmesh._session.peer import PeerDevice
from opmesh._tensor import scope
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.controller.run import PendingAnswer, Run
from opmesh._training.protocol.messages import (
    Answer,
    RankAssignment,
    StepDone,
    StepRaised,
    StepStopped,
    was_stopped,
)
from opmesh._training.replica import service
from opmesh_protos.v1.common_pb2 import Error
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import host_of
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.engine import fan_out
from opmesh_runtime.engine.metrics import RecoveryCause
from opmesh_runtime.transport.link import Link

#: How often a wait looks at the answers so far, in seconds.
POLL_SECONDS = 0.1

internal_calls = InternalCalls("a strategy's ")


class ReplicaCalls:
    """One controller's calls, under its lock. Any thread may `stop`, `cancel` and `notify`.

    The calls of a run or of a reconfiguration meet in collectives, so when one fails, the others
    are told to stop. That does not wait until somebody reads the answers.
    """

    def __init__(self, controller: int) -> None:
        self.controller = controller
        self._executor = Executor()
        self._group = _GroupNotices(controller, 0, ())  # It is replaced whole.

    def issue(self, runs: Sequence[Run], layout: ReplicaLayout) -> None:
        """Queues the runs, in one call to each replica."""
        group, table = self._group, []
        for place, run in enumerate(runs):
            try:
                table.append(run.take_requests(self.controller, layout))
            except OpmeshError as error:
                run.calls = [error_codec.to_proto(error)] * len(group.devices)
                runs = runs[:place]
                break
        if not runs:
            return
        first, arguments = runs[0].number, runs[0].arguments
        assert arguments is not None
        for manager in arguments.managers:
            if manager.error is not None:  # Some replicas may have joined since it said so.
                group.cancel(manager.key)
        with arguments.modes():
            calls = _prepare(arguments.function, group.devices, zip(*table, strict=True))
            # Before they are sent, since the program already has the results of held runs.
            each = [_pending(call, len(runs), lambda at: group.stop(first + at)) for call in calls]
            for place, run in enumerate(runs):
                run.calls = [pending[place] for pending in each]
            self._send(calls, functools.partial(group.stop, first), group.bundled)

    def reconfigure(
        self,
        devices: Sequence[PeerDevice],
        ranks: Sequence[RankAssignment],
        committed: int,
        cause: RecoveryCause | None,
    ) -> list[Any]:
        self._group = group = _GroupNotices(self.controller, ranks[0].key, devices)
        each = [(self.controller, rank, committed, cause) for rank in ranks]
        return self.call(service.reconfigure, devices, each, functools.partial(group.stop, 0))

    def call(
        self,
        function: Callable[..., Any],
        devices: Sequence[PeerDevice],
        each: Iterable[Any],
        on_failure: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """Calls it on each device with its own arguments, and waits for each result or `Error`."""
        calls = _prepare(internal_calls.serialized(function), devices, each)
        try:
            self._send(calls, on_failure)
            return list(map(result_or_error, calls))
        except KeyboardInterrupt:
            for call in calls:
                ignore(call)
            raise

    def stop(self, first: int) -> None:
        """Fails the collectives of the runs from `first` on."""
        self._group.stop(first)

    def cancel(self, manager: int) -> None:
        """Fails the steps that the `CancellationManager` with that key covers."""
        self._group.cancel(manager)

    def fail_extra_collectives(self) -> None:
        """Has each replica fail any collective that others begin in the last run that it ended."""
        self._group.notify(service.fail_extra_collectives)

    def go_direct(self) -> bool:
        """Takes the runs in flight off the tree. False if none is on it."""
        return self._group.go_direct()

    def _send(
        self, calls: Iterable[Call | Error], on_failure: Callable[[], object], bundled: bool = False
    ) -> None:
        requests: dict[Link, list[int]] = {}
        try:
            with scope.entered(None), executor_scope(self._executor):
                for call in calls:
                    if isinstance(call, Error):
                        on_failure()
                        continue
                    call.settled.on_done(lambda settled: on_failure() if settled.error else None)
                    own = requests.setdefault(call.device.peer.link, [])
                    try:
                        call.bundled = bundled
                        call.submit()
                    except OpmeshError as error:
                        call.cancel(error_codec.fresh(error))
                    own.append(call.request)
            if bundled:
                fan_out.send(requests)
        except BaseException:  # Such as Ctrl-C. Those that were called would wait in vain.
            for link in requests:
                link.outbox.flush()
            on_failure()
            raise


def answers_of(run: Run) -> list[Answer | None]:
    """Each replica's answer, or None. It waits briefly for all, unless one is the first to stop."""
    calls = run.calls or [StepStopped(b"")] * len(run.answers)  # Ctrl-C came before they were made.
    answers = [
        old or (call.answer() if isinstance(call, PendingAnswer) else call)
        for old, call in zip(run.answers, calls, strict=True)
    ]
    known_to_stop = was_stopped(run.answers)
    if was_stopped(answers) and not known_to_stop:
        return answers
    deadline = time.monotonic() + POLL_SECONDS
    for rank, call in enumerate(calls):
        if answers[rank] is None:
            assert isinstance(call, PendingAnswer)
            if not call.call.settled.wait(deadline - time.monotonic()):
                break
            answers[rank] = call.answer()
            if not (known_to_stop or isinstance(answers[rank], StepDone)):
                break
    return answers


def host_device(device: PeerDevice) -> PeerDevice:
    """Where to ask about a run. A call on a lazy device itself would cut the run's graph."""
    return device.peer.device(host_of(device.name))


class _GroupNotices:
    """Reaches the replicas of one group outside their lanes. It never waits, and never fails."""

    def __init__(self, controller: int, key: int, devices: Sequence[PeerDevice]) -> None:
        self.devices, self._group = devices, (controller, key)
        self._links = {device.peer.link for device in devices}
        #: Whether runs go to them through a tree.
        self.bundled = len(self._links) >= fan_out.FEWEST
        self._lock = threading.Lock()  # Guards the fields below. Links' readers take it too.
        self._cancelled: set[int] = set()  # The managers that the replicas have been told of.
        self._first = math.inf  # The earliest run that they have been told to stop at.

    def stop(self, first: int) -> None:
        with self._lock:
            was, self._first = self._first, min(self._first, first)
        if first < was:
            self.go_direct()
            self.notify(service.interrupt, first)

    def go_direct(self) -> bool:
        return self.bundled and sum(link.bundling.go_direct() for link in self._links) > 0

    def cancel(self, manager: int) -> None:
        with self._lock:
            if manager in self._cancelled:
                return
            self._cancelled.add(manager)
        for device in self.devices:
            internal_calls.notify(host_device(device), service.cancel, manager)

    def notify(self, function: Callable[..., Any], *args: Any) -> None:
        for device in self.devices:
            internal_calls.notify(host_device(device), function, device.name, *self._group, *args)


class _MultiRunAnswers:
    """Reads the answers to a call with several runs, once. Any thread may ask."""

    def __init__(self, call: Call, count: int, stop: Callable[[int], object]) -> None:
        """It gives `stop` the place of the first run that was not finished."""
        self._call, self._count = call, count
        self._lock = threading.Lock()  # Guards the field below.
        self._answers: list[Answer] | None = None

        def look() -> None:
            failed = (i for i in range(count) if not isinstance(self.answer(i), StepDone))
            if (place := next(failed, None)) is not None:
                stop(place)

        call.settled.on_done(lambda _: threads.spawn(look, "opmesh-strategy"))

    def answer(self, place: int) -> Answer:
        """Once the call has settled. If it has failed as a whole, each answer is that `Error`."""
        with self._lock:
            if self._answers is None:
                self._answers = self._read()
            return self._answers[place]

    def _read(self) -> list[Answer]:
        try:
            reply = result_or_error(self._call)
        except OpmeshError as error:
            reply = error_codec.to_proto(error)
        return [reply] * self._count if isinstance(reply, Error) else list(map(self._opened, reply))

    def _opened(self, answer: Answer | StepRaised) -> Answer:
        if not isinstance(answer, StepRaised):
            return answer
        error = Error.FromString(answer.error)
        if error.failure:
            self._call.device.peer.client.dismiss([error.failure])
        return error


def _prepare(
    function: SerializedFunction, devices: Sequence[PeerDevice], each: Iterable[Any]
) -> list[Call | Error]:
    """For each device a call with its own arguments, not yet sent, or why there is none."""
    calls: list[Call | Error] = []
    with scope.entered(None):
        for device, args in zip(devices, each, strict=True):
            try:
                calls.append(ReplicaCall(function, args, {}, device))
            except OpmeshError as error:
                calls.append(error_codec.to_proto(error))
    return calls


def _pending(
    call: Call | Error, count: int, stop: Callable[[int], object]
) -> Sequence[PendingAnswer | Error]:
    """What each of the call's `count` runs has of it."""
    if isinstance(call, Error):
        return [call] * count
    if count == 1:
        return [PendingAnswer(call, functools.partial(result_or_error, call), multi_run=False)]
    answers = _MultiRunAnswers(call, count, stop)
    return [PendingAnswer(call, functools.partial(answers.answer, i), True) for i in range(count)]
