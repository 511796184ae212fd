"""Lets `multiprocessing` send the user's code, which came to this process by value.

It pickles a class or a function as its name, which means nothing here. A `DataLoader` sends its
dataset to its workers under `spawn` and `forkserver`, and its batches back under any method.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle


def send_code_by_value() -> None:
    """It changes only what `multiprocessing` would have failed to pickle."""
    if "reducer_override" not in vars(ForkingPickler):
        ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]


def _reduce(pickler: ForkingPickler, obj: Any) -> Any:
    code = isinstance(obj, type | FunctionType)
    if code and _has_its_name(obj):
        return NotImplemented
    # One for each pickle, so that functions go on sharing their globals.
    helper = vars(pickler).get("_by_value")
    if code:
        helper = helper or vars(pickler).setdefault("_by_value", cloudpickle.Pickler(io.BytesIO()))
        reduction = helper.reducer_override(obj)
        if reduction is NotImplemented:
            return reduction
        return _rebuild, reduction[:2], *reduction[2:]
    if helper is None:
        return NotImplemented
    kind = ModuleType if isinstance(obj, ModuleType) else type(obj)
    reduce = None if kind in pickler.dispatch_table else helper.dispatch_table.get(kind)
    return NotImplemented if reduce is None else reduce(obj)


def _rebuild(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    send_code_by_value()  # A child may send the same class back.
    return make(*arguments)


def _has_its_name(code: Any) -> bool:
    found: Any = sys.modules.get(getattr(code, "__module__", ""))
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code
