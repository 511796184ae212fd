"""The clock of timeouts and stall reports, which stands still while a client is debugging.

Whatever detects a dead process or a cut link reads `time.monotonic` instead.
"""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from opmesh_runtime.base.promise import WAIT_SLICE, Promise


class _PausableClock:
    """A monotonic clock that stands still while any client's pause lasts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards changes to the fields below.
        # The serial of each client's last pause, and when that ends.
        self._pauses: dict[int, tuple[int, float]] = {}
        # The length of all earlier standstills, and the start and end of the last. Replaced whole.
        self._standstill = (0.0, 0.0, 0.0)

    def now(self) -> float:
        earlier, start, end = self._standstill
        real = time.monotonic()
        return start - earlier if real < end else real - earlier - (end - start)

    def pause(self, client: int, serial: int, seconds: float) -> bool:
        """Replaces that client's pause. False if one with this serial or a higher came first."""
        with self._lock:
            if serial <= self._pauses.get(client, (0, 0.0))[0]:
                return False
            (earlier, start, end), real = self._standstill, time.monotonic()
            self._pauses[client] = serial, real + seconds
            last = max(until for _, until in self._pauses.values())
            self._standstill = earlier + min(real, end) - start, real, last
            return True

    def pauses(self) -> list[tuple[int, int, float]]:
        """The client, the serial and the remaining seconds of each pause that is in force."""
        with self._lock:
            real, pauses = time.monotonic(), self._pauses.items()
            return [(client, serial, end - real) for client, (serial, end) in pauses if end > real]


_clock = _PausableClock()
now, pause, pauses = _clock.now, _clock.pause, _clock.pauses


def wait(promise: Promise[Any], timeout: float) -> bool:
    """Like `Promise.wait`, with a timeout on this clock."""
    if timeout == math.inf:
        return promise.wait()
    deadline = now() + timeout
    while not promise.wait(timeout):
        if (left := deadline - now()) <= 0:
            return False
        timeout = max(left, WAIT_SLICE)
    return True
