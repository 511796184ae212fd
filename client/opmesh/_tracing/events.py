"""Writes a trace in the Trace Event format."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from opmesh._tracing.gathering import Part
from opmesh_protos.v1.trace_pb2 import Span
from opmesh_runtime.base.device_spec import LOCAL_TASK, short_task

Event = dict[str, Any]


def notes_on(part: Part) -> list[str]:
    """What the file lacks of that task's work."""
    if part.missing:
        return [f"The spans of {_name(part)} are missing: {part.missing}"]
    if dropped := part.answer.dropped:
        return [f"The buffer of {_name(part)} was full, so it dropped its last {dropped} spans."]
    return []


def write(file: TextIO, parts: Sequence[Part], began: int, notes: Sequence[str]) -> None:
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


def _events(parts: Sequence[Part], zero: int, notes: Sequence[str]) -> Iterator[Event]:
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


def _name(part: Part) -> str:
    return "client" if part.task == LOCAL_TASK else short_task(part.task)


def _natural(name: str) -> str:
    """Sorts task 2 ahead of task 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
