"""Keeps the server_def and the jobs' records in SQLite."""

from __future__ import annotations

import dataclasses
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message

from opmesh_coordinator.membership import Commit, Head
from opmesh_protos.v1 import coordinator_pb2, jobs_pb2
from opmesh_runtime.base.errors import DataLossError, FailedPreconditionError, OpmeshError
from opmesh_runtime.membership.view import TaskInfo, filters_from_proto, filters_to_proto

M = TypeVar("M", bound=Message)

#: Kept in SQLite's `user_version`. Raise it whenever older code would misread the file.
FORMAT = 2

_APPLICATION_ID = int.from_bytes(b"opms")
# A record is a message and its CRC-32, since SQLite notices no damage inside a value.
_SCHEMA = (
    "CREATE TABLE head (record BLOB NOT NULL, checksum INTEGER NOT NULL)",
    "INSERT INTO head VALUES (x'', 0)",
    "CREATE TABLE tasks (name TEXT PRIMARY KEY, task BLOB NOT NULL, checksum INTEGER NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
# What brings each format to the next.
_MIGRATIONS = {
    1: "CREATE TABLE jobs (name TEXT PRIMARY KEY, job BLOB NOT NULL, checksum INTEGER NOT NULL)",
}


class StateFile:
    """The SQLite file of the server_def, locked while this is open. One thread at a time uses it.

    With no path, it keeps nothing beyond the process. A file that it refuses is not written to.

    Attributes:
        head: As last stored.
        tasks: Those that the file had when it was opened.
        jobs: Likewise.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            # Absolute, so that a file may have a name that SQLite reserves.
            self._db = sqlite3.connect(
                ":memory:" if path is None else path.absolute(),
                timeout=1.0,
                isolation_level=None,
                check_same_thread=False,
            )
            try:
                self.head, self.tasks, self.jobs = self._load()
            except BaseException:
                self._db.close()
                raise
        except sqlite3.Error as cause:
            raise self._explain(cause) from None
        except UnicodeDecodeError:  # SQLite's own message has quoted the damage.
            raise self._damaged("the list of its tables is not text") from None
        # What each table has, since SQLite counts rows by going through them.
        self._names = {"tasks": {t.name for t in self.tasks}, "jobs": {j.id for j in self.jobs}}

    def commit(self, change: Commit) -> None:
        """Returns once the whole change is on disk."""
        kept = [dataclasses.replace(task, exits=(), claim=None) for task in change.tasks]
        records = [(task.name, task.to_proto().SerializeToString()) for task in kept]
        self._write("tasks", records, change.removed, change.head)

    def commit_jobs(self, jobs: Iterable[jobs_pb2.JobRecord], removed: Sequence[str]) -> None:
        self._write("jobs", [(job.id, job.SerializeToString()) for job in jobs], removed, self.head)

    def _write(
        self, table: str, records: list[tuple[str, bytes]], removed: Sequence[str], head: Head
    ) -> None:
        self._names[table].difference_update(removed)
        self._names[table].update(name for name, _ in records)
        try:
            with self._db:
                self._db.execute("BEGIN")
                self._db.executemany(
                    f"DELETE FROM {table} WHERE name = ?", [(name,) for name in removed]
                )
                self._db.executemany(
                    f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)",
                    [(name, record, zlib.crc32(record)) for name, record in records],
                )
                record = coordinator_pb2.StateHead(
                    version=head.version,
                    device_filters=filters_to_proto(head.filters),
                    spares=head.spares,
                    tasks=len(self._names["tasks"]),
                    jobs=len(self._names["jobs"]),
                ).SerializeToString()
                self._db.execute(
                    "UPDATE head SET record = ?, checksum = ?", (record, zlib.crc32(record))
                )
            self.head = head
        except sqlite3.Error as cause:
            raise FailedPreconditionError(
                f"Cannot write the state file {self._path}: {cause}. "
                f"Check its disk, and start the coordinator again."
            ) from None

    def close(self) -> None:
        self._db.close()

    def _load(self) -> tuple[Head, list[TaskInfo], list[jobs_pb2.JobRecord]]:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        self._db.execute("PRAGMA synchronous = FULL")
        with self._db:  # If it refuses the file, any migration is rolled back.
            self._db.execute("BEGIN EXCLUSIVE")
            application = self._value("PRAGMA application_id")
            if not application and not self._value("SELECT count(*) FROM sqlite_master"):
                self._create()
            elif application != _APPLICATION_ID:
                raise self._damaged("it is some other program's database")
            for number in range(self._check(), FORMAT):
                self._db.execute(_MIGRATIONS[number])
                self._db.execute(f"PRAGMA user_version = {number + 1}")
            heads = self._db.execute("SELECT record, checksum FROM head").fetchall()
            if len(heads) != 1:
                raise self._damaged("it holds no version")
            head = coordinator_pb2.StateHead.FromString(self._verified("its version", *heads[0]))
            tasks = self._records(
                "task", head.tasks, coordinator_pb2.Task, lambda t: t.endpoint.task
            )
            jobs = self._records("job", head.jobs, jobs_pb2.JobRecord, lambda job: job.id)
        filters = filters_from_proto(head.device_filters)
        infos = list(map(TaskInfo.from_proto, tasks))
        return Head(head.version, filters, tuple(head.spares)), infos, jobs

    def _records(
        self, what: str, count: int, kind: type[M], name_of: Callable[[M], str]
    ) -> list[M]:
        rows = self._db.execute(f"SELECT name, {what}, checksum FROM {what}s").fetchall()
        records = [kind.FromString(self._verified(*row)) for row in rows]
        if len(records) != count:
            raise self._damaged(f"it holds {len(records)} of its {count} {what}s")
        if list(map(name_of, records)) != [name for name, *_ in rows]:
            raise self._damaged(f"a {what} is stored under another's name")
        return records

    def _verified(self, what: str, record: object, checksum: object) -> bytes:
        if not isinstance(record, bytes) or zlib.crc32(record) != checksum:
            raise self._damaged(f"the record of {what} does not match its checksum")
        return record

    def _create(self) -> None:
        # SQLite takes a file of one byte for an empty database.
        if self._path is not None and self._path.stat().st_size:
            raise self._damaged("it is not a state file")
        for statement in _SCHEMA:
            self._db.execute(statement)

    def _check(self) -> int:
        """Returns its format."""
        found = self._value("PRAGMA user_version")
        if isinstance(found, int) and found > FORMAT:
            raise FailedPreconditionError(
                f"The state file {self._path} has format {found}, from a newer opmesh; this one "
                f"reads up to format {FORMAT}. Upgrade opmesh, or name another file with --state."
            )
        if not isinstance(found, int) or found < 1:
            raise self._damaged(f"there is no format {found}")
        if self._value("PRAGMA integrity_check(1)") != "ok":
            raise self._damaged("it fails SQLite's integrity check")
        return found

    def _value(self, query: str) -> object:
        rows = self._db.execute(query).fetchall()
        return rows[0][0] if rows else None

    def _explain(self, cause: sqlite3.Error) -> OpmeshError:
        code = getattr(cause, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return FailedPreconditionError(
                f"The state file {self._path} is in use, probably by another coordinator. "
                f"Stop that one, or name another file with --state."
            )
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return self._damaged(str(cause))
        return FailedPreconditionError(
            f"Cannot use the state file {self._path}: {cause}. "
            f"Check that its folder exists, and can be written to."
        )

    def _damaged(self, problem: str) -> OpmeshError:
        return DataLossError(
            f"The state file {self._path} is damaged: {problem}. It was left as it is. "
            f"Restore it, or move it away to start with an empty server_def."
        )
