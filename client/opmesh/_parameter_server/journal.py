"""What a shard's latest runs, or else the latest scheduled function to write, have overwritten.

A run that is replayed, or a replica that is behind the others, may find some of the run's writes
applied already. It reads the values from before them, so it works out the same writes, and each
server takes those that it still lacks. So does a scheduled function that runs again, unless another
has written since, in which case no one process's result is there to match.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from opmesh._parameter_server.messages import Key, News, Turn

#: How much is kept of a scheduled function's writes before its latest.
_EARLIER_BYTES = 16 << 20
_EARLIER_WRITES = 64


class Entry:
    """What one update has overwritten. Without a turn, it keeps nothing."""

    def __init__(self, turn: Turn | None) -> None:
        self.turn = turn
        self.values: News = {}
        #: For each table, sorted ids and their rows.
        self.rows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.settings: list[dict[str, Any]] | None = None

    @functools.cached_property
    def nbytes(self) -> int:
        """Once it is complete."""
        kept = [value for _, value in (*self.values.values(), *self.rows.values())]
        return sum(each.nbytes if torch.is_tensor(each) else len(each or b"") for each in kept)

    def keep(self, key: Key, stamp: int, value: Any) -> None:
        if self.turn is not None and key not in self.values:
            self.values[key] = stamp, value.clone() if isinstance(value, torch.Tensor) else value

    def keep_rows(self, slot: int, table: torch.Tensor, movers: list[Any]) -> None:
        """A step moves the rows of its gradient, and those of any sparse momentum."""
        if self.turn is not None:
            sparse = [t for t in movers if isinstance(t, torch.Tensor) and t.is_sparse]
            ids = torch.cat([tensor._indices()[0] for tensor in sparse]).unique()
            self.rows[slot] = ids, table[ids]


class Journal:
    """Its shard's lock guards it."""

    def __init__(self) -> None:
        self._entries: list[tuple[Turn, Entry]] = []
        self._latest = Turn(0, 0)

    def add(self, entry: Entry) -> None:
        assert entry.turn is not None
        self._entries.append((entry.turn, entry))
        if not entry.turn.scheduled:
            self._latest = entry.turn

    def has_passed(self, turn: Turn | None) -> bool:
        return turn is not None and not turn.scheduled and turn <= self._latest

    def forget(self, oldest: int) -> None:
        """Before a run's write."""
        self._entries = [(t, e) for t, e in self._entries if not t.scheduled and t.run >= oldest]

    def make_room(self, turn: Turn) -> None:
        """Before a scheduled function's write."""
        own = [(t, e) for t, e in self._entries if t.scheduled and t.run == turn.run]
        self._entries = own[-_EARLIER_WRITES:]
        while sum(entry.nbytes for _, entry in self._entries) > _EARLIER_BYTES:
            del self._entries[0]

    def clear(self) -> None:
        self._entries = []

    def settings(self, turn: Turn) -> list[dict[str, Any]] | None:
        return next((entry.settings for its, entry in self._entries if its == turn), None)

    def before(self, turn: Turn | None) -> News:
        return {key: old for entry in self._since(turn) for key, old in entry.values.items()}

    def rows_before(
        self, turn: Turn | None, slot: int, ids: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """Takes the present `rows` of the sorted `ids` back in time."""
        for entry in self._since(turn):
            if slot in entry.rows:
                moved, old = entry.rows[slot]
                rows[torch.isin(ids, moved)] = old[torch.isin(moved, ids)]
        return rows

    def _since(self, turn: Turn | None) -> list[Entry]:
        """The latest first."""
        return [e for its, e in reversed(self._entries) if turn and _is_from(its, turn)]


def _is_from(turn: Turn, start: Turn) -> bool:
    if turn.scheduled != start.scheduled or (turn.scheduled and turn.run != start.run):
        return False
    return turn >= start
