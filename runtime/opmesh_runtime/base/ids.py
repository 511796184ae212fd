"""Ids that processes pick without asking each other, and a bounded set of them."""

from __future__ import annotations

import os
import random
from collections import OrderedDict

# Ids need only differ. Asking the system for each would give up the GIL on hot paths.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def random_id() -> int:
    """Never 0, and far enough below 2**63 to count up from without meeting another."""
    return _random.getrandbits(62) + 1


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
