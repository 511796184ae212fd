"""Joins two real links with no socket and no thread, and counts their frames."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Protocol, cast

from benchmarks.scale.metering import Cost, Loop
from opmesh_runtime.transport.link import Link


class Process(Protocol):
    cost: Cost
    alive: bool


class Wire:
    """Stands in for the socket and the writer of one direction."""

    def __init__(
        self, loop: Loop, source: tuple[Process, Link], target: tuple[Process, Link]
    ) -> None:
        self._loop, (self._source, link), (self._target, self._far_end) = loop, source, target
        self._outbox = link.outbox
        with self._outbox.lock:
            writer = cast(Any, self._outbox.attach(None, cast(Any, self))[0])
            writer.writing, writer.wake = False, self._wake
        self._wake()

    def send_now(self, frames: Iterable[bytes]) -> bool:
        for frame in frames:
            self._source.cost.count(len(frame))
            if self._source.alive and self._target.alive:
                self._target.cost.count(len(frame))
                self._loop.post(self._target.cost, functools.partial(self._far_end.receive, frame))
        return True

    def _wake(self) -> None:
        self._loop.post(self._source.cost, self._write)

    def _write(self) -> None:
        self._outbox._woken = False
        self._outbox.write_now()
