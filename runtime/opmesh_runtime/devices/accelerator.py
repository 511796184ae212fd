"""What devices with memory of their own share."""

from __future__ import annotations

from typing import Any

import torch

from opmesh_runtime.devices import rewrites
from opmesh_runtime.devices.budget import Budget
from opmesh_runtime.devices.device import Device, Kernel
from opmesh_runtime.devices.parts import Part
from opmesh_runtime.tensors.schema import Schema


class Accelerator(Device):
    plain = False

    def __init__(self, name: str, part: Part, whole: bool) -> None:
        super().__init__(name, part, whole)
        self._budget = None if part.memory_limit is None else Budget(name, part.memory_limit)

    def compute(
        self, schema: Schema, args: list[Any], kwargs: dict[str, Any], kernel: Kernel
    ) -> Any:
        args = [self._operand(value) for value in args]
        kwargs = {name: self._operand(value) for name, value in kwargs.items()}
        later = schema.argument_names[len(args) :]
        if "device" in later:
            kwargs["device"] = self.torch_device
        if "pin_memory" in later:
            kwargs.pop("pin_memory", None)
        rewrite = rewrites.find(schema)
        return kernel(schema, args, kwargs) if rewrite is None else rewrite(*args, **kwargs)

    def hold(self, tensor: torch.Tensor) -> None:
        if self._budget is not None and tensor.device == self.torch_device:
            self._budget.charge(tensor)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.adopt(value)
        return [self._operand(item) for item in value] if type(value) is list else value
