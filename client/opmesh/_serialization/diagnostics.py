"""Finds the name by which a function or a value reaches an object that cannot be pickled."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from opmesh._session import user_code
from opmesh_runtime.compat.pickling import code_globals

# The search only improves a message, so it gives up in a large structure.
_MOST_OBJECTS = 100_000


def path_to(target: object, root: object) -> str:
    """The shortest expression for it, such as `trainer.log`, or "" if it has no name."""
    pending = deque([(root, "")])
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        value, path = pending.popleft()
        if value is target:
            return path
        if id(value) not in seen:
            seen.add(id(value))
            pending += _members(value, path)
    return ""


def _members(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    """A nameless container is one of opmesh's own, such as the tuple of a call's arguments."""
    if isinstance(value, FunctionType):
        yield from _captures(value)
    elif isinstance(value, functools.partial):
        yield from ((part, path) for part in (value.func, *value.args))
    elif isinstance(value, MethodType):
        yield from ((value.__self__, "self"), (value.__func__, path))
    elif isinstance(value, Mapping):
        yield from ((item, path and f"{path}[{key!r}]") for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((item, path and f"{path}[{index}]") for index, item in enumerate(value))
    elif not isinstance(value, type | ModuleType):
        owner = path or type(value).__name__
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            yield from ((item, f"{owner}.{name}") for name, item in attributes.items())


def _captures(function: FunctionType) -> Iterator[tuple[Any, str]]:
    if not user_code.travels_by_value(function.__module__):
        return
    code, variables = function.__code__, function.__globals__
    yield from ((variables[name], name) for name in sorted(variables.keys() & code_globals(code)))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents, name
