"""Remembers ids that must not come back, in bounded memory."""

from __future__ import annotations

from collections import OrderedDict


class RecentIds:
    """The last `capacity` ids that were added. One thread adds; any may look."""

    def __init__(self, capacity: int = 16384) -> None:
        self._capacity = capacity
        self._ids: OrderedDict[int, None] = OrderedDict()

    def add(self, id: int) -> None:
        self._ids[id] = None
        if len(self._ids) > self._capacity:
            self._ids.popitem(last=False)

    def __contains__(self, id: int) -> bool:
        return id in self._ids
