"""Stops a trace on every engine that took part, and brings their spans onto this clock."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from opmesh._session.client import Client
from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.trace_pb2 import TraceAnswer, TraceControl
from opmesh_runtime.base.errors import DeadlineExceededError, OpmeshError
from opmesh_runtime.tracing import recorder
from opmesh_runtime.transport.link import Link, PendingReply

# How long workers get to answer, in seconds.
_PATIENCE = 30.0
_ROUND_TRIPS = 8


@dataclass
class Part:
    """One task's share of a trace."""

    task: str
    answer: TraceAnswer = field(default_factory=TraceAnswer)
    #: How far its clock is ahead of this process's, and how wrong that may be, in nanoseconds.
    offset: int = 0
    uncertainty: int = 0
    #: Why its spans are missing, if they are.
    missing: str | None = "the trace was interrupted before it had answered."


def gather(client: Client, serial: int, parts: list[Part]) -> None:
    """Adds to `parts` as it goes, so that an interrupt keeps what has come."""
    own = client.context.tracing.stop(serial)()
    parts.append(Part(client.engine.endpoint.task, own, missing=None))
    asked = {client.engine.endpoint.incarnation}

    def ask(endpoints: Iterable[common_pb2.Endpoint]) -> None:
        while new := {e.incarnation: e for e in endpoints if e.incarnation not in asked}:
            asked.update(new)
            some = [Part(endpoint.task) for endpoint in new.values()]
            parts.extend(some)
            _stop([client.context.link_to(endpoint) for endpoint in new.values()], some, serial)
            endpoints = [endpoint for part in some for endpoint in part.answer.told]

    ask(own.told)
    if any(part.missing for part in parts) and client.engine.directory and not client.closed:
        # Only the one that is missing knew whom it had brought in.
        known = len(parts)
        ask([task.endpoint for task in client.engine.directory.tasks.values() if task.alive])
        parts[known:] = [part for part in parts[known:] if part.answer.spans or part.missing]


def _stop(links: list[Link], parts: list[Part], serial: int) -> None:
    stop = TraceControl(action=TraceControl.ACTION_STOP, serial=serial)
    requests = [link.request(worker_pb2.Item(trace=stop)) for link in links]
    # The clocks are read afterwards, when no spans are in the way.
    deadline = time.monotonic() + _PATIENCE
    for request in requests:
        request.wait(deadline - time.monotonic())
    for link, request, part in zip(links, requests, parts, strict=True):
        try:
            answer = _answer(request, 0)
            part.offset, part.uncertainty = _offset(link)
            part.answer, part.missing = answer, None
        except OpmeshError as error:
            part.missing = error.message


def _offset(link: Link) -> tuple[int, int]:
    """A reading is taken at some point of its round trip, so the fastest says the most."""
    trips = []
    for _ in range(_ROUND_TRIPS):
        sent = recorder.now()
        request = link.request(worker_pb2.Item(trace=TraceControl()))
        reading = _answer(request, _PATIENCE).clock_nanos
        half = (recorder.now() - sent + 1) // 2
        trips.append((half, reading - sent - half))
    half, offset = min(trips)
    # Processes on one host share the clock, and no estimate is as good as that.
    return (0, half + abs(offset)) if abs(offset) <= half else (offset, half)


def _answer(request: PendingReply, timeout: float) -> TraceAnswer:
    if not request.wait(timeout):
        raise DeadlineExceededError(f"it did not answer within {_PATIENCE:g} s.")
    return request.result().message.trace
