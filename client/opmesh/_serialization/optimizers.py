"""Pickles an optimizer whole. PyTorch keeps only its state, groups and defaults."""

from __future__ import annotations

import copyreg
import pickle
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from opmesh_runtime.devices.host import to_host


def is_ordinary(optimizer: Optimizer) -> bool:
    """Whether its class leaves pickling to PyTorch."""
    kind = type(optimizer)
    return (
        kind.__getstate__ is Optimizer.__getstate__ and kind.__reduce_ex__ is object.__reduce_ex__
    )


def reduce(optimizer: Optimizer) -> Any:
    state = dict(vars(optimizer))
    scheduled = hasattr(state.pop("step", None), "_wrapped_by_lr_sched")
    return copyreg.__newobj__, (type(optimizer),), (state, scheduled), None, None, _set_state  # type: ignore[attr-defined]


def with_hooks(optimizer: Optimizer) -> Any:
    """For one that pickles itself in its own way."""
    reduction: Any = optimizer.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if len(reduction) < 3 or type(reduction[2]) is not dict:
        return reduction
    tables = {k: v for k, v in vars(optimizer).items() if k.startswith("_optimizer_") and v}
    return *reduction[:2], tables | reduction[2], *reduction[3:]


def _set_state(optimizer: Optimizer, packed: tuple[dict[str, Any], bool]) -> None:
    state, scheduled = packed
    optimizer.__setstate__(state)
    for group in optimizer.param_groups:
        if not (group.get("capturable") or group.get("fused")):
            _count_on_host(optimizer.state.get(parameter) for parameter in group["params"])
    if scheduled:
        vars(optimizer)["step"] = _NotedStep(optimizer)


def _count_on_host(states: Iterable[Any]) -> None:
    """Tensors arrive on a body's device, but a step counter there would be read back each step."""
    for state in states:
        if isinstance(state, dict) and isinstance(step := state.get("step"), torch.Tensor):
            state["step"] = to_host(step)


class _NotedStep:
    """A scheduler wraps `step` like this, and warns if it finds that wrapper gone."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._optimizer()
        assert optimizer is not None
        vars(optimizer)["_opt_called"] = True
        return type(optimizer).step(optimizer, *args, **kwargs)
