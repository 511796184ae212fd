"""A tensor's shape, strides and dtype, without its data."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

import torch

from opmesh_protos.v1 import tensor_pb2
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.base.limits import MAX_DIMENSIONS

_DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise InvalidArgumentError(f"Unknown dtype {name[:40]!r}. Use a name such as 'float32'.")
    return _DTYPES[name]


def check_supported(tensor: torch.Tensor) -> None:
    """Refuses, by name, the kinds of tensor that cannot be remote."""
    if tensor.is_nested:
        kind, remedy = "Nested tensors", "torch.nested.to_padded_tensor"
    elif tensor.is_quantized:
        kind, remedy = f"Quantized tensors ({tensor.dtype})", ".dequantize() or .int_repr()"
    elif tensor.layout is not torch.strided and tensor.layout is not torch.sparse_coo:
        kind, remedy = f"Tensors with layout {tensor.layout}", ".to_dense() or .to_sparse_coo()"
    else:
        return
    raise UnimplementedError(f"{kind} cannot be kept on an opmesh device. Convert with {remedy}.")


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return _packed(shape, range(len(shape) - 1, -1, -1))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill one span of memory, with no gaps or overlaps."""
    if 0 in shape:
        return True
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1:
            if stride != expected:
                return False
            expected *= size
    return True


def _packed(shape: Sequence[int], fastest_first: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step = 1
    for axis in fastest_first:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


class Meta:
    """A tensor's layout. Immutable and interned, so that the hot path compares it by identity."""

    __slots__ = (
        "__weakref__",
        "_compact",
        "conjugate",
        "dtype",
        "nbytes",
        "negative",
        "offset",
        "proto",
        "shape",
        "sparse",
        "special",
        "strides",
    )

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugate: bool
    negative: bool
    sparse: bool
    #: One of the three flags above is set.
    special: bool
    #: The size of a dense copy, or 0 if sparse.
    nbytes: int
    proto: tensor_pb2.TensorMeta
    _compact: Meta | Literal[True] | None  # True if it is its own, which would be a cycle.

    @staticmethod
    def get(
        dtype: torch.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int = 0,
        conjugate: bool = False,
        negative: bool = False,
        sparse: bool = False,
    ) -> Meta:
        key = (dtype, shape, strides, offset, conjugate, negative, sparse)
        meta = _interned.get(key)
        if meta is None:
            # Two threads may each make one, which costs no more than a miss in some cache.
            meta = Meta()
            meta.dtype, meta.shape, meta.strides, meta.offset = key[:4]
            meta.conjugate, meta.negative, meta.sparse = key[4:]
            meta.special = conjugate or negative or sparse
            meta.nbytes = 0 if sparse else math.prod(shape) * dtype.itemsize
            meta.proto = tensor_pb2.TensorMeta(
                dtype=dtype_name(dtype),
                shape=shape,
                strides=strides,
                offset=offset,
                conjugate=conjugate,
                negative=negative,
                sparse=sparse,
            )
            meta._compact = None
            _interned[key] = meta
            _recent.append(meta)
        return meta

    @staticmethod
    def of(tensor: torch.Tensor) -> Meta:
        check_supported(tensor)
        if tensor.is_sparse:
            return Meta.get(tensor.dtype, tuple(tensor.shape), (), sparse=True)
        return Meta.get(
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.is_conj(),
            tensor.is_neg(),
        )

    @staticmethod
    def from_proto(message: tensor_pb2.TensorMeta) -> Meta:
        dtype = dtype_named(message.dtype)
        if max(len(message.shape), len(message.strides)) > MAX_DIMENSIONS:
            raise InvalidArgumentError(f"A tensor may have {MAX_DIMENSIONS} dimensions at most.")
        shape, strides = tuple(message.shape), tuple(message.strides)
        if min((*shape, *strides, message.offset)) < 0 or len(strides) not in (0, len(shape)):
            raise InvalidArgumentError(f"No tensor has shape {shape} and strides {strides}.")
        if math.prod(max(size, 1) for size in shape) >= 1 << 63:
            raise InvalidArgumentError(f"A tensor of shape {shape} is too large.")
        if message.sparse:
            return Meta.get(dtype, shape, (), sparse=True)
        strides = strides or row_major(shape)
        return Meta.get(dtype, shape, strides, message.offset, message.conjugate, message.negative)

    def compact(self) -> Meta:
        """The layout of a copy: the same order of axes in memory, with no gaps or lazy bits."""
        if self.sparse or self._compact is True:
            return self
        if self._compact is not None:
            return self._compact
        strides = self.strides
        if not is_dense(self.shape, strides):
            axes = range(len(strides) - 1, -1, -1)
            order = axes if 0 in strides else sorted(axes, key=strides.__getitem__)
            strides = _packed(self.shape, order)
        compact = Meta.get(self.dtype, self.shape, strides)
        self._compact = True if compact is self else compact
        return compact


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Meta] = weakref.WeakValueDictionary()
# Keeps those of tensors that only pass through, such as a loop's batches, from being made again.
_recent: deque[Meta] = deque(maxlen=256)
