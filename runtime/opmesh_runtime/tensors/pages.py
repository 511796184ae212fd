"""Allocates large buffers on huge pages, since faulting in small ones costs more than the copy."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 << 20
_FREED_BYTES = 24 << 20
_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """An ordinary tensor. Where the system has no huge pages to give, it is no different."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and _ADVICE is not None:
        start = tensor.data_ptr()
        skipped = -start % _HUGE_PAGE
        _madvise(start + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, _ADVICE)
    return tensor


@functools.cache
def keep_freed_memory() -> None:
    """Has malloc reuse the buffers of chunks, instead of returning each one's pages to the system.

    glibc raises its thresholds to the largest block that it has seen freed. This one is never
    touched, so it costs nothing.
    """
    bytes(_FREED_BYTES)
