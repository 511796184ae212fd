"""The interface between the engine and a device's hardware, and what accelerators share."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from opmesh_runtime.base.errors import ResourceExhaustedError
from opmesh_runtime.compat.tensor import has_storage
from opmesh_runtime.devices import rewrites
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.tensors.raw import dense_parts
from opmesh_runtime.tensors.schema import Schema

NOTHING = contextlib.nullcontext()
Scope = contextlib.AbstractContextManager[Any]
#: Runs an op on arguments that are ready.
Kernel = Callable[[Schema, list[Any], dict[str, Any]], Any]
#: The `torch.device.type` of each kind of device.
TORCH_TYPES = ("cpu", "cuda", "xla")


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a tensor is on a lazy device, for code that does not know its logical device."""
    return not tensor.is_cpu and tensor.device.type == "xla"


class GeneratorLike(Protocol):
    """What opmesh needs of a `torch.Generator`."""

    def seed(self) -> object: ...

    def manual_seed(self, seed: int, /) -> object: ...

    def get_state(self) -> torch.Tensor: ...

    def set_state(self, state: torch.Tensor, /) -> object: ...


class Queue:
    """The work that one lane has given to the hardware, which may lag behind the lane.

    Whatever tells another lane or a client of a lane's progress waits for its queue first. So a
    position that anyone has heard of is finished, and lanes need no other order between them.
    """

    def bound(self) -> Scope:
        """A scope in which this thread's ops go to it."""
        return NOTHING

    def drain(self) -> None:
        """Waits until others may use what it has been given so far. Raises an OpmeshError."""

    def when_drained(self, callback: Callable[[], object]) -> None:
        """Like `drain`, from any thread and without blocking. It calls back on failure too."""
        callback()


class Device:
    """One logical device, which as written here is a CPU. Any thread may use it."""

    #: Its tensors are the host's, and an op is finished when it returns. Hot paths may then skip
    #: every method here.
    plain = True
    #: It records ops, and runs them as one compiled graph when it is told to `launch`.
    lazy = False

    def __init__(self, name: str, part: DevicePart, whole: bool) -> None:
        self.name, self.part = name, part
        #: No other logical device of this process shares its hardware.
        self.whole = whole
        self.torch_device = torch.device("cpu")

    # Work

    def new_queue(self) -> Queue:
        return Queue()

    def visit(self, queue: Queue | None) -> Scope:
        """A scope for code that is not an eager op: a function's body, or a collective.

        It starts after the work in `queue`, and others may use its results once it has ended.
        """
        return NOTHING

    def compute(
        self, schema: Schema, args: list[Any], kwargs: dict[str, Any], kernel: Kernel
    ) -> Any:
        """Runs an eager op, as a client that sees only CPU tensors has chosen it."""
        return kernel(schema, args, kwargs)

    def launch(self, wait: bool = False) -> None:
        """Starts all that this thread has issued, and raises what the hardware has to report."""

    def tracing(self) -> Scope:
        """A scope around each direct call of PyTorch on its tensors."""
        return NOTHING

    def inference_mode(self) -> Scope:
        """The nearest to `torch.inference_mode()` that works on it."""
        return torch.inference_mode()

    # Tensors

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor if it is here, and else a copy. This thread's work may then use it."""
        return tensor if tensor.is_cpu else tensor.cpu()

    def hold(self, tensor: torch.Tensor) -> None:
        """Notes a tensor that may stay.

        It counts against the memory limit, and on a lazy device may be a result of the next graph.
        """

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor or an equal one, for a call of PyTorch that reads its values on the host."""
        return tensor

    def describe(self, tensor: torch.Tensor) -> Meta:
        """The layout that clients take it to have."""
        return Meta.of(tensor)

    def assume(self, tensor: torch.Tensor, meta: Meta) -> bool:
        """Has the tensor count as laid out so. False where strides are real."""
        return False

    # Random numbers

    def default_generator(self) -> GeneratorLike:
        """The one that its ops draw from when they name none."""
        return torch.default_generator

    def new_generator(self) -> GeneratorLike:
        return torch.Generator(self.torch_device)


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
