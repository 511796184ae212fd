"""Takes a batch's containers apart, and makes others of the same types."""

from __future__ import annotations

import copy
import dataclasses
import enum
import numbers
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

SCALARS = (str, bytes, int, float, type(None), numbers.Number, np.generic, enum.Enum, PurePath)
_LEAVES = (torch.Tensor, np.ndarray, torch.Size, bytearray, type, *SCALARS)
# A tokenizer's `BatchEncoding` keeps a list beside its items, with an entry for each row.
_ENCODINGS = "_encodings"


def children(value: Any) -> list[tuple[str, Any]] | None:
    """Each with the text that leads to it. None for a leaf, which a list of scalars is."""
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, Mapping):
        items = [(f"[{key!r}]", item) for key, item in value.items()]
        return [*items, (".encodings", getattr(value, _ENCODINGS))] if _encoded(value) else items
    if isinstance(value, Sequence):
        if is_list(value) and all(isinstance(item, SCALARS) for item in value):
            return None
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{name}", getattr(value, name)) for name in _fields(value)]
    return None


def rebuilt(like: Any, items: list[Any]) -> Any:
    """A container of the same type, with these children. A list may get any number."""
    if isinstance(like, Mapping):
        mapping = _mapping(like, dict(zip(like, items, strict=False)))
        if _encoded(like):
            setattr(mapping, _ENCODINGS, items[-1])
        return mapping
    if isinstance(like, Sequence):
        kind: Any = type(like)
        try:
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        except TypeError:
            return items
    record = copy.copy(like)
    for name, item in zip(_fields(like), items, strict=True):
        object.__setattr__(record, name, item)
    return record


def is_list(value: Any) -> bool:
    """Whether it is a sequence whose entries have no names."""
    named = isinstance(value, _LEAVES) or hasattr(type(value), "_fields")
    return isinstance(value, Sequence) and not named


def is_opaque(leaf: Any) -> bool:
    return not isinstance(leaf, _LEAVES) and not is_list(leaf)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim > 0


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    if (items := children(batch)) is None:
        return change(batch)
    return rebuilt(batch, [map_leaves(item, change) for _, item in items])


def leaves_of(batch: Any) -> list[Any]:
    if (items := children(batch)) is None:
        return [batch]
    return [leaf for _, item in items for leaf in leaves_of(item)]


def snapshot(batch: Any) -> Any:
    """A copy, so that a loader may reuse its buffers."""
    return map_leaves(batch, _copy)


def size_in_bytes(batch: Any) -> int:
    """That of its dense arrays."""
    return sum(
        leaf.nbytes
        for leaf in leaves_of(batch)
        if isinstance(leaf, np.ndarray) or getattr(leaf, "layout", None) is torch.strided
    )


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone()
    if isinstance(leaf, SCALARS):
        return leaf
    return copy.copy(leaf) if type(leaf) in (list, tuple) else copy.deepcopy(leaf)


def _encoded(mapping: Any) -> bool:
    return isinstance(mapping, UserDict) and isinstance(vars(mapping).get(_ENCODINGS), list)


def _fields(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]


def _mapping(like: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    kind: Any = type(like)
    if kind is dict:
        return items
    try:
        if not isinstance(like, dict | UserDict):
            return kind(items)
        result = copy.copy(like)
        for key, item in items.items():
            result[key] = item
        return result
    except TypeError:
        try:
            return kind(**items)
        except TypeError:
            return items
