"""The interface between the engine and a device's hardware. As written here, it is the CPU's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch

from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.tensors.meta import Meta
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
    """One logical device. Any thread may use it."""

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
