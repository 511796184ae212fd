"""What devices with memory of their own have in common, such as a limit on that memory."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch

from opmesh_runtime.base.errors import ResourceExhaustedError
from opmesh_runtime.compat.tensor import has_storage
from opmesh_runtime.devices import rewrites
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.devices.device import Device, Kernel
from opmesh_runtime.tensors.raw import dense_parts
from opmesh_runtime.tensors.schema import Schema


class Accelerator(Device):
    """A device with memory of its own."""

    plain = False

    def __init__(self, name: str, part: DevicePart, whole: bool) -> None:
        super().__init__(name, part, whole)
        self._budget = None if part.memory_limit is None else MemoryBudget(name, part.memory_limit)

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


class MemoryBudget:
    """The memory limit of a logical device, since hardware can be capped only as a whole.

    It counts the live storages that it has been shown, so it misses a kernel's temporaries.
    """

    def __init__(self, device: str, limit: int) -> None:
        self._device, self._limit = device, limit
        self._lock = threading.Lock()  # Guards the two fields below.
        self._used = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        # A storage may be freed under the lock, so its callback only appends here.
        self._freed: list[weakref.ref[torch.UntypedStorage]] = []

    def charge(self, tensor: torch.Tensor) -> None:
        """Raises ResourceExhaustedError, and counts nothing, if the tensor does not fit."""
        # Some in a body have none to show, such as a compressed one, or a row under `vmap`.
        storages = [p.untyped_storage() for p in dense_parts(tensor) if has_storage(p)]
        sizes = {weakref.ref(storage, self._freed.append): storage.nbytes() for storage in storages}
        with self._lock:
            while self._freed:
                self._used -= self._sizes.pop(self._freed.pop(), 0)
            more = sum(size - self._sizes.get(key, 0) for key, size in sizes.items())
            if more > 0 and self._used + more > self._limit:
                raise ResourceExhaustedError(
                    f"{self._device} is out of memory: {_mib(more)} more would pass its memory "
                    f"limit of {_mib(self._limit)}, of which {_mib(self._used)} is in use. Free "
                    "tensors, or raise the limit."
                )
            self._sizes.update(sizes)
            self._used += more


def _mib(size: int) -> str:
    return f"{size / (1 << 20):.4g} MiB"
