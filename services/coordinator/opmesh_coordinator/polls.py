"""Gathers the reports that engines send when they are polled."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from opmesh_protos.v1 import report_pb2
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise


@dataclass
class Poll:
    #: By incarnation: the report of each engine that is expected to answer, once it has.
    answers: dict[int, report_pb2.EngineReport | None]
    id: int = field(default_factory=random_id)
    complete: Promise[None] = field(default_factory=Promise)

    def reports(self) -> list[report_pb2.EngineReport]:
        return [report for report in self.answers.values() if report is not None]


class Polls:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the open polls.
        self._open: dict[int, Poll] = {}

    @contextlib.contextmanager
    def open(self, incarnations: Collection[int]) -> Iterator[Poll]:
        poll = Poll(dict.fromkeys(incarnations))
        if not incarnations:
            poll.complete.resolve(None)
        with self._lock:
            self._open[poll.id] = poll
        try:
            yield poll
        finally:
            with self._lock:
                del self._open[poll.id]

    def answer(self, ids: Iterable[int], report: report_pb2.EngineReport) -> None:
        with self._lock:
            for poll in filter(None, map(self._open.get, ids)):
                if report.endpoint.incarnation in poll.answers:
                    poll.answers[report.endpoint.incarnation] = report
                    if all(answer is not None for answer in poll.answers.values()):
                        poll.complete.resolve(None)
