"""Walks the containers of a batch, and cuts and joins batches by their rows."""

from __future__ import annotations

import contextlib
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
from torch.nn.utils import rnn

#: The path of a whole batch. The path of a part goes on from it, as in `batch['x'][0]`.
ROOT = "batch"
#: The paths of the arrays and lists that have an entry for each row.
Columns = frozenset[str]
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


class ListOfExamples:
    """Stands for a column that no tensor can hold, so that it is never joined as a structure."""


def cut(batch: Any, columns: Columns, start: int, stop: int) -> Any:
    """It shares the batch's memory."""
    return _map_columns([batch], columns, lambda each: _cut(each[0], start, stop))


def concatenate(batches: Sequence[Any], columns: Columns) -> Any:
    """What has no rows is as in the first."""
    return _map_columns(batches, columns, _join)


def with_tensors(batch: Any, columns: Columns) -> Any:
    """The batch with a tensor for each list of numbers, and of examples of one shape."""

    def stacked(each: Sequence[Any]) -> Any:
        if not is_list(column := each[0]):
            return column
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if column and all(map(torch.is_tensor, column)):
                return torch.stack(list(column))
            return torch.from_numpy(np.array(column))
        return ListOfExamples()

    def convert(leaf: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(leaf)) if is_list(leaf) else leaf
        return leaf

    return map_leaves(_map_columns([batch], columns, stacked), convert)


def even_counts(rows: int, shares: int) -> tuple[int, ...]:
    return tuple(rows // shares + (index < rows % shares) for index in range(shares))


def _map_columns(
    batches: Sequence[Any], columns: Columns, change: Callable[[Any], Any], path: str = ROOT
) -> Any:
    """`change` gets a column of each batch."""
    if path in columns:
        return change(batches)
    if not any(column.startswith(path) for column in columns):
        return batches[0]
    each = [dict(children(batch) or ()) for batch in batches]
    if any(items.keys() != each[0].keys() for items in each):
        raise ValueError(f"{path} differs in its structure.")
    if not each[0]:
        return batches[0]
    found = [
        _map_columns([e[step] for e in each], columns, change, path + step) for step in each[0]
    ]
    return rebuilt(batches[0], found)


def _cut(column: Any, start: int, stop: int) -> Any:
    if isinstance(column, rnn.PackedSequence):
        if start == stop:
            return rnn.PackedSequence(column.data[:0], column.batch_sizes[:0])
        sequences = rnn.unpack_sequence(column)[start:stop]
        return rnn.pack_sequence(sequences, enforce_sorted=column.sorted_indices is None)
    if isinstance(column, torch.Tensor) and column.layout is not torch.strided:
        return column.to_sparse_coo().narrow_copy(0, start, stop - start)
    if is_list(column):
        return rebuilt(column, list(column)[start:stop])
    return column[start:stop]


def _join(columns: Sequence[Any]) -> Any:
    if isinstance(columns[0], rnn.PackedSequence):
        sequences = [row for column in columns for row in rnn.unpack_sequence(column)]
        return rnn.pack_sequence(sequences, enforce_sorted=False)
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(list(columns))
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return rebuilt(columns[0], [row for column in columns for row in column])
