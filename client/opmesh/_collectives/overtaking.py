"""Lets reads of a member's arguments pass the collectives that may be waiting for that member.

They write only new tensors, so passing them changes no value. Nothing else is ever passed.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from opmesh._session.ambient import current_executor, executor_scope
from opmesh._session.executor import Executor
from opmesh._session.lane import Lane
from opmesh._session.peer import PeerDevice
from opmesh._tensor import moves


class _Run(NamedTuple):
    """Between these two positions, the lane holds nothing but members' calls."""

    lane: Lane
    start: int
    end: int
    #: Makes the reads that pass them. It opens no lane until it has to.
    side: Executor


# Each executor's latest run on each device. It has no lock: each entry is replaced whole, by the
# thread that is using that executor, and a stale one only keeps a read from passing.
_runs: weakref.WeakKeyDictionary[Executor, dict[str, _Run]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def member_call(device: PeerDevice) -> Iterator[None]:
    """A scope for queueing one member's call on that device, with the copy of its input."""
    executor = current_executor()
    lane = executor._open(device)
    start = lane.position
    yield
    runs = _runs.setdefault(executor, {})
    run = runs.get(device.name)
    if run is None or run.lane is not lane:
        run = _Run(lane, start, start, Executor())
    runs[device.name] = run._replace(
        start=run.start if run.end == start else start, end=lane.position
    )


@contextlib.contextmanager
def reading(value: object) -> Iterator[None]:
    """A scope for reading `value`, and for nothing else."""
    executor = current_executor()
    source = moves.location(value) if isinstance(value, torch.Tensor) else None
    run = _runs.get(executor, {}).get(source.name) if source and executor._streaming else None
    if run is None or run.lane.device is not source or run.lane.position != run.end:
        yield
        return
    with executor_scope(run.side):
        run.side._lane(run.lane.device).follow([(run.lane, run.start)])
        yield
