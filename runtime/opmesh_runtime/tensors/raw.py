"""A tensor's memory as the host sees it: its bytes, copies to the host, and large buffers."""

from __future__ import annotations

import ctypes
import functools
import mmap
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opmesh_runtime.compat.dispatch import no_dispatch, no_torch_function
from opmesh_runtime.compat.tensor import is_lazy_clone, sparse_indices, sparse_values, version

#: How to copy a tensor to the host, by `torch.device.type`. Each kind of device adds its own.
EXPORTERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}
_FROZEN = "_opmesh_frozen"


def to_tensor(value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.as_tensor` where the default device is the CPU, as in a body it may not be."""
    device = value.device if isinstance(value, torch.Tensor) else "cpu"
    return torch.as_tensor(value, dtype=dtype, device=device)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of a dense tensor, in row-major order. It may share their memory."""
    packed = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return packed.as_strided([packed.numel()], [1]).view(torch.uint8)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a row-major CPU tensor, which the caller must keep alive.

    It goes by address, because .numpy() lacks some dtypes and bars the storage from resizing.
    """
    return _memory_at(tensor.data_ptr() or 1, tensor.nbytes, _WRITABLE)


_WRITABLE = 0x200
_memory_at: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))


def freeze(tensor: torch.Tensor) -> torch.Tensor:
    """Promises that its memory will never be written again, so that sending it takes no copy."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_cpu:
        vars(tensor.untyped_storage())[_FROZEN] = True
    return tensor


def is_frozen(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _FROZEN)


def value_bytes(tensor: torch.Tensor) -> int:
    """The size of its elements. For a sparse tensor, of those that it stores."""
    return (sparse_values(tensor) if tensor.is_sparse else tensor).nbytes


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The dense tensors whose memory it uses."""
    return (sparse_indices(tensor), sparse_values(tensor)) if tensor.is_sparse else (tensor,)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is on the CPU, and else a copy, with the same order of axes in memory."""
    if tensor.is_cpu:
        return tensor
    # The caller may be inside a device scope, which would take these ops for the user's.
    with no_dispatch(), no_torch_function(), torch.no_grad():
        return EXPORTERS.get(tensor.device.type, torch.Tensor.cpu)(tensor)


def finish_with(tensor: torch.Tensor) -> None:
    """Waits until other lanes would see what this thread has done to the tensor."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def fingerprint(tensor: torch.Tensor, in_a_body: bool) -> Any:
    """A value that any write changes. One through `.data` or NumPy shows only in the bytes."""
    writes = 0 if tensor.is_inference() else version(tensor)
    if in_a_body and not tensor.is_cpu:  # Reading it would stall the device.
        return writes
    return writes, *(_checksum(part, in_a_body) for part in dense_parts(tensor))


def _checksum(tensor: torch.Tensor, in_a_body: bool) -> Any:
    if in_a_body and is_lazy_clone(tensor):  # It would not be, had it been written.
        return None
    dense = tensor if tensor.is_cpu and tensor.is_contiguous() else as_bytes(to_host(tensor))
    memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    return tensor.stride(), zlib.crc32(memory)


_HUGE_PAGE = 2 << 20
_FREED_BYTES = 24 << 20
_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def huge_page_empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """Like `torch.empty`, on huge pages if it can be: faulting in small ones costs over a copy."""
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
