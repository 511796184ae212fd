"""Walks the containers of a state, and names the places in it."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from opmesh._checkpoint.protocol import Snapshot
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.limits import MAX_CHECKPOINT_DEPTH

#: The keys and indices that lead to a value.
Key = tuple[Any, ...]


def name_of(key: Key) -> str:
    return "/".join(map(str, key))


def is_live(value: Any) -> bool:
    """Whether a restore loads into it. Anything else is a plain value, which is replaced."""
    kind = type(value)
    if issubclass(kind, torch.Tensor | torch.Generator | Snapshot):
        return True
    if hasattr(kind, "_opmesh_snapshot") or hasattr(kind, "_opmesh_fetch"):
        return True
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """None if it is not a container."""
    if not isinstance(value, dict | list | tuple | deque) or is_live(value):
        return None
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def rebuilt(like: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container of the same type, with these children."""
    if isinstance(like, tuple):
        return getattr(like, "_make", type(like))(item for _, item in items)
    result = copy.copy(like)
    for name, item in items:
        result[name] = item
    return result


def walk(value: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """A copy of the containers, with `change(key, leaf)` for each leaf."""
    if (items := children(value)) is None:
        return change(key, value)
    check_depth(key)
    return rebuilt(value, [(name, walk(item, change, (*key, name))) for name, item in items])


def leaves(value: Any, key: Key = ()) -> list[tuple[Key, Any]]:
    if (items := children(value)) is None:
        return [(key, value)]
    check_depth(key)
    return [leaf for name, item in items for leaf in leaves(item, (*key, name))]


def holds_live(value: Any) -> bool:
    return any(is_live(leaf) for _, leaf in leaves(value))


def check_depth(key: Key) -> None:
    if len(key) >= MAX_CHECKPOINT_DEPTH:
        raise InvalidArgumentError(
            f"{name_of(key[:4])!r} contains itself, or is nested over {MAX_CHECKPOINT_DEPTH} "
            "deep, so a checkpoint cannot hold it."
        )
