"""Starts and stops a context's recording, and passes a start on to other engines."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.trace_pb2 import TraceAnswer, TraceControl
from opmesh_runtime.base import threads
from opmesh_runtime.tracing import recorder

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context
    from opmesh_runtime.transport.link import Link


class ContextTracer:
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
        answer(TraceAnswer(clock_nanos=recorder.now()))

    def start(self, serial: int, limit: int) -> None:
        with self._lock:
            if serial <= self.serial:
                return
            control = TraceControl(action=TraceControl.ACTION_START, serial=serial, limit=limit)
            self.serial, self._start, self._told = serial, worker_pb2.Item(trace=control), {}
            self._context.recorder = recorder.Recorder(limit)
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
