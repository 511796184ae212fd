"""The arithmetic of a reduction, brought down to a few ops and dtypes that back ends share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.tensors import raw

_FOLDS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
# What each is reduced as. Integers wrap around to the same low bits, whatever the width.
_INTEGERS = {
    torch.bool: torch.uint8,
    torch.uint8: torch.uint8,
    torch.int8: torch.int8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.int32: torch.int32,
    torch.uint32: torch.int64,
    torch.int64: torch.int64,
    torch.uint64: torch.int64,
}
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_SIGN_BIT = -(1 << 63)
_SMALL_BYTES = 1 << 20
_DONATED = "_opmesh_donated"


class Reduction:
    """One op on one dtype. Immutable.

    A member `stage`s its input, a back end combines the staged buffers with `combiner`, and the
    member `finish`es the total. Floats narrower than 32 bits are reduced as float32 and rounded
    once, as `torch.sum` does.
    """

    def __init__(self, op: str, dtype: torch.dtype) -> None:
        self._op = op
        self._dtype = dtype
        #: "sum", "prod", "min" or "max".
        self.combiner = "sum" if op == "mean" else op
        compares = op in ("min", "max")
        if (dtype.is_complex and compares) or (dtype is torch.bool and op == "mean"):
            raise InvalidArgumentError(
                f"the op {op!r} is not defined for {dtype}. Convert to another dtype first."
            )
        if dtype is torch.bool:
            self.combiner = {"sum": "max", "prod": "min"}.get(op, op)

        if dtype in _INTEGERS:
            self._working = torch.int64 if op == "mean" else _INTEGERS[dtype]
        elif dtype.is_complex:
            self._working = dtype if dtype is torch.complex128 else torch.complex64
        elif dtype.is_floating_point and "float4" not in str(dtype):
            self._working = dtype if dtype is torch.float64 else torch.float32
        else:
            raise UnimplementedError(f"{dtype} cannot be reduced. Convert to another dtype first.")
        self._compares_floats = compares and dtype.is_floating_point
        self._flips_sign = compares and dtype is torch.uint64

    def needs_no_conversion(self, tensor: Tensor) -> bool:
        """Whether `stage` would do nothing but copy it."""
        changed = self._compares_floats or self._flips_sign or tensor.is_conj() or tensor.is_neg()
        plain = tensor.dtype is self._working and tensor.is_contiguous()
        return plain and not changed and not hasattr(tensor, _DONATED)

    def stage(self, tensor: Tensor) -> Tensor:
        """A row-major copy, for the back end to overwrite."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        if hasattr(tensor, _DONATED) and tensor.dtype is self._working:
            buffer = tensor.detach()
        elif tensor.nbytes < _SMALL_BYTES and self.needs_no_conversion(tensor):
            return tensor.clone(memory_format=torch.contiguous_format)
        else:
            buffer = raw.huge_page_empty(tensor.shape, self._working, tensor.device).copy_(tensor)
        if self._compares_floats:
            # A back end keeps or drops a NaN by the order in which it meets the operands. So
            # floats are compared as integers of the same order, with NaN as the one that wins.
            not_a_number = buffer.isnan()
            buffer = _reorder(buffer.view(_BITS[self._working]))
            limits = torch.iinfo(buffer.dtype)
            buffer.masked_fill_(not_a_number, limits.max if self._op == "max" else limits.min)
        elif self._flips_sign:
            buffer ^= _SIGN_BIT
        return buffer

    def fold(self, buffers: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        """Combines buffers in order: into `out` or a new one, unless there is only one."""
        if len(buffers) == 1:
            return buffers[0]
        combine = _FOLDS[self.combiner]
        total = combine(buffers[0], buffers[1], out=out)
        for buffer in buffers[2:]:
            combine(total, buffer, out=total)
        return total

    def finish(self, total: Tensor, members: int) -> Tensor:
        """Makes the result, in `total`'s memory if the dtype allows."""
        if self._compares_floats:
            total = _reorder(total).view(self._working)
        elif self._flips_sign:
            total ^= _SIGN_BIT
        elif self._op == "mean":
            if self._dtype is torch.uint64:
                host = total.cpu()
                unsigned = host.numpy().view(np.uint64)  # PyTorch cannot divide these.
                unsigned //= np.uint64(members)
                total.copy_(host)
            else:
                total.div_(members, rounding_mode="trunc" if self._dtype in _INTEGERS else None)
        return total if total.dtype is self._dtype else total.to(self._dtype)


def donate(tensor: Tensor) -> Tensor:
    """Marks a row-major input that nothing else will use, so that `stage` need not copy it."""
    vars(tensor)[_DONATED] = True
    return tensor


@functools.cache
def reduction_for(op: str, dtype: torch.dtype) -> Reduction:
    return Reduction(op, dtype)


def _reorder(bits: Tensor) -> Tensor:
    """Swaps, in place, between a float's bits and an integer that sorts as the float does."""
    limits = torch.iinfo(bits.dtype)
    return bits.bitwise_xor_((bits >> (limits.bits - 1)).bitwise_and_(limits.max))
