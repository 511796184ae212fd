"""Has a worker reuse freed memory, within a bound: faulting in pages is slower than many ops."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref

# glibc's options, and the values that it would only reach by itself after freeing such a block.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BYTES = 32 << 20
# Between the tensors of a large model, freed blocks would add up to half of its size again.
_REUSED_WHEN_FRUGAL = 1 << 20
# Each arena keeps its own freed memory. glibc would make eight for each core, and as threads come
# and go, every one of them would grow to what the busiest thread needs.
_M_ARENA_MAX, _ARENAS = -8, 4

_libc = ctypes.CDLL(None)
_lock = threading.RLock()  # Guards the two below. A finalizer may take it.
_tuned = False
_frugal: set[int] = set()


def tune() -> None:
    """Call it before torch is imported or gRPC starts threads. What the user has set stays."""
    global _tuned
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then asks for huge pages.
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if hasattr(_libc, "malloc_trim") and not chosen:
        _libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _REUSED_BYTES)
        _libc.mallopt(_M_ARENA_MAX, _ARENAS)
        _tuned = True


def free_eagerly(owner: object) -> None:
    """For as long as `owner` lives, a tuned process gives large blocks back as they are freed."""
    with _lock:
        if _tuned and id(owner) not in _frugal:
            _frugal.add(id(owner))
            weakref.finalize(owner, _release, id(owner))
            _libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_WHEN_FRUGAL)
            _libc.malloc_trim(0)


def _release(owner: int) -> None:
    with _lock:
        _frugal.discard(owner)
        if not _frugal:
            _libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
