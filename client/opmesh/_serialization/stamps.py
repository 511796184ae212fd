"""Tells whether a plain tensor has been written."""

from __future__ import annotations

import ctypes
import zlib
from typing import Any

import torch

from opmesh_runtime.devices.host import to_host
from opmesh_runtime.tensors.raw import as_bytes, dense_parts

_is_lazy_clone = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def stamp(tensor: torch.Tensor, in_a_body: bool) -> Any:
    """It changes with any write. One through `.data` or NumPy leaves no trace but the bytes."""
    version = 0 if tensor.is_inference() else tensor._version
    if in_a_body and not tensor.is_cpu:  # Reading it would stall the device.
        return version
    return version, *(_checksum(part, in_a_body) for part in dense_parts(tensor))


def _checksum(tensor: torch.Tensor, in_a_body: bool) -> Any:
    if in_a_body and _is_lazy_clone(tensor):  # It would not be, had it been written.
        return None
    dense = tensor if tensor.is_cpu and tensor.is_contiguous() else as_bytes(to_host(tensor))
    memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    return tensor.stride(), zlib.crc32(memory)
