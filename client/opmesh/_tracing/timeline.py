"""Stops a trace on every engine that took part, and brings their spans onto this clock."""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO

from opmesh._session.client import Client
from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.trace_pb2 import Span, TraceAnswer, TraceControl
from opmesh_runtime.base.device_spec import LOCAL_TASK, short_task
from opmesh_runtime.base.errors import DeadlineExceededError, OpmeshError
from opmesh_runtime.tracing import recorder
from opmesh_runtime.transport.link import Link, PendingReply

# How long workers get to answer, in seconds.
_ANSWER_SECONDS = 30.0
_ROUND_TRIPS = 8


@dataclass
class TaskTrace:
    """One task's share of a trace."""

    task: str
    answer: TraceAnswer = field(default_factory=TraceAnswer)
    #: How far its clock is ahead of this process's, and how wrong that may be, in nanoseconds.
    offset: int = 0
    uncertainty: int = 0
    #: Why its spans are missing, if they are.
    missing: str | None = "the trace was interrupted before it had answered."


def gather(client: Client, serial: int, parts: list[TaskTrace]) -> None:
    """Adds to `parts` as it goes, so that an interrupt keeps what has come."""
    own = client.context.tracing.stop(serial)()
    parts.append(TaskTrace(client.engine.endpoint.task, own, missing=None))
    asked = {client.engine.endpoint.incarnation}

    def ask(endpoints: Iterable[common_pb2.Endpoint]) -> None:
        while new := {e.incarnation: e for e in endpoints if e.incarnation not in asked}:
            asked.update(new)
            some = [TaskTrace(endpoint.task) for endpoint in new.values()]
            parts.extend(some)
            _stop([client.context.link_to(endpoint) for endpoint in new.values()], some, serial)
            endpoints = [endpoint for part in some for endpoint in part.answer.told]

    ask(own.told)
    if any(part.missing for part in parts) and client.engine.directory and not client.closed:
        # Only the one that is missing knew whom it had brought in.
        known = len(parts)
        ask([task.endpoint for task in client.engine.directory.tasks.values() if task.alive])
        parts[known:] = [part for part in parts[known:] if part.answer.spans or part.missing]


def _stop(links: list[Link], parts: list[TaskTrace], serial: int) -> None:
    stop = TraceControl(action=TraceControl.ACTION_STOP, serial=serial)
    requests = [link.request(worker_pb2.Item(trace=stop)) for link in links]
    # The clocks are read afterwards, when no spans are in the way.
    deadline = time.monotonic() + _ANSWER_SECONDS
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
        reading = _answer(request, _ANSWER_SECONDS).clock_nanos
        half = (recorder.now() - sent + 1) // 2
        trips.append((half, reading - sent - half))
    half, offset = min(trips)
    # Processes on one host share the clock, and no estimate is as good as that.
    return (0, half + abs(offset)) if abs(offset) <= half else (offset, half)


def _answer(request: PendingReply, timeout: float) -> TraceAnswer:
    if not request.wait(timeout):
        raise DeadlineExceededError(f"it did not answer within {_ANSWER_SECONDS:g} s.")
    return request.result().message.trace


Event = dict[str, Any]


def notes_on(part: TaskTrace) -> list[str]:
    """What the file lacks of that task's work."""
    if part.missing:
        return [f"The spans of {_name(part)} are missing: {part.missing}"]
    if dropped := part.answer.dropped:
        return [f"The buffer of {_name(part)} was full, so it dropped its last {dropped} spans."]
    return []


def write(file: TextIO, parts: Sequence[TaskTrace], began: int, notes: Sequence[str]) -> None:
    """`parts` begins with the client's. `notes` are about the whole trace."""
    parts = [*parts[:1], *sorted(parts[1:], key=lambda part: _natural(part.task))]
    starts = (span.start_nanos - part.offset for part in parts for span in part.answer.spans)
    zero = min(began, min(starts, default=began))
    other = {"notes": [*notes, *(note for part in parts for note in notes_on(part))]}
    file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(other)}, "traceEvents": [')
    separator = "\n"
    for event in _events(parts, zero, notes):
        file.write(separator + json.dumps(event, separators=(",", ":")))
        separator = ",\n"
    file.write("\n]}\n")


def _events(parts: Sequence[TaskTrace], zero: int, notes: Sequence[str]) -> Iterator[Event]:
    # Perfetto takes a thread's id to be unique across processes, and a main thread's to be its pid.
    tid = len(parts)
    for pid, part in enumerate(parts, 1):
        clock = {"clock_offset_us": part.offset / 1e3, "clock_error_us": part.uncertainty / 1e3}
        yield _metadata("process_name", pid, pid, name=_name(part), **clock)
        yield _metadata("process_sort_index", pid, pid, sort_index=pid)
        for note in [*(notes if pid == 1 else ()), *notes_on(part)]:
            yield {
                "ph": "i",
                "s": "p",
                "cat": "note",
                "name": note,
                "pid": pid,
                "tid": pid,
                "ts": 0,
            }
        for name, row in _rows(part.answer.spans):
            tid += 1
            yield _metadata("thread_name", pid, tid, name=name)
            for span in row:
                yield {
                    "ph": "X",
                    "cat": span.category,
                    "name": span.name,
                    "pid": pid,
                    "tid": tid,
                    "ts": (span.start_nanos - part.offset - zero) / 1e3,
                    "dur": (span.end_nanos - span.start_nanos) / 1e3,
                    "args": json.loads(span.details) if span.details else {},
                }


def _rows(spans: Iterable[Span]) -> Iterator[tuple[str, list[Span]]]:
    """A viewer needs the spans of a row to nest, so a track whose spans overlap gets more rows."""
    tracks: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start_nanos, -span.end_nanos)):
        tracks[span.track].append(span)
    for track in sorted(tracks, key=_natural):
        rows: list[list[Span]] = []
        outermost: list[Span] = []  # The latest of each row.
        for span in tracks[track]:
            over = [outer.end_nanos <= span.start_nanos for outer in outermost]
            own = (i for i, o in enumerate(outermost) if o.thread == span.thread and not over[i])
            if (index := next(own, None)) is None:
                index = [*over, True].index(True)
                outermost[index : index + 1] = [span]
            if index == len(rows):
                rows.append([])
            rows[index].append(span)
        for index, row in enumerate(rows):
            yield f"{track} ({index + 1})" if index else track, row


def _metadata(kind: str, pid: int, tid: int, **args: Any) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "ts": 0, "args": args}


def _name(part: TaskTrace) -> str:
    return "client" if part.task == LOCAL_TASK else short_task(part.task)


def _natural(name: str) -> str:
    """Sorts task 2 ahead of task 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
