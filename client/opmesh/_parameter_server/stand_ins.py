"""What a working copy has in place of an optimizer's methods, and of a strategy's variable."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch

from opmesh._parameter_server import serving
from opmesh._session.inside import current_replica
from opmesh._training.replica import copies
from opmesh._training.replica.untraced import untraced
from opmesh._training.replica.variable import ReplicaVariable
from opmesh_runtime.base.errors import FailedPreconditionError

if TYPE_CHECKING:
    from opmesh._parameter_server.working_copy import WorkingCopy


class Owner:
    """Gives the working copy, during a call that has its handle. It does not keep it alive."""

    def __init__(self, copy: WorkingCopy) -> None:
        self._copy = weakref.ref(copy)

    def idle(self) -> WorkingCopy:
        """Also between calls, for what does not reach the servers."""
        return self._copy() or self()

    def __call__(self) -> WorkingCopy:
        copy = self._copy()
        if copy is None or copy.turns is None:
            raise FailedPreconditionError(
                "This replicated object was kept from an earlier call. Pass its handle to each "
                "function that uses it."
            )
        return copy


class ServedStep:
    """`optimizer.step`. The closure and the hooks run here, and the rest on the servers."""

    _wrapped_by_lr_sched = True  # It does all that a scheduler's wrapper would.

    def __init__(self, owner: Owner, index: int) -> None:
        self._owner, self._index = owner, index

    @untraced
    def _step(self) -> None:
        self._owner().step(self._index)

    def __call__(self, closure: Callable[[], Any] | None = None) -> Any:
        optimizer: Any = self._owner().assembly.optimizers[self._index]
        vars(optimizer)["_opt_called"] = True
        for hook in optimizer._optimizer_step_pre_hooks.values():
            hook(optimizer, (optimizer,), {})
        with torch.enable_grad():
            loss = None if closure is None else closure()
        copies.before_update(optimizer)
        if (run := current_replica.get()) is not None:
            run.before_update(optimizer)
        if run is None or run.trial is None:
            self._step()
        if run is not None:
            run.updating = False
        for hook in optimizer._optimizer_step_post_hooks.values():
            hook(optimizer, (optimizer,), {})
        return loss


class ServedStateDict:
    """`optimizer.state_dict`, which fetches the state from the servers."""

    def __init__(self, owner: Owner, index: int) -> None:
        self._owner, self._index = owner, index

    def __call__(self) -> dict[str, Any]:
        copy = self._owner()
        optimizer = copy.assembly.optimizers[self._index]
        if any(optimizer.state.values()):  # The call has loaded it, and not yet pushed it.
            return type(optimizer).state_dict(optimizer)
        bundle, servers = copy.blueprint.address
        requests = [serving.Request(s, bundle, serving.contents_of, ([], True)) for s in servers]
        try:
            for _, states, _ in serving.ask(requests):
                for slot, state in states[self._index].items():
                    optimizer.state[copy.assembly.tensors[slot]] = state
            return type(optimizer).state_dict(optimizer)
        finally:
            optimizer.state.clear()

    def __reduce__(self) -> Any:
        """A run's result is pickled after its working copy has been left."""
        optimizer = self._owner.idle().assembly.optimizers[self._index]
        return functools.partial, (type(optimizer).state_dict, optimizer)


class WorkingVariable(ReplicaVariable):
    """As an operand, it has its value as of the call's start, or of its last read or assignment."""

    _owner: Owner

    @untraced
    def read_value(self) -> torch.Tensor:
        self._owner().refresh()
        return super().read_value()

    @untraced
    def _update(self, value: torch.Tensor, method: str) -> Self:
        self._owner().assign(value, method)
        return self
