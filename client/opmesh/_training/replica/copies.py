"""Refuses a step whose training would go to something that is then thrown away."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from opmesh._serialization.pickling import PayloadPickler
from opmesh._training.protocol.messages import StepRequest
from opmesh._training.replica.snapshot import version_of
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.base.errors import InvalidArgumentError

TOGETHER = "`model, opt, scheduler = strategy.replicate(model, opt, scheduler)`"


_guard: ContextVar[_Guard | None] = ContextVar("opmesh_guard", default=None)


def guarded(
    request: StepRequest, sent: Any, replicated: Any
) -> contextlib.AbstractContextManager[None]:
    """The scope of the user's function. `sent` is that and its arguments."""
    needed = request.has_copies or request.settings
    return _guarded(request, sent, replicated) if needed else contextlib.nullcontext()


@contextlib.contextmanager
def _guarded(request: StepRequest, sent: Any, replicated: Any) -> Iterator[None]:
    guard = _Guard(request, sent, StateIndex(replicated if request.has_copies else ()))
    outer = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(outer)
    guard.check_unchanged()


def before_update(optimizer: Optimizer) -> None:
    if (guard := _guard.get()) is not None:
        guard.before_update(optimizer)


class _Guard:
    """Knows the client's own models, optimizers and schedulers, of which a call has copies."""

    def __init__(self, request: StepRequest, sent: Any, replicated: StateIndex) -> None:
        self._order = request
        kinds = ("tensors", "modules", "optimizers", "schedulers")
        self._known = {id(each) for kind in kinds for each in getattr(replicated, kind)}
        finder = _Finder(self._known)
        with contextlib.suppress(Exception):
            finder.dump(sent if request.has_copies else None)
        self._found = [(each, _state_of(each, self._known)) for each in finder.found]

    def before_update(self, optimizer: Optimizer) -> None:
        if any(each is optimizer for each, _ in self._found):
            raise self._refusal(optimizer)
        if id(optimizer) in self._known and not _any_gradient(optimizer):
            for each, _ in self._found:
                if isinstance(each, nn.Module) and _any_gradient(each):
                    raise self._refusal(each)
        # The function may have been told of a change, and have made it.
        for groups in (groups for each, groups in self._request.settings if each is optimizer):
            for wanted, param_group in zip(groups, optimizer.param_groups, strict=False):
                for name, value in wanted.items():
                    if (own := plain_setting(param_group.get(name))) != value:
                        raise InvalidArgumentError(
                            f"This process has set {name} to {value} in its own "
                            f"{type(optimizer).__name__}, but the replicated one has {own}. If a "
                            f"scheduler did that, replicate it too, as in {TOGETHER}, and step it "
                            "in a run. Otherwise make the change in a run."
                        )

    def check_unchanged(self) -> None:
        for each, state in self._found:
            if _state_of(each, self._known) != state:
                raise self._refusal(each)

    def _refusal(self, copy: Any) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._request.signature} changes a copy of this process's {type(copy).__name__}, "
            f"which is thrown away afterwards. Replicate it, as in {TOGETHER}, and use the "
            "handles."
        )


def plain_setting(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


class _Finder(PayloadPickler):
    """Looks wherever pickling does, which includes a function's globals."""

    def __init__(self, known: set[int]) -> None:
        super().__init__()
        self._known = known
        self.found: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._known or isinstance(obj, torch.Tensor):
            return tuple, ()
        if isinstance(obj, nn.Module | Optimizer | LRScheduler | GradScaler):
            self.found.append(obj)
            return (
                (tuple, ()) if isinstance(obj, nn.Module) else (list, (list(vars(obj).values()),))
            )
        return super().reducer_override(obj)


def _state_of(copy: Any, known: set[int]) -> Any:
    """It changes when the copy is trained, stepped or updated."""
    if isinstance(copy, LRScheduler):
        return getattr(copy, "last_epoch", None), copy.state_dict().get("_last_lr")
    if isinstance(copy, GradScaler):
        return copy.state_dict()
    if isinstance(copy, Optimizer):
        return [plain_setting(param_group.get("lr")) for param_group in copy.param_groups]
    learning = (p for p in copy.parameters() if p.requires_grad and id(p) not in known)
    updates = [vars(each).get("_update_count") for each in copy.modules()]  # A metric's.
    return updates, [
        (version_of(p), 0.0 if p.is_meta else p.detach().sum().nan_to_num().item())
        for p in learning
    ]


def _any_gradient(owner: nn.Module | Optimizer) -> bool:
    if isinstance(owner, nn.Module):
        return any(parameter.grad is not None for parameter in owner.parameters())
    return any(
        each.grad is not None
        for param_group in owner.param_groups
        for each in param_group["params"]
    )
