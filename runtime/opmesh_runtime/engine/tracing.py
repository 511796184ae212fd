"""Starts and stops a context's trace, and turns each kind of work into a span."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.trace_pb2 import TraceAnswer, TraceControl
from opmesh_runtime.base import threads
from opmesh_runtime.tracing import recorder as recording
from opmesh_runtime.tracing.recorder import Details, Recorder, short_device, tensor_bytes
from opmesh_runtime.transport.link import Link

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context
    from opmesh_runtime.engine.invocation import Invocation
    from opmesh_runtime.engine.lane import LaneRunner
    from opmesh_runtime.engine.ops import CompiledOp

T = TypeVar("T")


class ContextTracer:
    """The switch of one context's recording, which passes each start on to other engines."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Guards the fields below and the context's `recorder`. It is held while a start is passed
        # on, so that work which came behind another copy of the start cannot overtake it.
        self._lock = threading.Lock()
        self.serial = 0
        self._start: worker_pb2.Item | None = None
        self._told: dict[int, common_pb2.Endpoint] = {}

    def handle(self, control: TraceControl, answer: Callable[[TraceAnswer], object]) -> None:
        """Does not block."""
        if control.action == TraceControl.ACTION_STOP:
            stopped = self.stop(control.serial)
            threads.spawn(lambda: answer(stopped()), "opmesh-trace")
            return
        if control.action == TraceControl.ACTION_START:
            self.start(control.serial, control.limit)
        answer(TraceAnswer(clock_nanos=recording.now()))

    def start(self, serial: int, limit: int) -> None:
        with self._lock:
            if serial <= self.serial:
                return
            control = TraceControl(action=TraceControl.ACTION_START, serial=serial, limit=limit)
            self.serial, self._start, self._told = serial, worker_pb2.Item(trace=control), {}
            self._context.recorder = Recorder(limit)
            for link in self._context.links.to_engines():
                self._tell(link)

    def on_new_link(self, link: Link) -> None:
        """Brings the engine at the other end of a new link into the trace."""
        with self._lock:
            self._tell(link)

    def stop(self, serial: int) -> Callable[[], TraceAnswer]:
        """Ends the recording at once. The result does the slow work of packing it."""
        with self._lock:
            if serial < self.serial:
                return TraceAnswer
            ended = self._context.recorder if serial == self.serial else None
            told = list(self._told.values()) if ended else []
            self.serial, self._start, self._told, self._context.recorder = serial, None, {}, None

        def pack() -> TraceAnswer:
            answer = ended.finish() if ended else TraceAnswer()
            answer.told.extend(told)
            return answer

        return pack

    def _tell(self, link: Link) -> None:
        if self._start is not None:
            link.send(self._start, flush=True)
            if link.peer.address:
                self._told[link.peer.incarnation] = link.peer


class TimedOps:
    """A stand-in for a batch's ops and its lane's `advance`, which begin and end each op.

    So the loop over ops needs no test of its own for whether it is traced.
    """

    def __init__(
        self, recorder: Recorder, lane: LaneRunner, compiled_ops: dict[int, CompiledOp]
    ) -> None:
        self._recorder, self._lane, self._compiled_ops = recorder, lane, compiled_ops
        self._track = _track(recorder, lane)
        self._name, self._start = "", 0

    def __getitem__(self, id: int) -> CompiledOp:
        compiled = self._compiled_ops[id]
        self._name, self._start = compiled.name, recording.now()
        return compiled

    def advance(self) -> None:
        self._recorder.add(self._track, "op", self._name, self._start)
        self._lane.advance()


def op(lane: LaneRunner, name: str, step: Callable[[], T]) -> T:
    if (recorder := lane.context.recorder) is None:
        return step()
    with recorder.span(_track(recorder, lane), "op", name):
        return step()


def copy(
    lane: LaneRunner, name: str, id: int, step: Callable[[], T], **details: Any
) -> Callable[[], T]:
    """Wraps a step that moves the tensor with that handle."""
    if (recorder := lane.context.recorder) is None:
        return step

    def timed() -> T:
        with recorder.span(_track(recorder, lane), "copy", name, **details) as found:
            result = step()
            found["bytes"] = tensor_bytes(lane.context.table.tensors.get(id))
            return result

    return timed


def in_lane(lane: LaneRunner, step: Callable[[], T]) -> Callable[[], T]:
    """Wraps a step whose own spans belong on the lane's track."""
    if (recorder := lane.context.recorder) is None:
        return step

    def placed() -> T:
        with recorder.on(_track(recorder, lane)):
            return step()

    return placed


def call(recorder: Recorder, invocation: Invocation) -> worker_pb2.Reply:
    lane, device = invocation.lane, invocation.device.name
    track = _track(recorder, lane) if lane else f"{short_device(device)} outside lanes"
    with recorder.span(track, "call", invocation.call.name) as details:
        details["caller"] = invocation.link.peer.task
        reply = invocation.context.engine.runner(invocation)
        if reply.HasField("error"):
            details["error"] = reply.error.message[:200]
        return reply


def wait(
    recorder: Recorder, name: str, **details: Any
) -> contextlib.AbstractContextManager[Details]:
    return recorder.span(recorder.track or threading.current_thread().name, "wait", name, **details)


def _track(recorder: Recorder, lane: LaneRunner) -> str:
    return recorder.track_of(lane.device.name, lane.id)
