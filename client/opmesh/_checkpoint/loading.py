"""Loads a state that has been checked into real objects, wherever they are."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from opmesh._checkpoint import fitting, gradients, layouts, stored, trees
from opmesh._checkpoint.protocol import Gradients
from opmesh._checkpoint.snapshots import identity, parameters_of
from opmesh._checkpoint.stored import Stored
from opmesh._session.peer import Device
from opmesh._state.packed import PackedTensor
from opmesh._state.variable import Variable
from opmesh._tensor import moving


def load_with(obj: Any, saved: Any, saved_gradients: Gradients) -> None:
    load(obj, saved)
    gradients.load(obj, saved_gradients)


def load(obj: Any, saved: Any) -> None:
    """Each tensor is read by the device that it is for, and where it can be, in place."""
    if isinstance(obj, PackedTensor):
        for place, component in enumerate(obj.components):
            load(component, saved[place] if isinstance(saved, list) else saved)
    elif stored.fits(saved, obj):
        stored.fill([(saved, obj)])
    elif isinstance(obj, torch.Tensor):
        value = stored.read_onto(saved, lambda *_: moving.location(obj))
        with torch.inference_mode(obj.is_inference()), torch.no_grad():
            (obj.assign if isinstance(obj, Variable) else obj.copy_)(value)
    elif isinstance(obj, torch.Generator):
        obj.set_state(stored.read(saved))
    elif isinstance(obj, torch.optim.Optimizer):
        with torch.inference_mode(False), torch.no_grad():  # Later steps write the new tensors.
            _load_optimizer(obj, saved)
    elif trees.is_live(obj):
        current = dict(trees.leaves(obj.state_dict()))
        if isinstance(obj, torch.nn.Module):  # It then copies each tensor onto itself.
            saved = _read_into(saved, lambda key, _: current.get(key))
        state = stored.read_onto(saved, lambda key, _: _home(current.get(key)))
        if not isinstance(obj, torch.nn.Module):  # A module copies; others may keep what they get.
            state = trees.walk(state, lambda key, leaf: _beside(current.get(key), leaf))
        obj.load_state_dict(state)
    else:
        _load_structure(obj, saved)


def filled(current: Any, saved: Any) -> Any:
    """The structure with the saved plain values, and with its live things where they were."""
    if trees.is_live(current):
        return current
    if not trees.holds_live(current):
        value = stored.read(saved)
        named = hasattr(current, "_make") and type(value) is tuple and len(value) == len(current)
        return current._make(value) if named else value
    items = [(name, filled(item, saved[name])) for name, item in trees.children(current) or ()]
    if isinstance(current, dict):
        items += stored.read({n: item for n, item in saved.items() if n not in current}).items()
    return trees.rebuilt(current, items)


def _load_structure(obj: Any, saved: Any) -> None:
    contents = filled(obj, saved)
    if trees.holds_live(obj):
        for _, live, state in fitting.pairs(obj, saved):
            load(live, state)
    if isinstance(obj, np.ndarray):
        obj[...] = contents
    elif hasattr(obj, "clear"):
        obj.clear()
        (obj.update if isinstance(obj, dict | set) else obj.extend)(contents)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    parameters = dict(zip(numbers, parameters_of(optimizer), strict=False))

    def parameter_for(key: trees.Key, tensor: Any) -> torch.Tensor | None:
        follows = len(key) > 2 and key[0] == "state" and key[2] != "step"
        return parameters.get(key[1]) if follows and getattr(tensor, "shape", ()) else None

    taken: set[Hashable] = set()

    def place_for(key: trees.Key, tensor: Any) -> torch.Tensor | None:
        """Fused kernels take the state to have its parameter's strides."""
        like = parameter_for(key, tensor)
        if like is None or like.layout is not torch.strided or like.shape != tensor.shape:
            return None
        old: Any = optimizer.state.get(like, {}).get(key[2]) if len(key) == 3 else None
        # An optimizer may keep one tensor under two names, or keep the gradient itself.
        taken.update(identity(each) for each in (like, like.grad) if each is not None)
        if stored.fits(tensor, old) and identity(old) not in taken:
            taken.add(identity(old))
            return old  # type: ignore[no-any-return]
        dense = tensor.layout == layouts.DENSE
        return torch.empty_like(like.detach(), dtype=tensor.dtype) if dense else None

    state = _read_into(saved, place_for)
    state = stored.read_onto(state, lambda key, tensor: _home(parameter_for(key, tensor)))
    optimizer.load_state_dict(state)


def _read_into(saved: Any, place_for: Callable[[trees.Key, Stored], Any]) -> Any:
    """The state, with the tensors that have been read into their places. The rest stay stored."""
    pairs = []

    def place(key: trees.Key, leaf: Any) -> Any:
        if isinstance(leaf, Stored) and stored.fits(leaf, tensor := place_for(key, leaf)):
            pairs.append((leaf, tensor))
            return tensor
        return leaf

    state = trees.walk(saved, place)
    stored.fill(pairs)
    return state


def _beside(current: Any, value: Any) -> Any:
    """On the accelerator of the tensor that it replaces."""
    both = isinstance(current, torch.Tensor) and isinstance(value, torch.Tensor)
    return value.to(current.device) if both and not current.is_cpu else value


def _home(value: Any) -> Device | None:
    return moving.location(value) if isinstance(value, torch.Tensor) else None
