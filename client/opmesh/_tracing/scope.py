"""The scope that records a trace."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from opmesh._execution.body import current_body
from opmesh._session.ambient import current_client, current_executor
from opmesh._session.client import Client
from opmesh._tracing import timeline
from opmesh._tracing.timeline import TaskTrace, gather
from opmesh_runtime.base import promise
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.engine import tracing
from opmesh_runtime.tracing import recorder

_log = logging.getLogger("opmesh")

# How many spans each task keeps.
_LIMIT = 250_000
_NOT_THE_USERS = ("opmesh", "opmesh_runtime", "torch", "contextlib")

_tracing = threading.Lock()  # Held during a trace. Its holder owns `promise.wait_tracer`.


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes one timeline of this client's work on all tasks, which Perfetto opens.

    Leaving the scope waits for the current executor, whose failures are left to be reported later.
    The file is written even if the block raises or a worker is lost.

    Example:
        >>> with om.trace("step.json"):
        ...     y = om.to(torch.ones(2), "/job:worker/task:0") + 1
    """
    if current_body.get() is not None:
        raise FailedPreconditionError(
            "om.trace cannot be used inside a function on a device. Put it around the call."
        )
    target = _writable(path)
    if not _tracing.acquire(blocking=False):
        raise FailedPreconditionError(
            "A trace is already being recorded, and it covers all of this client's threads. "
            "Leave that om.trace before entering another."
        )
    try:
        recording = _Recording(current_client())
        try:
            recording.start()
            try:
                yield
            except BaseException as error:
                recording.notes.append(f"The traced block raised {type(error).__name__}.")
                if isinstance(error, Exception):  # Ctrl-C must not be followed by another wait.
                    current_executor()._drain()
                raise
            current_executor()._drain()
        finally:
            recording.save(target)
    finally:
        _tracing.release()


class _Recording:
    """One trace in progress, from its start until its file is written."""

    def __init__(self, client: Client) -> None:
        self.notes: list[str] = []
        self._client = client
        self._serial = client.context.tracing.serial + 1
        self._began = recorder.now()
        self._lock = threading.RLock()  # Guards `_tasks`. Any thread may close the context.
        self._tasks: list[TaskTrace] = []

    def start(self) -> None:
        self._client.context.tracing.start(self._serial, _LIMIT)
        self._client.before_close = self._end_early
        promise.wait_tracer = self._watch

    def save(self, target: Path) -> None:
        try:
            self._end()
        finally:
            self._write(target)
            for task in self._tasks:
                for note in timeline.notes_on(task):
                    _log.warning("%s is incomplete. %s", target, note)

    def _write(self, target: Path) -> None:
        """Replaces the file whole, or not at all."""
        temporary = _beside(target)
        try:
            with temporary.open("w", encoding="utf-8") as file:
                timeline.write(file, self._tasks, self._began, self.notes)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)

    def _end(self) -> None:
        with self._lock:
            if not self._tasks:
                promise.wait_tracer = self._client.before_close = None
                if self._client.closed:
                    self.notes.append("The trace's context was replaced, with the workers' spans.")
                gather(self._client, self._serial, self._tasks)

    def _end_early(self) -> None:
        self.notes.append("The trace ends where its context was closed.")
        self._end()

    def _watch(self) -> contextlib.AbstractContextManager[object]:
        """Names a wait after the user's line that led to it. A wait with no such line is idle."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and _package(frame) in _NOT_THE_USERS:
            frame = frame.f_back
        own, body = self._client.context.recorder, current_body.get()
        foreign = body is not None and body.client is not self._client
        if own is None or foreign or frame is None or _package(frame) == "threading":
            return contextlib.nullcontext()
        code = frame.f_code
        name = f"wait at {os.path.basename(code.co_filename)}:{frame.f_lineno}"
        return tracing.wait(own, name, file=code.co_filename, function=code.co_name)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _writable(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"om.trace takes the path of a file, not a {type(path).__name__}.")
    target = Path(path).resolve()  # The block may change the working directory.
    try:
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, "it names a folder")
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        probe = _beside(target)
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        advice = "Name a file in a folder that exists and is writable"
        message = f"om.trace cannot write there ({error.strerror}). {advice}"
        raise OSError(error.errno, message, os.fspath(path)) from None
    return target


def _beside(target: Path) -> Path:
    return target.with_name(f".opmesh-trace-{random_id():x}")


def _after_fork() -> None:
    """A child, such as a DataLoader's, takes no part in its parent's trace."""
    promise.wait_tracer = None


os.register_at_fork(after_in_child=_after_fork)
