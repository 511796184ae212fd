"""Copies an object of any class, with some of what it holds replaced."""

from __future__ import annotations

import copy
import enum
import gc
import logging
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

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


def replaced(root: Any, wanted: Callable[[Any], bool], change: Callable[[list[Any]], Any]) -> Any:
    """Only the way to each `wanted` value is copied. `change` makes, of those, their stand-ins."""
    found, met = [], {id(root): root}
    parents: dict[int, list[int]] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if wanted(value):
            found.append(value)
        elif not isinstance(value, _OPAQUE) and not type(value).__module__.startswith("opmesh"):
            for part in gc.get_referents(value):
                parents.setdefault(id(part), []).append(id(value))
                if id(part) not in met:
                    met[id(part)] = part
                    pending.append(part)
    if not found:
        return root
    on_the_way = list(map(id, found))
    while on_the_way:  # In a memo, what is left stands for itself.
        if met.pop(key := on_the_way.pop(), met) is not met:
            on_the_way += parents.get(key, ())
    return copy.deepcopy(root, met | dict(zip(map(id, found), change(found), strict=True)))
