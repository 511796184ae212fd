"""`om.Variable`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import torch

from opmesh._execution.body import current_body
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session.ambient import ambient
from opmesh._session.call_context import leaves_no_trace
from opmesh._session.peer import Handle
from opmesh._tensor import moves, remote, scope
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.tensors import shared_state
from opmesh_runtime.tensors.raw import to_tensor

#: Makes the assignments instead, in a function that may be run again.
assigner: ContextVar[Callable[[Variable, torch.Tensor, str], None] | None] = ContextVar(
    "opmesh_assigner", default=None
)


class Variable(remote.RemoteTensor):
    """Shared state on the scope's device. Any op takes it as a tensor.

    Functions get it by reference, wherever they run, and later work does not wait for a function
    that merely holds it. `read_value` and the assignments are atomic, and queued like any op.

    Args:
        value: Its first value, which is copied. It fixes the shape and the dtype.
        name: For people, and for checkpoints.
        trainable: Whether it requires grad, if its dtype can.
    """

    _variable: tuple[str | None, bool]  # Its name, and whether it is trainable.

    @staticmethod
    def __new__(cls, value: Any, *, name: str | None = None, trainable: bool = True) -> Any:
        if ambient.parallel is not None:
            traits = {"name": name, "trainable": trainable}
            return ambient.parallel._each(Variable, (value,), traits)
        device = scope.scope_or_home()
        with scope.entered(None):
            tensor = value if isinstance(value, torch.Tensor) else to_tensor(value)
            if tensor.layout is not torch.strided:
                raise InvalidArgumentError(f"A variable must be dense, not {tensor.layout}.")
            tensor = remote.component(tensor, device.name)
            handle = remote.handle_of(moves.copy_value(tensor, device))
        return variable_of(name, bool(trainable), handle)

    def __init__(self, value: Any, *, name: str | None = None, trainable: bool = True) -> None:
        pass

    @property
    def name(self) -> str | None:
        """The name that it was given, if any."""
        return self._variable[0]

    @property
    def trainable(self) -> bool:
        """Whether it was made to require grad, if its dtype can."""
        return self._variable[1]

    def read_value(self) -> torch.Tensor:
        """A copy of its value, on the device where an op would run. Gradients flow back to it."""
        active = scope.current_scope()
        device = active.device() if active else None if current_body.get() else self._handle.device
        with scope.entered(None):
            value: torch.Tensor = _Read.apply(self)  # type: ignore[no-untyped-call]
            return moves.bring(value, device)

    def assign(self, value: Any) -> Self:
        """Sets it to `value`, which is broadcast to its shape, and returns the variable."""
        return self._update(value, "assign")

    def assign_add(self, value: Any) -> Self:
        """Adds `value` atomically, and returns the variable."""
        return self._update(value, "add")

    def assign_sub(self, value: Any) -> Self:
        """Subtracts `value` atomically, and returns the variable."""
        return self._update(value, "sub")

    def __str__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return f"Variable({name}{self.detach()!s})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if remote.FETCH in memo:
            return self._opmesh_fetch()
        return variable_of(*self._variable, self._snapshot()._handle)

    def _update(self, value: Any, how: str) -> Self:
        if leaves_no_trace():
            return self
        with scope.entered(None), torch.no_grad():
            if not isinstance(value, torch.Tensor):
                exact = self.dtype.is_floating_point or self.dtype.is_complex
                value = to_tensor(value, dtype=self.dtype if exact else None)
            if not torch.can_cast(value.dtype, self.dtype):
                raise InvalidArgumentError(f"A {self.dtype} variable cannot hold {value.dtype}.")
            device = self._handle.device
            value = value._snapshot() if isinstance(value, Variable) else value
            value = moves.bring(remote.component(value, device.name), device)
            (assigner.get() or shared_state.update)(self, value, how)
        if not self.is_inference():
            torch.autograd.graph.increment_version(self)
        return self

    def _snapshot(self) -> remote.RemoteTensor:
        return remote.run_where_it_lives(shared_state.read, self)  # type: ignore[no-any-return]

    def _opmesh_fetch(self) -> torch.Tensor:
        return moves.fetch(self._snapshot()._handle)

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        return pickler.tensor(self, functools.partial(variable_of, *self._variable))


def variable_of(name: str | None, trainable: bool, handle: Handle) -> Variable:
    """A variable over memory that is already on a device."""
    handle.storage.shared = True
    with torch.inference_mode(False):
        variable = remote.wrap(handle, Variable)
        assert isinstance(variable, Variable)
        variable._variable = name, trainable
        differentiable = variable.is_floating_point() or variable.is_complex()
        variable.requires_grad_(trainable and differentiable)
    return variable


class _Read(torch.autograd.Function):
    """Copies a variable's value, and sends the gradient back to its device."""

    @staticmethod
    def forward(ctx: Any, variable: Variable) -> torch.Tensor:
        ctx.home = variable._handle.device
        return variable._snapshot()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return moves.bring(gradient, ctx.home)
