"""One step's elements, which stay on their hosts until a replica takes its share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from opmesh._functions import internal
from opmesh._session.ambient import home_name
from opmesh._session.handle import Handle
from opmesh._tensor import scope
from opmesh._training.controller.per_replica import ReplicaLayout, ReplicaValue, Scattered
from opmesh._training.data.batch import Destination, InputValue, copy_to
from opmesh._training.data.iterators import calls
from opmesh._training.data.pipeline import HostedElement
from opmesh._training.protocol.structure import Columns, bounds, concatenate, even_counts
from opmesh_runtime.base.errors import FailedPreconditionError, UnavailableError

#: Some rows of an element, or with None all of it.
Span = tuple[int, int] | None
_Piece = tuple[HostedElement, Span]


@dataclasses.dataclass(frozen=True)
class _Share:
    """One replica's share. It unpickles as the rows themselves, which the client never sees."""

    pieces: tuple[tuple[Handle, Span], ...]
    columns: Columns
    keys: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> _Share:
        return _Share(self.pieces, self.columns, (*self.keys, key))

    def __reduce__(self) -> Any:
        return _assemble, (self.pieces, self.columns, self.keys)


class HostedBatch(InputValue):
    """A batch of `distribute_from_function`, as handles to its elements. It is immutable."""

    def __init__(
        self,
        slots: Sequence[HostedElement | None],
        lender: HostedElement,
        rows: tuple[int, ...] | None,
        destination: Destination,
    ) -> None:
        """`slots` has an entry for each replica that this process had when the epoch began.

        `rows` are those of all replicas, if other processes drive some.
        """
        super().__init__(lender.columns, destination)
        self._slots, self._lender, self._rows = slots, lender, rows

    def _sample(self) -> Any:
        return self._lender.outline

    def _scatter(self, layout: ReplicaLayout) -> Scattered:
        self._ensure_hosts(layout)
        shares, rows = self._arrange(len(layout.devices))
        filler = _filler(self._lender)
        values = [_share(pieces if n else filler) for pieces, n in zip(shares, rows, strict=True)]
        return Scattered(values, self._rows or rows, axes=dict.fromkeys(self._columns, 0))

    def _make_parts(self, layout: ReplicaLayout, targets: list[str]) -> list[ReplicaValue]:
        self._ensure_hosts(layout)
        shares, rows = self._arrange(len(targets))
        nothing = [] if self._lender.rows is None else [(self._lender, (0, 0))]
        return [
            ReplicaValue(_value_on(target, pieces or nothing), count, not count)
            for target, pieces, count in zip(targets, shares, rows, strict=True)
        ]

    def _parts(self) -> list[ReplicaValue]:
        while True:
            layout = self._layout()
            try:
                return super()._parts()
            except UnavailableError:
                lost = any(element.reader.lost for element in self._elements())
                if not lost and self._layout() == layout:
                    raise

    def _elements(self) -> list[HostedElement]:
        return [self._lender, *filter(None, self._slots)]

    def _ensure_hosts(self, layout: ReplicaLayout) -> None:
        for element in self._elements():
            element.reader.ensure_host(layout)

    def _arrange(self, count: int) -> tuple[list[list[_Piece]], tuple[int, ...]]:
        """Each replica's pieces, and its rows."""
        if count == len(self._slots):
            return [[(h, None)] if h else [] for h in self._slots], weights_of(self._slots)
        elements = [element for element in self._slots if element is not None and element.rows != 0]
        sizes = [element.rows or 0 for element in elements]
        shares: list[list[_Piece]]
        if all(sizes):
            spans = _divided(sizes, count) if count >= len(sizes) else _joined(sizes, count)
            shares = [[(elements[i], (a, b)) for i, a, b in share] for share in spans]
            return shares, tuple(sum(b - a for _, a, b in share) for share in spans)
        if count < len(elements):
            raise FailedPreconditionError(
                f"A step has {len(elements)} batches for the {count} replicas that are left, and "
                "they have no rows to join. Give every tensor of a batch its rows on axis 0, in a "
                "tuple, dict or dataclass, or use strategy.distribute with `split=`."
            )
        slots = [*elements, *[None] * (count - len(elements))]
        return [[(element, None)] if element else [] for element in slots], weights_of(slots)


def weights_of(slots: Sequence[HostedElement | None]) -> tuple[int, ...]:
    """The rows of each slot, or the same for each if any element has no number of rows."""
    counted = all(element.weight is not None for element in slots if element)
    return tuple(0 if h is None or h.weight == 0 else (counted and h.weight) or 1 for h in slots)


def fetch_filler(lender: HostedElement) -> Any:
    """A local copy of what a replica would borrow from it."""
    return _value_on(home_name(), _filler(lender))


def _filler(lender: HostedElement) -> list[_Piece]:
    return [(lender, (0, 1) if lender.rows else None)]


def _divided(sizes: list[int], count: int) -> list[list[tuple[int, int, int]]]:
    """(element, start, stop) for each replica. It joins none, as their shapes may differ."""
    if not sizes:
        return [[] for _ in range(count)]
    takers = [1] * len(sizes)
    for _ in range(count - len(sizes)):
        takers[max(range(len(sizes)), key=lambda index: sizes[index] / takers[index])] += 1
    return [
        [(index, start, stop)]
        for index, size in enumerate(sizes)
        for start, stop in bounds(even_counts(size, takers[index]))
    ]


def _joined(sizes: list[int], count: int) -> list[list[tuple[int, int, int]]]:
    return [
        [
            (index, max(start, first) - first, min(stop, last) - first)
            for index, (first, last) in enumerate(bounds(sizes))
            if max(start, first) < min(stop, last)
        ]
        for start, stop in bounds(even_counts(sum(sizes), count))
    ]


def _share(pieces: Sequence[_Piece]) -> _Share:
    """The columns are those of the largest element, since one row shows little of a layout."""
    largest = max((element for element, _ in pieces), key=lambda element: element.rows or 0)
    return _Share(tuple((element.handle, span) for element, span in pieces), largest.columns)


def _value_on(target: str, pieces: Sequence[_Piece]) -> Any:
    if not pieces:
        return None
    share = _share(pieces)
    if target == home_name():
        return _assemble(share.pieces, share.columns, ())
    return calls.run(scope.resolve(target), _assemble, share.pieces, share.columns, ())


def _assemble(
    pieces: Sequence[tuple[Handle, Span]], columns: Columns, keys: tuple[Any, ...]
) -> Any:
    """Joins the pieces here, as a copy, since a replay needs the elements unchanged."""
    batches = []
    for handle, span in pieces:
        here = internal.is_local(handle.device)
        batch = _cut(handle, span) if here else calls.run(handle.device, _cut, handle, span)
        batches.append(copy_to(batch, home_name()))
    try:
        value = batches[0] if len(batches) == 1 else concatenate(batches, columns)
    except (RuntimeError, ValueError) as error:
        raise FailedPreconditionError(
            "With fewer replicas than pipelines feed, their batches must be joined on axis 0, but "
            f"these cannot be: {error} Pad them to one shape, or use strategy.distribute."
        ) from None
    for key in keys:
        value = value[key]
    return value


def _cut(handle: Handle, span: Span) -> Any:
    element = internal.find(handle)
    return element.batch if span is None else element.cut(*span)
