"""XLA devices, which record ops and run them as compiled graphs.

A graph is compiled again whenever it differs from all before. So it is cut only at points that the
program decides: where a value leaves the device, where a body ends, and where a client waits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from opmesh_runtime.base.errors import UnimplementedError
from opmesh_runtime.devices import xla_runtime
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.devices.device import Accelerator, GeneratorLike, Kernel, Scope, is_lazy
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.tensors.raw import EXPORTERS
from opmesh_runtime.tensors.schema import Schema, leaves


class XlaDevice(Accelerator):
    """One XLA device."""

    lazy = True

    def __init__(self, name: str, part: DevicePart, whole: bool) -> None:
        super().__init__(name, part, whole)
        self.torch_device = torch.device("xla", part.index)
        self._tracer = xla_runtime.tracer(self.torch_device)

    def compute(
        self, schema: Schema, args: list[Any], kwargs: dict[str, Any], kernel: Kernel
    ) -> Any:
        if self._tracer.is_due(schema):
            _try_launch(self.torch_device)
        if any(vars(tensor).get(_READ_ONLY) for tensor in schema.written(args, kwargs)):
            raise UnimplementedError(
                "XLA cannot write through an as_strided view whose axes interleave."
            )
        with self._tracer:
            if schema.base_name == "aten::as_strided":
                return as_strided(*args, **kwargs)
            result = super().compute(schema, args, kwargs, kernel)
        if schema.view:
            for view in leaves(result):
                if view is not (base := args[0]):
                    vars(view)[_ROOT] = vars(base).get(_ROOT, base)
                    vars(view)[_READ_ONLY] = vars(base).get(_READ_ONLY, False)
        return result

    def launch(self, wait: bool = False) -> None:
        self._tracer.launch(wait)

    def tracing(self) -> Scope:
        return self._tracer

    def inference_mode(self) -> Scope:
        return torch.no_grad()  # In inference mode, XLA cannot take views of ordinary tensors.

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self.torch_device:
            self.hold(tensor)
            return tensor
        if tensor.is_sparse:
            raise UnimplementedError(f"{self.name} has no sparse tensors. Call .to_dense() first.")
        with self._tracer:
            return tensor.to(self.torch_device)

    def hold(self, tensor: torch.Tensor) -> None:
        if tensor.device == self.torch_device:
            with self._tracer:
                self._tracer.note(tensor)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_lazy(tensor):
            return tensor
        tracer = xla_runtime.tracer(tensor.device)
        with tracer:
            return tracer.computed(tensor)

    def describe(self, tensor: torch.Tensor) -> Meta:
        return layout_of(tensor)

    def assume(self, tensor: torch.Tensor, meta: Meta) -> bool:
        vars(tensor)[_LAYOUT] = meta
        return True

    def default_generator(self) -> GeneratorLike:
        return self._tracer.seed

    def new_generator(self) -> GeneratorLike:
        return xla_runtime.Seed()


def _export(tensor: torch.Tensor) -> torch.Tensor:
    _try_launch(tensor.device)
    tracer = xla_runtime.tracer(tensor.device)
    try:
        with tracer:
            host = _download(tracer.computed(tensor.detach()))
    except RuntimeError as error:
        if tracer.fault is None:
            raise
        what = f"Reading a tensor failed ({error}), after this: {tracer.fault.message}"
        raise type(tracer.fault)(what) from None
    meta = layout_of(tensor).compact()
    if host.stride() == meta.strides:
        return host
    return host.new_empty_strided(meta.shape, meta.strides).copy_(host)


EXPORTERS["xla"] = _export


def _try_launch(device: torch.device) -> None:
    """A graph that does not compile must fail the readers of its bad tensor, and no others."""
    with contextlib.suppress(RuntimeError):
        xla_runtime.tracer(device).launch(wait=False)


def _download(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.complex128:  # torch_xla's own copy drops the imaginary parts.
        return torch.view_as_complex(torch.view_as_real(tensor.resolve_conj()).cpu())
    return tensor.cpu()


# XLA's tensors have no strides, so each is given the layout that its client has predicted. That
# decides how it looks when it leaves the device, and what `as_strided` means.
#
# Attributes of a tensor: its layout, the tensor that owns a view's memory, and whether XLA would
# put what is written to it in the wrong places.
_LAYOUT, _ROOT, _READ_ONLY = "_opmesh_layout", "_opmesh_root", "_opmesh_read_only"


def layout_of(tensor: torch.Tensor) -> Meta:
    meta: Meta | None = vars(tensor).get(_LAYOUT)
    return meta if meta is not None and meta.shape == tensor.shape else Meta.of(tensor)


def as_strided(
    tensor: torch.Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
) -> torch.Tensor:
    root = vars(tensor).get(_ROOT, tensor)
    memory = root.permute(_slowest_first(layout_of(root).strides)).view(-1)
    offset = layout_of(tensor).offset if storage_offset is None else storage_offset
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
