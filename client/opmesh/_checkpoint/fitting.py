"""Checks that a saved state fits the objects that are to take it, and changes nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opmesh._checkpoint import layouts, trees
from opmesh._checkpoint.encoding import component_key
from opmesh._checkpoint.protocol import Snapshot
from opmesh._checkpoint.stored import NUMPY, Stored
from opmesh._checkpoint.trees import Key
from opmesh._state.packed import PackedTensor
from opmesh_runtime.base.errors import InvalidArgumentError

# Keys that schedulers and named parameters add to an optimizer's groups.
_ADDED = {
    "initial_lr",
    "max_lr",
    "min_lr",
    "max_momentum",
    "base_momentum",
    "swa_lr",
    "param_names",
}
_LIKE_THEIR_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_MUTABLE = (dict, list, deque, set, bytearray)
_LISTED = 8

#: For an optimizer's saved state, by its id, the shapes of the parameters that it was for.
Shapes = Mapping[int, Sequence[tuple[int, ...]]]


def pairs(current: Any, saved: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """Each live thing in a structure, with what was saved in its place."""
    if trees.is_live(current):
        yield key, current, saved
    elif not key or trees.holds_live(current):
        if isinstance(current, dict):
            _require(key, current, saved)
        elif not isinstance(saved, list | tuple | deque) or len(saved) != len(current):
            raise misfit(key, saved, current)
        for name, item in trees.children(current) or ():
            yield from pairs(item, _entry(saved, name, item), (*key, name))


def check(key: Key, current: Snapshot, saved: Any, shapes: Shapes) -> None:
    if current.kind == "tensor":
        _check_tensors(key, current.value, saved)
    elif current.kind == "module":
        _check_module(key, current.value, saved)
    elif current.kind == "optimizer":
        _check_optimizer(key, current, saved, shapes.get(id(saved)))
    elif current.kind == "value":
        _check_value(key, current.value, saved, shapes)
    elif isinstance(current.value, dict) and not isinstance(saved, dict):
        raise misfit(key, saved, current.value)


def misfit(key: Key, saved: Any, current: Any) -> InvalidArgumentError:
    return _refusal(key, f"is {_describe(saved)} in the checkpoint, but {_describe(current)} here")


def _entry(saved: Any, name: Any, current: Any) -> Any:
    """A packed variable that was saved expanded gets each of its components back."""
    if isinstance(current, PackedTensor) and isinstance(name, str):
        components: list[Any] = []
        while (next_key := component_key(name, len(components))) in saved:
            components.append(saved[next_key])
        if len(components) > 1:
            return components
    return saved[name]


def _require(key: Key, current: Any, saved: Any) -> None:
    if not isinstance(saved, dict):
        raise misfit(key, saved, current)
    for name in current:
        if name not in saved:
            there = ", ".join(map(repr, list(saved)[:_LISTED])) + " ..." * (len(saved) > _LISTED)
            raise _refusal(
                (*key, name), f"is not in the checkpoint, which has {there or 'no keys'}"
            )


def _check_tensors(key: Key, current: Any, saved: Any) -> None:
    if not isinstance(current, list):
        _check_tensor(key, current, saved)
        return
    each = saved if isinstance(saved, list) else [saved] * len(current)
    if len(each) != len(current):
        raise _refusal(key, f"has {len(each)} components in the checkpoint, not {len(current)}")
    for component, stored in zip(current, each, strict=True):
        _check_tensor(key, component, stored)


def _check_tensor(key: Key, current: Any, saved: Any) -> None:
    if not isinstance(current, torch.Tensor | np.ndarray):
        return
    if not isinstance(saved, Stored) or _describe(saved) != _describe(current):
        raise misfit(key, saved, current)
    if isinstance(current, torch.Tensor) and saved.layout == layouts.DENSE and current.numel():
        axes = zip(current.shape, current.stride(), strict=True)
        if any(size > 1 and not stride for size, stride in axes):
            raise _refusal(key, "is an expanded tensor, which cannot be written in place")


def _check_module(key: Key, current: dict[str, Any], saved: Any) -> None:
    _require(key, current, saved)
    for name, stored in saved.items():
        if name not in current:
            raise _refusal((*key, name), "is in the checkpoint, but not in the module")
        if name.rpartition(".")[2] != "_extra_state":
            _check_tensor((*key, name), current[name], stored)


def _check_optimizer(
    key: Key, current: Snapshot, saved: Any, shapes: Sequence[tuple[int, ...]] | None
) -> None:
    if not {"state", "param_groups"} <= current.value.keys():
        return  # It has a state_dict of its own making.
    _require(key, ("state", "param_groups"), saved)
    ours, theirs = current.value["param_groups"], saved["param_groups"]
    here, there = ([len(group["params"]) for group in groups] for groups in (ours, theirs))
    if here != there:
        raise _refusal(key, f"has groups of {there} parameters in the checkpoint, not {here}")
    for own, other in zip(ours, theirs, strict=True):
        # Releases of PyTorch only add options, so each having its own means another algorithm.
        if (lacking := own.keys() - other.keys() - _ADDED) and other.keys() - own.keys() - _ADDED:
            raise _refusal(key, f"was saved by another kind of optimizer, with no {min(lacking)!r}")
    numbers = [number for group in theirs for number in group["params"]]
    for place, (number, shape) in enumerate(zip(numbers, current.shapes, strict=False)):
        state = saved["state"].get(number, {})
        known = [state[name] for name in _LIKE_THEIR_PARAMETER if name in state]
        found = shapes[place : place + 1] if shapes else [t.shape for t in known if t is not None]
        for was in found:
            if list(was) != list(shape):
                how = f"is for a parameter of shape {list(was)} in the checkpoint"
                raise _refusal((*key, "state", number), f"{how}, but {list(shape)} here")


def _check_value(key: Key, current: Any, saved: Any, shapes: Shapes) -> None:
    """A plain value that a handle stands for, which can only be changed in place."""
    if trees.holds_live(current):
        for inner, snapshot, stored in pairs(current, saved, key):
            if not isinstance(snapshot, Snapshot):
                raise _refusal(inner, "is a handle inside another, and needs a key of its own")
            check(inner, snapshot, stored, shapes)
    elif isinstance(current, np.ndarray):
        _check_tensor(key, current, saved)
    elif not isinstance(current, _MUTABLE):
        if type(saved) is not type(current) or saved != current:
            raise _refusal(key, f"holds {_describe(current)}, which cannot be changed in place")
    elif not any(isinstance(current, kind) and isinstance(saved, kind) for kind in _MUTABLE):
        raise misfit(key, saved, current)


def _describe(value: Any) -> str:
    if isinstance(value, Stored | torch.Tensor | np.ndarray):
        if isinstance(value, torch.Tensor):
            layout = layouts.layout_of(value)
        else:
            layout = value.layout if isinstance(value, Stored) else NUMPY
        kind = {layouts.DENSE: "tensor", NUMPY: "numpy array"}.get(layout, f"{layout} tensor")
        return f"a {kind} of {value.dtype} with shape {list(value.shape)}"
    if isinstance(value, list | tuple | deque):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a value of type {type(value).__name__}"


def _refusal(key: Key, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{trees.name_of(key)!r} {what}. Nothing was restored. Build the objects as they were "
        "saved, or call om.restore(path) with no state to see what the checkpoint holds."
    )
