"""Gathers a trace from every engine onto this clock, and writes it in the Trace Event format."""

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

Event = dict[str, Any]


@dataclass
class TaskTrace:
    """One task's share of a trace."""

    name: str
    answer: TraceAnswer = field(default_factory=TraceAnswer)
    #: How far its clock is ahead of this process's, and how wrong that may be, in nanoseconds.
    offset: int = 0
    uncertainty: int = 0
    #: Why its spans are missing, if they are.
    missing: str | None = "the trace was interrupted before it had answered."


def gather(client: Client, serial: int, tasks: list[TaskTrace]) -> None:
    """Adds to `tasks` as it goes, so that an interrupt keeps what has come."""
    own = client.context.tracing.stop(serial)()
    tasks.append(TaskTrace(client.engine.endpoint.task, own, missing=None))
    asked = {client.engine.endpoint.incarnation}

    def ask(endpoints: Iterable[common_pb2.Endpoint]) -> None:
        while new := {e.incarnation: e for e in endpoints if e.incarnation not in asked}:
            asked.update(new)
            some = [TaskTrace(endpoint.task) for endpoint in new.values()]
            tasks.extend(some)
            _stop([client.context.link_to(endpoint) for endpoint in new.values()], some, serial)
            endpoints = [endpoint for task in some for endpoint in task.answer.told]

    ask(own.told)
    if any(task.missing for task in tasks) and client.engine.directory and not client.closed:
        # Only the one that is missing knew whom it had brought in.
        known = len(tasks)
        ask([task.endpoint for task in client.engine.directory.tasks.values() if task.alive])
        tasks[known:] = [task for task in tasks[known:] if task.answer.spans or task.missing]


def _stop(links: list[Link], tasks: list[TaskTrace], serial: int) -> None:
    stop = TraceControl(action=TraceControl.ACTION_STOP, serial=serial)
    requests = [link.request(worker_pb2.Item(trace=stop)) for link in links]
    # The clocks are read afterwards, when no spans are in the way.
    deadline = time.monotonic() + _ANSWER_SECONDS
    for request in requests:
        request.wait(deadline - time.monotonic())
    for link, request, task in zip(links, requests, tasks, strict=True):
        try:
            answer = _answer(request, 0)
            task.offset, task.uncertainty = _offset(link)
            task.answer, task.missing = answer, None
        except OpmeshError as error:
            task.missing = error.message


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


def notes_on(task: TaskTrace) -> list[str]:
    """What the file lacks of that task's work."""
    if task.missing:
        return [f"The spans of {_name(task)} are missing: {task.missing}"]
    if dropped := task.answer.dropped:
        return [f"The buffer of {_name(task)} was full, so it dropped its last {dropped} spans."]
    return []


def write(file: TextIO, tasks: Sequence[TaskTrace], began: int, notes: Sequence[str]) -> None:
    """`tasks` begins with the client's. `notes` are about the whole trace."""
    tasks = [*tasks[:1], *sorted(tasks[1:], key=lambda task: _natural(task.name))]
    starts = (span.start_nanos - task.offset for task in tasks for span in task.answer.spans)
    zero = min(began, min(starts, default=began))
    other = {"notes": [*notes, *(note for task in tasks for note in notes_on(task))]}
    file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(other)}, "traceEvents": [')
    separator = "\n"
    for event in _events(tasks, zero, notes):
        file.write(separator + json.dumps(event, separators=(",", ":")))
        separator = ",\n"
    file.write("\n]}\n")


def _events(tasks: Sequence[TaskTrace], zero: int, notes: Sequence[str]) -> Iterator[Event]:
    # Perfetto takes a thread's id to be unique across processes, and a main thread's to be its pid.
    tid = len(tasks)
    for pid, task in enumerate(tasks, 1):
        clock = {"clock_offset_us": task.offset / 1e3, "clock_error_us": task.uncertainty / 1e3}
        yield _metadata("process_name", pid, pid, name=_name(task), **clock)
        yield _metadata("process_sort_index", pid, pid, sort_index=pid)
        at_start = {"pid": pid, "tid": pid, "ts": 0}
        for note in [*(notes if pid == 1 else ()), *notes_on(task)]:
            yield {"ph": "i", "s": "p", "cat": "note", "name": note, **at_start}
        for name, row in _rows(task.answer.spans):
            tid += 1
            yield _metadata("thread_name", pid, tid, name=name)
            for span in row:
                yield {
                    "ph": "X",
                    "cat": span.category,
                    "name": span.name,
                    "pid": pid,
                    "tid": tid,
                    "ts": (span.start_nanos - task.offset - zero) / 1e3,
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


def _name(task: TaskTrace) -> str:
    return "client" if task.name == LOCAL_TASK else short_task(task.name)


def _natural(name: str) -> str:
    """Sorts task 2 ahead of task 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
