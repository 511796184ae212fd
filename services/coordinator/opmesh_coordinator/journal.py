"""The tasks as watchers are told of them. Each is serialized once, however many watch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.membership.task_info import TaskInfo


class TaskChangeLog:
    """Its pieces are `WatchResponse`s, which merge when they are joined."""

    def __init__(self, tasks: Iterable[TaskInfo]) -> None:
        #: How many changes it has recorded.
        self.revision = 0
        # The latest word on each task, and the revision that brought it, oldest first.
        self._latest: dict[str, tuple[int, bytes]] = {}
        self._present: dict[str, bytes] = {}
        self._removed: dict[str, int] = {}
        self._write(tasks)

    def record(self, tasks: Iterable[TaskInfo], removed: Iterable[str]) -> None:
        self.revision += 1
        for name in removed:
            del self._present[name], self._latest[name]
            self._latest[name] = self.revision, pb.WatchResponse(removed=[name]).SerializeToString()
            self._removed[name] = self.revision
        self._write(tasks)

    def since(self, revision: int | None) -> bytes:
        """What has changed since then or, with None, every task."""
        if revision is None:
            return b"".join(self._present.values())
        newer = itertools.takewhile(
            lambda word: word[0] > revision, reversed(self._latest.values())
        )
        return b"".join([piece for _, piece in newer])

    def forget_removals(self, revision: int) -> None:
        """Those up to that revision, of which every watcher has heard."""
        for name in [name for name, when in self._removed.items() if when <= revision]:
            del self._removed[name], self._latest[name]

    def _write(self, tasks: Iterable[TaskInfo]) -> None:
        for task in tasks:
            piece = pb.WatchResponse(tasks=[task.to_proto()]).SerializeToString()
            self._latest.pop(task.name, None)
            self._removed.pop(task.name, None)
            self._latest[task.name], self._present[task.name] = (self.revision, piece), piece
