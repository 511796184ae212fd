"""The attributes that a loader changes as it is read, and so carries from one epoch to the next.

Such are a count of epochs, and a list that is shuffled in place. Only what differs from when the
loader was first distributed is saved. A part is saved whole or not at all, since a flag such as
`is_open` must not come back without the file that it speaks of.
"""

from __future__ import annotations

import contextlib
import copy
import io
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from opmesh._session import generators
from opmesh._training.data import loaders, plain
from opmesh._training.protocol import structure

_KEY = "carried"
# A value with more entries than this is taken for data that has been loaded, and not for a state.
_MAX_ENTRIES = 1 << 20

#: By the id of a part that still lives: its attributes when it was first seen.
_first: dict[int, dict[str, Any]] = {}


class _Same(NamedTuple):
    """Stands for an object that is not copied. Holding it might keep the part alive."""

    identity: int


def watch(loader: Any) -> None:
    list(_watched(loader))


def changes(loader: Any) -> dict[str, Any]:
    found = {}
    for path, attributes, first in _watched(loader):
        with contextlib.suppress(TypeError):
            found[path] = _changes(first, attributes)
    return {_KEY: found}


def apply(loader: Any, states: Mapping[str, Any]) -> None:
    """What had not changed goes back to how it was first."""
    for path, attributes, first in _watched(loader):
        if (saved := states.get(_KEY, {}).get(path)) is None:
            continue
        for name in first.keys() | saved.keys():
            change, old = saved.get(name, {}), first.get(name, _Same(0))
            if "value" in change:
                attributes[name] = plain.unpack(change["value"])
            elif _is_vector(old):
                order = plain.unpack(change["order"]) if change else np.arange(len(old))
                _reorder(attributes, name, old, order)
            elif type(old) in plain.SCALARS:
                attributes[name] = old


def _watched(loader: Any) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The path of each part that is iterated, with its attributes now and at first."""
    for path, part in {id(part): (path, part) for path, part in loaders.parts(loader)}.values():
        attributes = getattr(part, "__dict__", None)
        known = type(part) is DataLoader or loaders.is_torchdata(part)
        if known or type(attributes) is not dict or not hasattr(type(part), "__iter__"):
            continue
        if id(part) not in _first and type(part).__weakrefoffset__:
            weakref.finalize(part, _first.pop, id(part), None)
            _first[id(part)] = {name: _copy(value) for name, value in attributes.items()}
        if id(part) in _first:
            yield path, attributes, _first[id(part)]


def _copy(value: Any) -> Any:
    if type(value) in plain.SCALARS:
        return value
    if _is_vector(value) or type(value) in (dict, set):
        return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
    return _Same(id(value))


def _changes(first: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Raises TypeError if one cannot be saved."""
    found = {}
    # An epoch makes new iterators and generators, unless a flag tells it that it has them.
    flags = any(
        type(now) is bool and now is not first.get(name) for name, now in attributes.items()
    )
    for name, now in attributes.items():
        renewed = isinstance(now, (Iterator, *generators.KINDS)) and not isinstance(now, io.IOBase)
        if (flags or not renewed) and (change := _change(first, name, now)) is not None:
            found[name] = change
    return found


def _change(first: dict[str, Any], name: str, now: Any) -> dict[str, Any] | None:
    old = first.get(name, _Same(0))
    if _is_unchanged(old, now):
        return None
    if _is_vector(old) and (order := _order(old, now)) is not None:
        return None if (order == np.arange(len(order))).all() else {"order": plain.pack(order)}
    if sum(map(_entries, structure.leaves_of(now))) > _MAX_ENTRIES:
        raise TypeError(f"{name} is too large.")
    return {"value": plain.pack(now)}


def _entries(leaf: Any) -> int:
    if structure.is_array(leaf):
        return math.prod(leaf.shape)
    return len(leaf) if structure.is_list(leaf) else 1


def _is_unchanged(old: Any, now: Any) -> bool:
    if isinstance(old, _Same):
        return old.identity == id(now)
    if type(old) is not type(now) or _is_vector(old):
        return False
    if type(old) is dict:
        return old.keys() == now.keys() and all(old[key] is now[key] for key in old)
    return old is now or bool(old == now)


def _is_vector(value: Any) -> bool:
    """Whether it is what a loader shuffles."""
    if type(value) is torch.Tensor:
        return value.ndim == 1 and value.dtype is torch.int64 and value.is_cpu
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu"
    return type(value) is list


def _order(first: Any, now: Any) -> Any:
    """Where each of its entries was at first. None if it has other entries now."""
    if type(now) is not type(first) or not _is_vector(now) or len(now) != len(first):
        return None
    old, new = (
        np.fromiter(map(id, each), np.uint64) if type(each) is list else np.asarray(each)
        for each in (first, now)
    )
    order = np.arange(len(old))
    if not np.array_equal(old, new):
        order[np.argsort(new, kind="stable")] = np.argsort(old, kind="stable")
    return order if np.array_equal(old[order], new) else None


def _reorder(attributes: dict[str, Any], name: str, first: Any, order: Any) -> None:
    present = _order(first, attributes.get(name))
    if len(order) != len(first) or np.array_equal(order, present):
        return
    entries = [first[place] for place in order] if type(first) is list else first[order]
    if present is None:
        attributes[name] = entries
    else:
        attributes[name][:] = entries  # Others may share it.
