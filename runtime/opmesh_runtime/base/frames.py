"""What another thread is running."""

from __future__ import annotations

import gc
import sys
import threading
from types import FrameType

_lock = threading.Lock()  # Keeps one caller from turning the collector back on under another.


def frame_of(thread: int) -> FrameType | None:
    """The innermost frame of the thread with that id, if it is alive.

    Python 3.11.7 can collect garbage while it holds its lock on the list of threads. Freeing a
    `threading.local` then waits for that lock for ever, and so does every new thread.
    """
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames().get(thread)
        finally:
            if collecting:
                gc.enable()
