"""Refuses a training step that counts in something it has captured.

Each run gets the client's value afresh, so `if count % 4 == 0: opt.step()` would never step.
Flags, appends and new entries are let through, since they are how logs and caches are kept.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
from torch import nn

from opmesh._session import user_code
from opmesh_runtime.base.errors import InvalidArgumentError

# Of a larger container, only so many entries are looked at.
_ENTRIES = 32
_NUMBERS = (int, float)


class Counters:
    """The numbers that a function has captured, by name or one level down, as they are now."""

    def __init__(self, function: Any, lasting: Sequence[Any], names_only: bool) -> None:
        """Changes to the `lasting` objects are kept. With `names_only`, those to any may be."""
        self._met = set(map(id, lasting))
        self._names_only = names_only
        self._found: list[tuple[str, Callable[[], Any], Any]] = []
        self._walk("self", function)

    def check(self, step: str) -> None:
        for name, look, old in self._found:
            if type(new := _value_of(look)) in _NUMBERS and new != old:
                raise InvalidArgumentError(
                    f"{step} changes {name}, which it has captured from this process, and the next "
                    "run would not see that. Count in the loop and pass the number as an argument, "
                    'or replicate it, as in `state = strategy.replicate({"steps": 0})`.'
                )

    def _walk(self, name: str, value: Any) -> None:
        if id(value) in self._met or isinstance(value, type | ModuleType | nn.Module):
            return
        self._met.add(id(value))
        if isinstance(value, FunctionType):
            for inner, look in _variables(value):
                self._walk(inner, self._note(inner, look))
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args):
                self._walk(name, part)
        elif isinstance(value, MethodType):
            self._walk(name, value.__self__)
        elif not self._names_only:
            for suffix, look in itertools.islice(_entries(value), _ENTRIES):
                self._note(name + suffix, look)

    def _note(self, name: str, look: Callable[[], Any]) -> Any:
        if type(value := _value_of(look)) in _NUMBERS and value == value:
            self._found.append((name, look, value))
        return value


def _value_of(look: Callable[[], Any]) -> Any:
    try:
        return look()
    except (LookupError, ValueError):  # It has been deleted, or is yet to be assigned.
        return None


def _variables(function: FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    if user_code.is_pickled_whole(function):
        code = function.__code__
        for name in cloudpickle.cloudpickle._extract_code_globals(code):
            yield name, functools.partial(function.__globals__.__getitem__, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield name, functools.partial(getattr, cell, "cell_contents")


def _entries(value: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield f"[{key!r}]", functools.partial(value.__getitem__, key)
    elif not type(value).__module__.startswith("opmesh"):
        attributes = getattr(value, "__dict__", {})
        for key in attributes:
            yield f".{key}", functools.partial(attributes.__getitem__, key)
