"""Lets the interpreter exit cleanly, whatever a native back end is in the middle of.

Two things go wrong otherwise. A daemon thread that comes back from a PyTorch call while the
interpreter is finalizing aborts the process. And destroying a process group waits for its pending
operations, which may never end.
"""

from __future__ import annotations

import atexit
import ctypes
import threading
import time
from collections.abc import Callable

from opmesh_runtime.collectives.control.backend import TransportError

_MAX_WAIT = 2.0


class _ExitGuard:
    """A context manager for native calls that are short."""

    def __init__(self) -> None:
        # No lock, as this is on the path of every collective: each access is atomic, and a thread
        # lists itself before it looks at the flag, whereas the exit does those the other way round.
        self._inside: set[int] = set()
        self.exiting = False
        #: Owners of native objects, which are leaked at exit rather than destroyed.
        self.owners: set[object] = set()
        #: Called at exit, to end the waits of those inside.
        self.interrupts: set[Callable[[], object]] = set()

    def __enter__(self) -> None:
        self._inside.add(threading.get_ident())
        if self.exiting:
            self.__exit__()
            raise TransportError("this process is exiting")

    def __exit__(self, *_: object) -> None:
        self._inside.discard(threading.get_ident())

    def shut(self) -> None:
        self.exiting = True
        for interrupt in list(self.interrupts):
            interrupt()
        deadline = time.monotonic() + _MAX_WAIT
        while self._inside and time.monotonic() < deadline:
            time.sleep(0.005)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.owners))


exit_guard = _ExitGuard()

# Exit hooks run newest first. Registered on first use, this one would run ahead of the client's,
# which lets pending work finish.
atexit.register(exit_guard.shut)
