"""One call of Python code: where it runs, and how it is cancelled. The runner does the rest."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import CancelledError, InternalError, OpmeshError
from opmesh_runtime.base.promise import WAIT_SLICE, CancelToken, Promise, after_all, current_token
from opmesh_runtime.compat.imports import is_being_imported
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine import tracing
from opmesh_runtime.engine.failures import Skipped
from opmesh_runtime.engine.handles import Content, Holdings
from opmesh_runtime.engine.lane import LaneRunner
from opmesh_runtime.tensors.codec import Payload, decode_slots
from opmesh_runtime.transport.link import Link

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context

T = TypeVar("T")

# How long a body gets to act on a CancelledError, in seconds.
_GRACE_SECONDS = 1.0


@dataclass
class ReceivedFunction:
    """Pickled code that a link has been given."""

    payload: Payload
    #: The runner's, for the copies that it has unpickled, by device. `lock` guards it.
    loaded: dict[Device, dict[int, Any]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class _CallState:
    """The states of a call. An `Enum`'s members would take several times as long to look up."""

    QUEUED = "queued"
    RUNNING = "running"
    #: The body has returned and its results are being stored. Too late to cancel.
    FINISHING = "finishing"
    CANCELLED = "cancelled"


class Invocation:
    """One call of a function, which the link's reader makes and a lane or its own thread runs."""

    def __init__(
        self,
        context: Context,
        link: Link,
        item: worker_pb2.Item,
        function: ReceivedFunction,
        device: Device,
        lane: LaneRunner | None,
    ) -> None:
        self.context, self.link, self.device, self.lane = context, link, device, lane
        call, claim = item.call, link.transfers.claim
        self.request, self.call, self.function = item.request, call, function
        self.arguments = Payload.decode(call.arguments, claim)
        self.captures = decode_slots(call.captures, claim) if call.captures else []
        self.awaited: dict[int, Promise[Content]] = {}
        for slot in (*self.arguments.slots, *self.captures):
            if isinstance(slot.content, int):
                self.awaited[slot.content] = context.inbox.expect(slot.content)
        #: What must be done before it starts.
        self.conditions: list[Promise[Any]] = []
        if call.gates:
            self.conditions += map(context.inbox.expect, call.gates)
        #: What must be done before its caller hears that it was cancelled.
        self.before_cancel_reply: list[Promise[Any]] = []
        self.token = CancelToken()
        #: Counts the handles of its result, if its caller is a worker.
        self.holdings: Holdings | None = None
        #: Its reply must leave before the lane goes on.
        self.urgent = False
        #: Its reply may wait for those of the other calls in its bundle.
        self.routine = False
        #: Whether its reply has been given to the link.
        self.answered = False
        #: Called once, before the reply.
        self.on_reply: Callable[[], object] = lambda: None
        self._lock = threading.Lock()  # Guards the two fields below.
        self._state = _CallState.QUEUED
        self._thread_in_body: int | None = None

    def run(self) -> None:
        with self._lock:
            cancelled = self._state is _CallState.CANCELLED
            if not cancelled:
                self._state = _CallState.RUNNING
        if cancelled:
            self._leave_lane()
            return
        outer = current_token.set(self.token)
        started, engine = time.perf_counter(), self.context.engine
        thread, where = threading.get_ident(), self.device.name
        engine.running[self] = self.call.name, where, self.request, thread, started
        try:
            for condition in self.conditions:
                condition.wait()
            self.token.check()
            recorder = self.context.recorder
            with self.device.visit(self.lane.issued if self.lane else None):
                reply = tracing.call(recorder, self) if recorder else engine.runner(self)
        except Skipped as skipped:
            failure = self.lane.apply_failure(skipped.failure) if self.lane else skipped.failure
            reply = worker_pb2.Reply(error=failure.error)
        except BaseException as exception:
            error = exception if isinstance(exception, OpmeshError) else None
            error = error or InternalError(f"{self.call.name} could not be run: {exception!r}")
            reply = worker_pb2.Reply(error=error_codec.to_proto(error))
        del engine.running[self]
        if not self.commit():
            raise threads.ExitThread
        current_token.reset(outer)
        engine.metrics.call_seconds.observe(time.perf_counter() - started)
        if reply.HasField("error") and self.lane and self.call.queued:
            reply.error.failure = reply.error.failure or self.request
            self._fail_lane(self.lane, reply.error)
        self._leave_lane()
        self.on_reply()
        self._send(reply)
        self.answered = True

    def _send(self, reply: worker_pb2.Reply) -> None:
        link, routine = self.link, self.routine and not reply.HasField("error")
        if routine and link.bundling.owed and link.bundling.divert(self.request, reply):
            if self.lane:
                self.lane.bundled = True
        elif self.lane is None or self.urgent:
            link.reply_at_once(self.request, reply)
        else:
            self.lane.reply(link, self.request, reply)

    def body(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Runs the user's code, which a cancellation may interrupt."""
        with self._lock:
            self.token.check()
            self._thread_in_body = threading.get_ident()
        try:
            return users_code(function, args, kwargs)
        finally:
            self._thread_in_body = None

    def commit(self) -> bool:
        """From here on the reply is certain to be sent. False if it was cancelled first."""
        if self._state is _CallState.FINISHING:
            return True
        with self._lock:
            if self._state is _CallState.CANCELLED:
                return False
            self._state = _CallState.FINISHING
            return True

    def cancel(self, error: OpmeshError) -> None:
        with self._lock:
            was = self._state
            if was not in (_CallState.QUEUED, _CallState.RUNNING):
                return
            self._state = _CallState.CANCELLED
        # One that is inside opmesh gets the error from there. A second would hit its cleanup.
        interruptible = self._in_users_code()
        self.token.cancel(error)
        if interruptible:
            self.raise_in_body(_Interrupted)
        reply = worker_pb2.Reply(error=error_codec.to_proto(error))
        after_all(self.before_cancel_reply, lambda: self._reply(reply))
        if was is _CallState.RUNNING:
            threads.spawn(self._force_exit, "opmesh-interrupt")
            if self.lane:
                self.lane.take_over(self._leave_lane)

    def _fail_lane(self, lane: LaneRunner, error: common_pb2.Error) -> None:
        failure = self.context.failures.record(error, lane.id)
        error.lane = failure.error.lane
        # The caller may have cancelled it too late, and reported that.
        if failure.in_force(lane):
            lane.apply_failure(failure)

    def _leave_lane(self) -> None:
        if self.lane:
            self.lane.advance()

    def _reply(self, reply: worker_pb2.Reply) -> None:
        self.on_reply()
        self.link.reply(self.request, reply)
        self.answered = True

    def _in_users_code(self) -> bool:
        thread = self._thread_in_body
        return thread is not None and _in_users_code(threads.frame_of(thread))

    def is_importing(self) -> bool:
        """Whether its body is importing a package, which nothing interrupts."""
        thread = self._thread_in_body
        frame = None if thread is None else threads.frame_of(thread)
        return frame is not None and any(_imports_a_package(f) for f, _ in walk_stack(frame))

    def raise_in_body(self, exception: type[BaseException]) -> bool:
        """Raises it in the user's code, if that is running. C code sees it only when it returns."""
        thread = self._thread_in_body
        if thread is None or not self._in_users_code():
            return False
        set_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc
        set_exception(ctypes.c_ulong(thread), ctypes.py_object(exception))
        return True

    def _force_exit(self) -> None:
        """Ends a body that carries on, with an exception that `except Exception` misses."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while (thread := self._thread_in_body) is not None:
            if time.monotonic() > deadline and self.raise_in_body(threads.ExitThread):
                threads.abandon(thread)
                return
            time.sleep(WAIT_SLICE / 5)


def users_code(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Marks, in the stack, where code begins that a cancellation may interrupt."""
    return function(*args, **kwargs)


def passed_on(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """For a mode that hands an op on: it may be interrupted here, if the op's caller may be.

    The GIL is given up inside ops, so that is where another thread nearly always finds a body.
    """
    return function(*args, **kwargs)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_opmesh(frame: FrameType) -> bool:
    return package_of(frame) in ("opmesh", "opmesh_runtime", "opmesh_worker")


class _Interrupted(CancelledError):
    def __init__(self, message: str = "This call was cancelled.") -> None:
        super().__init__(message)


def _in_users_code(frame: FrameType | None) -> bool:
    """False inside opmesh, whose state must not be torn and whose waits see the cancel token."""
    while frame is not None:
        if frame.f_code is users_code.__code__:
            return True
        if frame.f_code is passed_on.__code__:
            frame = frame.f_back and frame.f_back.f_back
            continue
        if package_of(frame) in ("opmesh", "opmesh_runtime") or _imports_a_package(frame):
            return False
        frame = frame.f_back
    return False


def _imports_a_package(frame: FrameType) -> bool:
    """If that were cut short, the package would stay half loaded for every later call."""
    if frame.f_code.co_name != "<module>" or not frame.f_globals.get("__package__"):
        return False
    module = sys.modules.get(frame.f_globals["__name__"])
    return module is not None and is_being_imported(module)
