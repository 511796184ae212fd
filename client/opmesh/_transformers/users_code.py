"""Tells the user's own functions and classes from installed ones, and lists what they name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opmesh._session import user_code
from opmesh_runtime.compat.pickling import code_globals


def is_users(code: Any) -> bool:
    """Whether a function or a class is the user's own, and not from an installed package."""
    return _is_users_module(str(code.__module__))


def _is_users_module(module: str) -> bool:
    return not module.startswith("opmesh") and user_code.travels_by_value(module)


def captured_by(function: FunctionType) -> Iterator[Any]:
    return iter(variables_of(function).values())


def variables_of(function: FunctionType) -> dict[str, Any]:
    """What outlasts a call of it, by name."""
    code = function.__code__
    names = sorted(function.__globals__.keys() & code_globals(code))
    found = {name: function.__globals__[name] for name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    for name, value in list(found.items()):
        if type(value) is ModuleType and _is_users_module(value.__name__):
            found |= {f"{name}.{k}": vars(value)[k] for k in code.co_names if k in vars(value)}
        elif isinstance(value, type) and is_users(value):
            members = members_of(value).items()
            found |= {f"{name}.{k}": v for k, v in members if k in code.co_names and _is_plain(v)}
    defaults = reversed(function.__defaults__ or ())
    found |= zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    return found | (function.__kwdefaults__ or {}) | vars(function)


def names_in(code: CodeType) -> Iterator[str]:
    """With its strings, for `getattr(self, "name")`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def members_of(cls: type) -> dict[str, Any]:
    members = vars(cls).items()
    return {k: v for k, v in members if isinstance(v, FunctionType) or not k.startswith("__")}


def _is_plain(value: Any) -> bool:
    """Whether it is a value, and not code. It does not look inside."""
    return not (callable(value) or hasattr(type(value), "__get__"))
