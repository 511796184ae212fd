"""The jobs' logs, charts and timelines, each within a bound, in one SQLite file."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from opmesh_protos.v1 import jobs_pb2 as pb
from opmesh_runtime.base import limits
from opmesh_runtime.base.errors import FailedPreconditionError, ResourceExhaustedError

#: Kept in SQLite's `user_version`.
FORMAT = 1
#: The start of a log tells how the job was set up, so it stays when the middle is dropped.
HEAD_BYTES = 1 << 20
_CHUNK_BYTES, _READ_BYTES = 64 << 10, 1 << 20
_MOST_POINTS, _MOST_EVENTS = 2000, 1000

# SQLite notices no damage inside a value, not even to its type.
_BAD_VALUE = (DecodeError, TypeError, ValueError, AttributeError, ArithmeticError)
_TABLES = {
    "log": "job, start, data, PRIMARY KEY (job, start)",
    # How many of each claim's bytes the log has had.
    "sources": "job, claim, taken, PRIMARY KEY (job, claim)",
    # One in `stride` of a series' points is kept, and its last.
    "series": "job, name, count, stride, time, value, PRIMARY KEY (job, name)",
    "points": "job, name, number, time, value, PRIMARY KEY (job, name, number)",
    "events": "job, number, event, PRIMARY KEY (job, number)",
    "replicas": "job PRIMARY KEY, progress",
}


class History:
    """Any thread may use it. A write outlasts the process, but not always a loss of power."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = threading.Condition()  # Guards the connection.
        with self._explained(), contextlib.ExitStack() as undo:
            self._db = sqlite3.connect(path, check_same_thread=False)
            undo.callback(self._db.close)
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise FailedPreconditionError(
                    f"{path} has format {found}, from a newer opmesh. Upgrade opmesh."
                )
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL;"
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                + "".join(f"CREATE TABLE IF NOT EXISTS {t} ({c});" for t, c in _TABLES.items())
                + f"PRAGMA user_version = {FORMAT};"
            )
            undo.pop_all()

    def append(self, job: str, claim: int, offset: int, data: bytes) -> None:
        """Takes a claim's bytes from that offset on. Those that it has already are left out."""
        with self._writing() as db:
            query = "SELECT taken FROM sources WHERE job = ? AND claim = ?"
            (taken,) = db.execute(query, (job, str(claim))).fetchone() or (0,)
            if offset > taken:
                self._say(
                    job, f"{offset - taken:,} bytes were dropped before they could be stored."
                )
            self._append(job, data[max(taken - offset, 0) :])
            row = job, str(claim), max(taken, offset + len(data))
            db.execute("INSERT OR REPLACE INTO sources VALUES (?, ?, ?)", row)

    def say(self, job: str, text: str) -> None:
        """Adds opmesh's own words to the log."""
        with self._writing():
            self._say(job, text)

    def read(self, job: str, start: int, wait: float = 0.0) -> pb.ReadLogResponse:
        """The next piece of the log. It is empty if none comes in `wait` seconds."""
        with self._changed, self._explained():
            if start < 0:
                start = max(self._end(job) + start, 0)
            self._changed.wait_for(lambda: self._end(job) > start, wait)
            query = "SELECT start, data FROM log WHERE job = ? AND start > ? ORDER BY start"
            data = bytearray()
            for at, chunk in self._db.execute(query, (job, start - _CHUNK_BYTES)):
                if at > start:
                    data += (
                        f"\n[opmesh] {at - start:,} bytes were dropped here. A job's log keeps its "
                        f"first {HEAD_BYTES >> 20} MiB and its last "
                        f"{limits.MAX_LOG_BYTES - HEAD_BYTES >> 20} MiB.\n"
                    ).encode()
                data += chunk[max(start - at, 0) :]
                start = max(start, at + len(chunk))
                if len(data) >= _READ_BYTES:
                    break
        return pb.ReadLogResponse(data=bytes(data), next=start)

    def add(self, job: str, progress: pb.Progress) -> None:
        with self._writing() as db:
            for series in progress.series:
                self._add_points(job, series)
            query = "SELECT coalesce(max(number), 0) FROM events WHERE job = ?"
            (number,) = db.execute(query, (job,)).fetchone()
            for event in progress.events[-_MOST_EVENTS:]:
                event.text, event.kind = event.text[: limits.MAX_NAME_CHARACTERS], event.kind[:20]
                number += 1
                row = job, number, event.SerializeToString()
                db.execute("INSERT INTO events VALUES (?, ?, ?)", row)
            query = "DELETE FROM events WHERE job = ? AND number <= ?"
            db.execute(query, (job, number - _MOST_EVENTS))
            if progress.replicas:
                replicas = pb.Progress(replicas=progress.replicas).SerializeToString()
                db.execute("INSERT OR REPLACE INTO replicas VALUES (?, ?)", (job, replicas))

    def progress(self, job: str) -> pb.Progress:
        with self._changed, self._explained():
            db, query = self._db, "SELECT progress FROM replicas WHERE job = ?"
            progress = pb.Progress.FromString(*db.execute(query, (job,)).fetchone() or [b""])
            query = "SELECT event FROM events WHERE job = ?"
            events = [pb.JobEvent.FromString(*row) for row in db.execute(query, (job,))]
            progress.events.extend(sorted(events, key=lambda event: event.time))
            query = "SELECT name, count, time, value FROM series WHERE job = ? ORDER BY rowid"
            for name, count, *last in db.execute(query, (job,)).fetchall():
                points = db.execute(
                    "SELECT time, value FROM points WHERE job = ? AND name = ? AND number < ? "
                    "ORDER BY number",
                    (job, name, count - 1),
                )
                progress.series.append(_series(name, [*points, last]))
        return progress

    def latest(self, job: str, most: int = -1) -> pb.Progress:
        """The last point of each series, or of the first `most`."""
        with self._changed, self._explained():
            query = "SELECT name, time, value FROM series WHERE job = ? ORDER BY rowid LIMIT ?"
            rows = self._db.execute(query, (job, most))
            return pb.Progress(series=[_series(name, [last]) for name, *last in rows])

    def remove(self, job: str) -> None:
        with self._writing() as db:
            for table in _TABLES:
                db.execute(f"DELETE FROM {table} WHERE job = ?", (job,))

    def close(self) -> None:
        with self._changed:
            self._db.close()

    def _end(self, job: str) -> int:
        query = "SELECT start + length(data) FROM log WHERE job = ? ORDER BY start DESC LIMIT 1"
        return int((self._db.execute(query, (job,)).fetchone() or (0,))[0])

    def _say(self, job: str, text: str) -> None:
        query = "SELECT data FROM log WHERE job = ? ORDER BY start DESC LIMIT 1"
        (last,) = self._db.execute(query, (job,)).fetchone() or (b"\n",)
        lines = "".join(f"[opmesh] {line}\n" for line in text.splitlines())
        self._append(job, b"\n" * (not last.endswith(b"\n")) + lines.encode())

    def _append(self, job: str, data: bytes) -> None:
        end = self._end(job)
        starts = range(0, len(data), _CHUNK_BYTES)
        rows = ((job, end + at, data[at : at + _CHUNK_BYTES]) for at in starts)
        self._db.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)
        tail = end + len(data) - (limits.MAX_LOG_BYTES - HEAD_BYTES - _CHUNK_BYTES)
        query = "DELETE FROM log WHERE job = ? AND start >= ? AND start < ?"
        self._db.execute(query, (job, HEAD_BYTES, tail))

    def _add_points(self, job: str, series: pb.Series) -> None:
        db, key = self._db, (job, series.name[: limits.MAX_SERIES_NAME_CHARACTERS])
        points = list(zip(series.times, series.values, strict=False))
        known = db.execute("SELECT count, stride FROM series WHERE job = ? AND name = ?", key)
        count, stride = known.fetchone() or (0, 1)
        (others,) = db.execute("SELECT count(*) FROM series WHERE job = ?", (job,)).fetchone()
        if not points or (not count and others > limits.MAX_SERIES):
            return
        while (count + len(points)) // stride > _MOST_POINTS:
            stride *= 2
            db.execute(
                "DELETE FROM points WHERE job = ? AND name = ? AND number % ?", (*key, stride)
            )
        rows = ((*key, n, *point) for n, point in enumerate(points, count) if not n % stride)
        db.executemany("INSERT INTO points VALUES (?, ?, ?, ?, ?)", rows)
        db.execute(
            "INSERT INTO series VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (job, name) DO UPDATE "
            "SET count = ?3, stride = ?4, time = ?5, value = ?6",
            (*key, count + len(points), stride, *points[-1]),
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._changed, self._explained(), self._db:
            yield self._db
            self._changed.notify_all()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, *_BAD_VALUE) as cause:
            raise ResourceExhaustedError(
                f"The coordinator cannot use {self._path}, which has the jobs' logs: {cause}. "
                "Check its disk. If the file is damaged, move it away."
            ) from None


def _series(name: str, points: list[list[float | None]]) -> pb.Series:
    """SQLite keeps a NaN as NULL."""
    times, values = (
        [float("nan") if x is None else x for x in xs] for xs in zip(*points, strict=True)
    )
    return pb.Series(name=name, times=times, values=values)
