"""The private parts of Python's import system."""

from __future__ import annotations

import _imp
import contextlib
from collections.abc import Iterator
from types import ModuleType


def is_being_imported(module: ModuleType) -> bool:
    """Whether some thread is still running its source."""
    return bool(getattr(vars(module).get("__spec__"), "_initializing", False))


@contextlib.contextmanager
def import_lock_released() -> Iterator[None]:
    """For a finder that waits. Python calls it under a lock that every import and fork needs.

    The lock of the one module that is being looked for stays held.
    """
    depth = 0
    with contextlib.suppress(RuntimeError):  # This thread does not hold it any more.
        while True:
            _imp.release_lock()
            depth += 1
    try:
        yield
    finally:
        for _ in range(depth):
            _imp.acquire_lock()
