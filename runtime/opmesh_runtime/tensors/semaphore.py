"""A POSIX semaphore in shared memory. Python's own have names, which a kill would leave behind."""

from __future__ import annotations

import ctypes
import os
import time

#: The room that one takes, with a cache line to itself.
BYTES = 64
# Waking a sleeping process takes longer than most waits for one that is running.
_SPIN_SECONDS = 0.0003

# These two never block, so they keep the GIL, which could take long to get back.
_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
_Time = ctypes.c_long * 2


class Semaphore:
    def __init__(self, address: int, owner: object) -> None:
        """`owner` keeps the memory mapped."""
        self._address, self._owner = ctypes.c_void_p(address), owner

    def initialize(self) -> None:
        _quick.sem_init(self._address, 1, 0)

    def post(self) -> None:
        _quick.sem_post(self._address)

    def take(self) -> bool:
        return not _quick.sem_trywait(self._address)

    def wait(self, seconds: float) -> bool:
        """Takes it, unless the time runs out or a signal comes first."""
        spin_until = time.perf_counter() + _SPIN_SECONDS
        while _quick.sem_trywait(self._address):
            if time.perf_counter() > spin_until:
                deadline = _Time(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
                return not _blocking.sem_timedwait(self._address, deadline)
            os.sched_yield()
        return True
