"""The ordered queue of one executor on one device."""

from __future__ import annotations

import functools
import math
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import OpmeshError, ResourceExhaustedError
from opmesh_runtime.base.promise import CancelToken, Promise, current_token
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.failures import Failure
from opmesh_runtime.engine.handles import Holdings
from opmesh_runtime.transport.link import Link

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context

_IDLE_SECONDS = 5.0
# A loop of failing ops that is never waited for must not grow without bound.
_MAX_FAILURES = 64


class LaneRunner:
    """The engine's end of a lane: an ordered queue that borrows a thread while it has work.

    That thread alone changes `position`, `failures` and `bundled`.
    """

    def __init__(self, id: int, context: Context, device: Device, link: Link) -> None:
        self.id, self._link = id, link
        self.context = context
        self.device = device
        self.stream = context.random_stream(device)
        #: What it has given to the hardware.
        self.issued = device.new_queue()
        self.token = CancelToken()
        #: If its device cannot be used, the id of the one failure that all its items share.
        self.fault = 0
        #: Counts the handles that it makes, if its issuer is a worker.
        self.holdings: Holdings | None = None
        self.position: float = 0
        #: Those that it has met and that are in force, oldest first.
        self.failures: dict[int, Failure] = {}
        #: Whether its latest call came in a bundle. Its link's socket will not bring the next.
        self.bundled = False
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the two fields below.
        self._has_thread = False
        self._watchers: list[tuple[float, Promise[None]]] = []

    def depth(self) -> int:
        return self._queue.qsize()

    def put(self, work: Callable[[], object]) -> None:
        """`work` calls `advance` for itself, and raises nothing but `ExitThread`."""
        with self._lock:
            self._queue.put(work)
            if self._has_thread:
                return
            self._has_thread = True
        try:
            threads.spawn(self._drain, "opmesh-lane")
        except ResourceExhaustedError:
            self._has_thread = False  # The next piece of work asks again.
            raise

    def reply(self, link: Link, request: int, reply: worker_pb2.Reply | None) -> None:
        """With more work queued, the answer can share a frame with the next ones."""
        if request and not self.device.plain:
            try:
                self.issued.drain()
            except OpmeshError as error:
                reply = worker_pb2.Reply(error=error_codec.to_proto(error))
        (link.reply_at_once if self._queue.empty() else link.reply)(request, reply)

    def advance(self) -> None:
        self.position += 1
        if self._watchers:
            self._wake()

    def end(self) -> None:
        """Runs as the lane's last piece of work. Only notices of reports may come later."""
        self.position = math.inf
        self._wake()

    def reached(self, position: float) -> Promise[None]:
        promise: Promise[None] = Promise()
        with self._lock:
            self._watchers.append((position, promise))
        if self.position >= position:
            self._wake()
        return promise

    def take_over(self, first: Callable[[], object]) -> None:
        """Goes on with a new thread. The old one, stuck in a body, must raise `ExitThread`."""
        threads.spawn(lambda: self._drain(first), "opmesh-lane")

    def apply_failure(self, failure: Failure) -> Failure:
        """Puts a failure in force here, and returns the one that stands for it."""
        if not failure.in_force(self):
            again = (f for f in self.failures.values() if f.origin == failure.origin)
            failure = next(again, None) or self.context.failures.repeat(failure, self.id)
        if len(self.failures) < _MAX_FAILURES:
            self.failures[failure.id] = failure
        return failure if failure.id in self.failures else next(reversed(self.failures.values()))

    def pass_report(self, failure: Failure) -> None:
        self.failures.pop(failure.id, None)
        self.context.failures.pass_report(failure, self)

    def _wake(self) -> None:
        with self._lock:
            position = self.position
            due = [promise for at, promise in self._watchers if at <= position]
            if due:
                self._watchers = [watcher for watcher in self._watchers if watcher[0] > position]
        for promise in due:
            self.issued.when_drained(functools.partial(promise.resolve, None))

    def _drain(self, first: Callable[[], object] | None = None) -> None:
        current_token.set(self.token)
        # Grad mode stays on. No tensor here requires grad, but without it an LSTM's kernel would
        # not save what its backward pass needs.
        with self.issued.bound():
            if first is not None:
                first()
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        if self.bundled:
            self.bundled = False
        elif self._queue.empty() and self.device.plain and (reader := self._link.reader):
            reader.read_until(self._queue.qsize)
        try:
            work = self._queue.get(self.position != math.inf, _IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                self._has_thread = not self._queue.empty()
                return self._has_thread
        work()
        return True
