"""A body's end of the client's terminal, as the file that pdb reads and writes."""

from __future__ import annotations

import bdb
import io
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from opmesh._execution.body import BodyContext, current_body
from opmesh._functions.debugging import terminal
from opmesh._functions.internal import InternalCalls
from opmesh._session.ambient import LOCAL_HOST
from opmesh._session.call_context import current_replica
from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import DeviceSpec, short_task
from opmesh_runtime.base.errors import CancelledError, OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import CancelToken, Promise, current_token, run_blocking
from opmesh_runtime.compat.dispatch import no_torch_function

T = TypeVar("T")

_calls = InternalCalls("the debugger's ")
_CLIENT = DeviceSpec.from_string(LOCAL_HOST)
_LOOK_SECONDS = 0.2


class NoTerminal(BaseException):
    """The client will give no more commands, and the body is to go on."""


class Console(io.TextIOBase):
    """The thread that is being debugged owns it. What it writes is shown with its next prompt."""

    def __init__(self, body: BodyContext) -> None:
        self._body, self._thread, run = body, threading.get_ident(), current_replica.get()
        self._run = None if run is None else run.id
        self.label = short_task(body.home) + ("" if run is None else f", replica {run.replica_id}")
        #: Whether each line is shown at once, as it must be while a statement runs.
        self.line_by_line = False
        self._text = ""
        self._session = 0
        # Resolves as the session ends, with whether that was by `quit`.
        self._over: Promise[bool] = Promise()
        self._asking = False  # The session's watcher reads it.

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs one of `terminal`'s functions in the client."""
        with no_torch_function():
            return _calls.run(self._body.client.resolve(_CLIENT), function, *args)

    def open(self, by_breakpoint: bool = False) -> None:
        """Joins the queue for the terminal, unless it is there already."""
        if self._session:
            return
        id, over, token = random_id(), Promise[bool](), current_token.get()
        self._session, self._over = id, over
        try:
            ending = self.call(terminal.open_session, id, self.label, self._run, by_breakpoint)
        finally:
            threads.spawn(lambda: self._watch(id, over, token), "opmesh-debugger", may_wait=True)
        _obey(ending)

    def leave(self, quit: bool = False) -> None:
        self._session, self._text = 0, ""
        self._over.resolve(quit)

    def write(self, text: str) -> int:
        self._text += text
        if self.line_by_line and "\n" in text:
            self.show()
        return len(text)

    def show(self) -> None:
        if text := self._take_text():
            self.call(terminal.show, text)

    def flush(self) -> None:
        """A prompt must wait for its turn."""

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        self._asking = True
        try:
            answer = self.call(terminal.ask, self._session, self._take_text())
        finally:
            self._asking = False
        _obey(answer.ending)
        return answer.line

    def _take_text(self) -> str:
        text, self._text = self._text, ""
        return text.encode(errors="backslashreplace").decode()

    def _watch(self, id: int, over: Promise[bool], token: CancelToken | None) -> None:
        """Tells the client when the thread waits, and when the session is over, however that is."""
        current_body.set(self._body)
        try:
            while not over.wait(_LOOK_SECONDS) and not (token and token.error):
                if not self._asking and _waits(self._thread):
                    self.call(terminal.note_waiting, id)
            self.call(terminal.close_session, id, bool(over.value))
        except OpmeshError:
            pass  # The link has ended, and the session with it.


def _obey(ending: terminal.Ending | None) -> None:
    if ending == "continue":
        raise NoTerminal
    if ending == "quit":
        raise bdb.BdbQuit
    if ending == "cancel":
        raise CancelledError("The debugger was interrupted, and its call or run has ended.")


def _waits(thread: int) -> bool:
    frame = threads.frame_of(thread)
    while frame is not None and frame.f_code is not run_blocking.__code__:
        frame = frame.f_back
    return frame is not None


class ConsoleStream:
    """Stands in for stdin or stdout during one command. For other threads, it is the old stream."""

    def __init__(self, console: Console, stream: Any) -> None:
        self._console, self._stream = console, stream
        self._thread: int | None = threading.get_ident()

    def release(self) -> None:
        """Commands of two sessions may end in any order, so it can be left in its place."""
        self._thread = None

    def __getattr__(self, name: str) -> Any:
        return getattr(
            self._console if threading.get_ident() == self._thread else self._stream, name
        )
