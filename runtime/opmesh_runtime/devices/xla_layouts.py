"""Gives XLA tensors, which have no strides, the layouts that their client has predicted.

A layout decides how a tensor looks when it leaves the device, and what `as_strided` means.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from opmesh_runtime.base.errors import UnimplementedError
from opmesh_runtime.tensors.meta import Meta

# Attributes of a tensor: its layout, the tensor that owns a view's memory, and whether XLA would
# put what is written to it in the wrong places.
_LAYOUT, _ROOT, _READ_ONLY = "_opmesh_layout", "_opmesh_root", "_opmesh_read_only"


def of(tensor: torch.Tensor) -> Meta:
    meta: Meta | None = vars(tensor).get(_LAYOUT)
    return meta if meta is not None and meta.shape == tensor.shape else Meta.of(tensor)


def assume(tensor: torch.Tensor, meta: Meta) -> None:
    vars(tensor)[_LAYOUT] = meta


def note_view(view: torch.Tensor, base: torch.Tensor) -> None:
    if view is not base:
        vars(view)[_ROOT] = vars(base).get(_ROOT, base)
        vars(view)[_READ_ONLY] = vars(base).get(_READ_ONLY, False)


def check_writable(tensors: Iterable[torch.Tensor]) -> None:
    if any(vars(tensor).get(_READ_ONLY) for tensor in tensors):
        raise UnimplementedError(
            "XLA cannot write through an as_strided view whose axes interleave."
        )


def as_strided(
    tensor: torch.Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
) -> torch.Tensor:
    root = vars(tensor).get(_ROOT, tensor)
    memory = root.permute(_slowest_first(of(root).strides)).view(-1)
    offset = of(tensor).offset if storage_offset is None else storage_offset
    sliced = _by_slicing(memory, size, stride, offset)
    view = memory.as_strided(size, stride, offset) if sliced is None else sliced
    vars(view).update({_ROOT: root, _READ_ONLY: sliced is None})
    return view


def _by_slicing(
    memory: torch.Tensor, size: list[int], stride: list[int], offset: int
) -> torch.Tensor | None:
    """The view, made of those that XLA writes through correctly. None if there is no such way."""
    if 0 in size:
        return memory[:0].view(size)
    axes = [axis for axis in _slowest_first(stride) if size[axis] > 1 and stride[axis]]
    spans = [(size[axis] - 1) * stride[axis] for axis in axes]
    view = memory
    # Each axis is cut out of the last dimension, which keeps all that the faster ones reach.
    for turn, axis in enumerate(axes[:-1]):
        length = size[axis] * stride[axis]
        start = min(offset, view.shape[-1] - length)
        if start < 0 or offset - start + sum(spans[turn + 1 :]) >= stride[axis]:
            return None
        view = view.narrow(-1, start, length).unflatten(-1, (size[axis], stride[axis]))
        offset -= start
    end = offset + (spans[-1] if axes else 0) + 1
    if end > view.shape[-1]:
        raise RuntimeError(f"as_strided of size {size} and stride {stride} is out of bounds")
    view = view[..., offset : end : stride[axes[-1]] if axes else 1]
    if axes:
        view = view.permute([axes.index(axis) for axis in sorted(axes)])
    view = view.view([size[axis] if axis in axes else 1 for axis in range(len(size))])
    return view if list(view.shape) == list(size) else view.expand(size)


def _slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
