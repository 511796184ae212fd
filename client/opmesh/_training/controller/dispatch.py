"""What each run has of a call that may take several to a replica, and of its answer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from opmesh._functions.calls import Call
from opmesh._training.controller.calls import answer_of
from opmesh._training.protocol.messages import StepDone, StepRaised, StepStopped
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import OpmeshError


class Dispatch:
    """One call with several runs. Any thread may read it."""

    def __init__(self, call: Call, count: int) -> None:
        self.call, self._count = call, count
        self._lock = threading.Lock()  # Guards the field below.
        self._answers: list[Any] | None = None

    def on_failure(self, stop: Callable[[int], object]) -> None:
        """Gives `stop` the place of the first run that was not finished, even if nobody waits."""

        def look() -> None:
            failed = (
                i for i, answer in enumerate(self.answers()) if not isinstance(answer, StepDone)
            )
            if (place := next(failed, None)) is not None:
                stop(place)

        self.call.settled.on_done(lambda _: threads.spawn(look, "opmesh-strategy"))

    def answers(self) -> list[Any]:
        """Once it has settled. If the call as a whole has failed, each is that `Error`."""
        with self._lock:
            if self._answers is None:
                self._answers = self._read()
            return self._answers

    def _read(self) -> list[Any]:
        call = self.call
        try:
            if call.settled.error is None:
                return list(map(self._opened, call.read()))
            return [call.take_error()] * self._count
        except OpmeshError as error:
            return [error_codec.to_proto(error)] * self._count

    def _opened(self, answer: Any) -> Any:
        if not isinstance(answer, StepRaised):
            return answer
        error = common_pb2.Error.FromString(answer.error)
        if error.failure:
            self.call.device.peer.client.dismiss([error.failure])
        return error


class Portion:
    """It stands in a run for the `Call` that the run would have had to itself."""

    def __init__(self, dispatch: Dispatch, place: int) -> None:
        self.settled = dispatch.call.settled
        self._dispatch, self._place = dispatch, place

    @property
    def queued(self) -> bool:
        return self._dispatch.call.queued

    def answer(self) -> Any:
        return self._dispatch.answers()[self._place]


#: What a run has for a replica that has not been heard from.
Pending = Call | Portion


def portions(call: Call | common_pb2.Error, count: int, stop: Callable[[int], object]) -> list[Any]:
    """What each of the call's `count` runs has of it. `stop` is as for `Dispatch.on_failure`."""
    if count == 1 or not isinstance(call, Call):
        return [call] * count
    dispatch = Dispatch(call, count)
    dispatch.on_failure(stop)
    return [Portion(dispatch, place) for place in range(count)]


def call_of(pending: Pending) -> Call:
    return pending._dispatch.call if isinstance(pending, Portion) else pending


def awaited(call: object) -> bool:
    """Whether its answer is still to come. It never will if Ctrl-C kept it from being queued."""
    return isinstance(call, Pending) and not call.settled.done and call.queued


def latest(call: Any) -> Any:
    """The replica's answer, or the call again while that is `awaited`."""
    if not isinstance(call, Pending) or awaited(call):
        return call
    if not call.settled.done:
        return StepStopped(b"")
    return call.answer() if isinstance(call, Portion) else answer_of(call)
