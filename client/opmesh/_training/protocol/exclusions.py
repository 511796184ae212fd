"""Which live devices a squad does without, and until when. It makes no call and has no clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# In seconds. Each try that fails holds up the others, so the pause doubles.
_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 1800.0


class Exclusions(Generic[T]):
    def __init__(self) -> None:
        self._pauses: dict[T, float] = {}
        self._until: dict[T, float] = {}

    def exclude(self, device: T, now: float, for_good: bool) -> float:
        """Returns for how many seconds."""
        pause = min(2 * self._pauses.get(device, _FIRST_PAUSE / 2), _LONGEST_PAUSE)
        self._pauses[device] = math.inf if for_good else pause
        self._until[device] = now + self._pauses[device]
        return self._pauses[device]

    def admits(self, device: T, now: float) -> bool:
        return now >= self._until.get(device, now)

    def forgive(self, devices: Iterable[T]) -> None:
        for device in devices:
            self._pauses.pop(device, None)
            self._until.pop(device, None)


def worst_connected(tasks: Sequence[str], cuts: Iterable[frozenset[str]]) -> str | None:
    """The task that is an end of the most cuts, and of several the last. None if none is."""
    ends = Counter(task for cut in cuts for task in cut)
    return max(filter(ends.get, reversed(tasks)), key=ends.__getitem__, default=None)
