"""The standard library's list of finalizers, which it does not publish."""

from __future__ import annotations

import weakref
from typing import Any


def skip_at_exit() -> None:
    """Keeps those that exist now from running at exit. PyTorch's take 50 ms to unregister ops."""
    kind: Any = weakref.finalize
    for finalizer in list(kind._registry):
        finalizer.atexit = False
