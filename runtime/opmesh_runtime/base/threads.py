"""A pool of daemon threads with no bound, so that blocked work never keeps other work waiting."""

from __future__ import annotations

import contextvars
import gc
import logging
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType

from opmesh_runtime.base.errors import ResourceExhaustedError

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 2.0

_Job = tuple[Callable[[], object], str]

_gc_lock = threading.Lock()  # Keeps one `all_frames` from turning the collector on under another.


class ExitThread(BaseException):
    """The exception that ends a job and keeps its thread from being used again."""


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the three fields below.
        self._idle: list[queue.SimpleQueue[_Job | None]] = []
        self._threads: set[threading.Thread] = set()
        self._postponed: deque[_Job] = deque()

    def spawn(self, work: Callable[[], object], name: str, *, may_wait: bool = False) -> None:
        """Runs `work` on a pooled thread, with no context variables set.

        If the system gives no more threads, that is a ResourceExhaustedError. With `may_wait`, the
        work waits for the next one that is free instead.
        """
        job = work, name
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return
            inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            inbox.put(job)
            thread = threading.Thread(target=self._serve, args=(inbox,), daemon=True)
            self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            with self._lock:
                self._threads.discard(thread)
                if self._idle:
                    self._idle.pop().put(job)
                elif may_wait and self._threads:
                    self._postponed.append(job)
                else:
                    raise ResourceExhaustedError(
                        f"This process cannot start another thread ({error}). Use fewer executors "
                        "and calls at once, or raise its limits on threads and memory."
                    ) from None

    def abandon(self, ident: int) -> None:
        """Keeps `join` from waiting for a thread that may never end."""
        with self._lock:
            self._threads = {thread for thread in self._threads if thread.ident != ident}

    def join(self, timeout: float) -> None:
        """Ends the idle threads, and waits that long for the busy ones."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                while self._idle:
                    self._idle.pop().put(None)
                busy = [t for t in self._threads if t is not threading.current_thread()]
            if not busy:
                return
            if busy[0].is_alive():
                busy[0].join(0.01)

    def _serve(self, inbox: queue.SimpleQueue[_Job | None]) -> None:
        try:
            while self._run_next(inbox):
                with self._lock:
                    if self._postponed:
                        inbox.put(self._postponed.popleft())
                    else:
                        self._idle.append(inbox)
        except ExitThread:
            pass
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())

    def _run_next(self, inbox: queue.SimpleQueue[_Job | None]) -> bool:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    return False
            job = inbox.get()
        if job is None:
            return False
        work, threading.current_thread().name = job
        try:
            contextvars.Context().run(work)
        except Exception:
            _log.exception("%s failed", job[1])
        return True


_pool = _Pool()
spawn, abandon, join = _pool.spawn, _pool.abandon, _pool.join
os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


def frame_of(thread: int) -> FrameType | None:
    """The innermost frame of the thread with that id, if it is alive."""
    return all_frames().get(thread)


def all_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread.

    Python 3.11.7 can collect garbage while it holds its lock on the list of threads. Freeing a
    `threading.local` then waits for that lock for ever, and so does every new thread.
    """
    with _gc_lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collecting:
                gc.enable()
