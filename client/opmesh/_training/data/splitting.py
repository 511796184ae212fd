"""The two ways to make shares of a batch: evenly on axis 0, and by the user's function."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opmesh._training.protocol import layout
from opmesh._training.protocol.layout import Clues
from opmesh._training.protocol.rows import Columns, cut, even_counts
from opmesh._training.protocol.structure import (
    children,
    is_array,
    is_list,
    leaves_of,
    size_in_bytes,
    snapshot,
)
from opmesh_runtime.base.errors import InvalidArgumentError

Split = Callable[[Any, int], Sequence[Any]]


class Shares(NamedTuple):
    values: Sequence[Any]
    #: None if they have no rows, and so weigh the same.
    rows: tuple[int, ...] | None
    #: For those of the user's function, the axis of each part that it has cut, by path.
    axes: dict[str, int] | None = None


class ByRows:
    """Immutable."""

    def __init__(self, batch: Any, clues: Clues) -> None:
        self.whole = snapshot(batch)
        self.nbytes = size_in_bytes(self.whole)
        self.rows, self.columns, self.fault, self.weight = layout.find(self.whole, clues)

    def shares(self, count: int) -> Shares:
        if self.fault and count > 1:
            raise InvalidArgumentError(self.fault)
        if self.rows is None:
            return Shares([self.whole] * count, (self.weight,) if self.weight else None)
        rows = even_counts(self.rows, count)
        bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
        return Shares([self.cut(start, stop) for start, stop in bounds], rows)

    def cut(self, start: int, stop: int) -> Any:
        return cut(self.whole, self.columns, start, stop)

    def spare(self, count: int) -> Any:
        """What a replica with no rows runs."""
        return self.cut(0, min(1, self.rows or 0))

    def nothing(self) -> Any:
        """An empty share."""
        return None if self.fault else self.cut(0, 0)


class ByFunction:
    columns: Columns = frozenset()
    fault = ""

    def __init__(self, split: Split, batch: Any) -> None:
        self._split, self.whole = split, snapshot(batch)
        self.nbytes = size_in_bytes(self.whole)
        # By their number. Threads may race to fill it, which only costs a split.
        self._made: dict[int, Shares] = {}

    def shares(self, count: int) -> Shares:
        if count not in self._made:
            values = list(self._split(self.whole, count))
            if len(values) != count:
                raise InvalidArgumentError(
                    f"split(batch, {count}) must return {count} shares, but returned "
                    f"{len(values)}. A share may be empty, as those of `tensor_split` can be."
                )
            self._made[count] = Shares(
                values, _weigh(self.whole, values), _axes(self.whole, values)
            )
        return self._made[count]

    def spare(self, count: int) -> Any:
        values, rows, _ = self.shares(count)
        return next((value for value, n in zip(values, rows or (), strict=False) if n), values[0])

    def nothing(self) -> Any:
        return None


def _weigh(whole: Any, shares: list[Any]) -> tuple[int, ...] | None:
    """By the first measure under which the shares add up to the whole, or else by their rows."""
    fallback = None
    for measure in (_rows, len, _size):
        with contextlib.suppress(TypeError):
            sizes = tuple(map(measure, shares))
            fallback = sizes if measure is _rows else fallback
            if sum(sizes) == measure(whole) > 0:
                return sizes
    return fallback if fallback and any(fallback) else None


def _axes(whole: Any, shares: list[Any]) -> dict[str, int]:
    """Empty unless all the parts that are cut have as many rows as each other, in every share."""
    shapes = [dict(_shapes(each, layout.ROOT)) for each in shares]
    axes, lengths = {}, set()
    for path, shape in _shapes(whole, layout.ROOT):
        parts = [each.get(path, ()) for each in shapes]
        if any(len(part) != len(shape) for part in parts):
            return {}
        for axis, sizes in enumerate(zip(*parts, strict=True)):
            if set(sizes) != {shape[axis]}:
                if sum(sizes) != shape[axis] or path in axes:
                    return {}
                axes[path] = axis
                lengths.add(sizes)
    return axes if len(lengths) == 1 else {}


def _shapes(value: Any, path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    if (items := children(value)) is None:
        yield path, (len(value),) if is_list(value) else tuple(getattr(value, "shape", ()))
    for step, item in items or ():
        yield from _shapes(item, path + step)


def _rows(batch: Any) -> int:
    return layout.find(batch, Clues()).rows or 0


def _size(batch: Any) -> int:
    """It is in proportion to the rows, whichever axis they are on."""
    return next((math.prod(leaf.shape) for leaf in leaves_of(batch) if is_array(leaf)), 0)
