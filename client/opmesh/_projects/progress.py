"""A progress bar that shows only once its work has proved slow."""

from __future__ import annotations

import threading
import time
from typing import Any

from tqdm import tqdm

#: Work that takes longer than this says so.
SLOW_SECONDS = 2.0


class _Bar(tqdm):  # type: ignore[misc]
    """tqdm's own starts a lasting thread, and makes a semaphore that a killed program leaks."""

    monitor_interval = 0
    _lock = threading.RLock()


class ByteProgress:
    """One bar on stderr for any number of transfers, which any thread may report."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._lock = threading.Lock()  # Guards the fields below.
        self._done = self._total = 0
        self._start = 0.0
        self._bar: Any = None

    def expect(self, size: int) -> None:
        """A negative size takes back what will not be sent after all."""
        with self._lock:
            if self._done == self._total:
                self._start = time.monotonic()
            self._total += size
        self.advance(0)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            finished = self._done >= self._total
            if self._bar is None and not finished and time.monotonic() > self._start + SLOW_SECONDS:
                units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "miniters": 1}
                self._bar = _Bar(desc=self._title, total=self._total, initial=self._done, **units)
            if self._bar is not None:
                self._bar.total = self._total
                self._bar.update(self._done - self._bar.n)
                if finished:
                    self._bar.close()
            if finished:
                self._bar, self._done, self._total = None, 0, 0
