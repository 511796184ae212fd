"""Copies an object of any class, with some of what it holds replaced."""

from __future__ import annotations

import copy
import enum
import gc
import logging
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# What these refer to belongs to the process.
_OPAQUE = (
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    FrameType,
    enum.Enum,
    logging.Logger,
)


def reachable(
    root: Any, stop: Callable[[Any], bool]
) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """All that it holds, by id, and the ids of each one's holders. It looks into no `stop`."""
    met = {id(root): root}
    parents: dict[int, list[int]] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, _OPAQUE) or stop(value) or _is_ours(type(value)):
            continue
        for part in gc.get_referents(value):
            if type(part) not in _ATOMS:
                parents.setdefault(id(part), []).append(id(value))
                if id(part) not in met:
                    met[id(part)] = part
                    pending.append(part)
    return met, parents


def replaced(root: Any, wanted: Callable[[Any], bool], change: Callable[[list[Any]], Any]) -> Any:
    """Only the way to each `wanted` value is copied. `change` makes, of those, their stand-ins."""
    if type(root) in _ATOMS:
        return root
    met, parents = reachable(root, wanted)
    found = list(filter(wanted, met.values()))
    if not found:
        return root
    on_the_way = list(map(id, found))
    while on_the_way:  # In a memo, what is left stands for itself.
        if met.pop(key := on_the_way.pop(), met) is not met:
            on_the_way += parents.get(key, ())
    return copy.deepcopy(root, met | dict(zip(map(id, found), change(found), strict=True)))


def _is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith(("opmesh.", "opmesh_"))
