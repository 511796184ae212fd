"""Calls on one object run one at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.promise import WAIT_SLICE, run_blocking


@contextlib.contextmanager
def turns(locks: dict[int, threading.Lock]) -> Iterator[None]:
    """Holds each object's lock, by the object's id. Taking them in order rules out deadlock."""
    with contextlib.ExitStack() as held:
        for _, lock in sorted(locks.items()):
            if lock.acquire(blocking=False):
                held.callback(lock.release)
            else:
                run_blocking(_take, lock, held)
        yield


def _take(lock: threading.Lock, held: contextlib.ExitStack) -> None:
    while not lock.acquire(timeout=WAIT_SLICE):
        check_cancelled()
    held.callback(lock.release)
