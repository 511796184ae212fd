"""XLA devices, which record ops and run them as compiled graphs.

A graph is compiled again whenever it differs from all before. So it is cut only at points that the
program decides: where a value leaves the device, where a body ends, and where a client waits.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from opmesh_runtime.base.errors import UnimplementedError
from opmesh_runtime.devices import xla_layouts, xla_runtime
from opmesh_runtime.devices.accelerator import Accelerator
from opmesh_runtime.devices.device import Generator, Kernel, Scope
from opmesh_runtime.devices.parts import Part
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.tensors.schema import Schema, leaves


class XlaDevice(Accelerator):
    lazy = True

    def __init__(self, name: str, part: Part, whole: bool) -> None:
        super().__init__(name, part, whole)
        self.torch_device = torch.device("xla", part.index)
        self._tracer = xla_runtime.tracer(self.torch_device)

    def compute(
        self, schema: Schema, args: list[Any], kwargs: dict[str, Any], kernel: Kernel
    ) -> Any:
        if self._tracer.is_due(schema):
            _try_launch(self.torch_device)
        xla_layouts.check_writable(schema.written(args, kwargs))
        with self._tracer:
            if schema.base_name == "aten::as_strided":
                return xla_layouts.as_strided(*args, **kwargs)
            result = super().compute(schema, args, kwargs, kernel)
        if schema.view:
            for view in leaves(result):
                xla_layouts.note_view(view, args[0])
        return result

    def launch(self, wait: bool = False) -> None:
        self._tracer.launch(wait)

    def tracing(self) -> Scope:
        return self._tracer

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
        if tensor.device.type != "xla":
            return tensor
        tracer = xla_runtime.tracer(tensor.device)
        with tracer:
            return tracer.computed(tensor)

    @staticmethod
    def export(tensor: torch.Tensor) -> torch.Tensor:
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
        meta = xla_layouts.of(tensor).compact()
        if host.stride() == meta.strides:
            return host
        return host.new_empty_strided(meta.shape, meta.strides).copy_(host)

    def describe(self, tensor: torch.Tensor) -> Meta:
        return xla_layouts.of(tensor)

    def assume(self, tensor: torch.Tensor, meta: Meta) -> bool:
        xla_layouts.assume(tensor, meta)
        return True

    def default_generator(self) -> Generator:
        return self._tracer.seed

    def new_generator(self) -> Generator:
        return xla_runtime.Seed()


def _try_launch(device: torch.device) -> None:
    """A graph that does not compile must fail the readers of its bad tensor, and no others."""
    with contextlib.suppress(RuntimeError):
        xla_runtime.tracer(device).launch(wait=False)


def _download(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.complex128:  # torch_xla's own copy drops the imaginary parts.
        return torch.view_as_complex(torch.view_as_real(tensor.resolve_conj()).cpu())
    return tensor.cpu()
