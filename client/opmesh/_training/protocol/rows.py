"""Cuts and joins batches by their rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn

from opmesh._training.protocol import structure
from opmesh._training.protocol.layout import ROOT

Columns = frozenset[str]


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
        if not structure.is_list(column := each[0]):
            return column
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if column and all(map(torch.is_tensor, column)):
                return torch.stack(list(column))
            return torch.from_numpy(np.array(column))
        return ListOfExamples()

    def convert(leaf: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(leaf)) if structure.is_list(leaf) else leaf
        return leaf

    return structure.map_leaves(_map_columns([batch], columns, stacked), convert)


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
    each = [dict(structure.children(batch) or ()) for batch in batches]
    if any(items.keys() != each[0].keys() for items in each):
        raise ValueError(f"{path} differs in its structure.")
    if not each[0]:
        return batches[0]
    found = [
        _map_columns([e[step] for e in each], columns, change, path + step) for step in each[0]
    ]
    return structure.rebuilt(batches[0], found)


def _cut(column: Any, start: int, stop: int) -> Any:
    if isinstance(column, rnn.PackedSequence):
        if start == stop:
            return rnn.PackedSequence(column.data[:0], column.batch_sizes[:0])
        sequences = rnn.unpack_sequence(column)[start:stop]
        return rnn.pack_sequence(sequences, enforce_sorted=column.sorted_indices is None)
    if isinstance(column, torch.Tensor) and column.layout is not torch.strided:
        return column.to_sparse_coo().narrow_copy(0, start, stop - start)
    if structure.is_list(column):
        return structure.rebuilt(column, list(column)[start:stop])
    return column[start:stop]


def _join(columns: Sequence[Any]) -> Any:
    if isinstance(columns[0], rnn.PackedSequence):
        sequences = [row for column in columns for row in rnn.unpack_sequence(column)]
        return rnn.pack_sequence(sequences, enforce_sorted=False)
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(list(columns))
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return structure.rebuilt(columns[0], [row for column in columns for row in column])
