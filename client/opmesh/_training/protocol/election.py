"""Decides from which state the replicas go on. Each replica comes to the same answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class ReplicaProgress(NamedTuple):
    """What one replica says when they reconfigure."""

    #: The last point up to which its client has every result.
    wanted: int
    #: The points that it is at or can go back to. A new replica has none.
    points: tuple[int, ...]
    #: If its own code raised in a run that it cannot undo, that run's number. Otherwise 0.
    stuck_in: int = 0


class ResumePoint(NamedTuple):
    point: int
    #: The ranks that have that state, or can go back to it. The others copy the first one's.
    holders: tuple[int, ...]


def elect(standings: Sequence[ReplicaProgress]) -> ResumePoint | None:
    """None if no replica has a whole state."""
    # As in plain PyTorch, what a step did before it raised stays done, if it cannot be undone.
    stuck = [(s.stuck_in, rank) for rank, s in enumerate(standings) if s.stuck_in]
    if stuck:
        point, rank = min(stuck)
        return ResumePoint(point, (rank,))
    # The earliest that loses nothing, since running again is what gives a lost replica's results.
    wanted = min(standing.wanted for standing in standings)
    points = [point for standing in standings for point in standing.points if point >= wanted]
    if not points:
        return None
    point = min(points)
    return ResumePoint(point, tuple(rank for rank, s in enumerate(standings) if point in s.points))
