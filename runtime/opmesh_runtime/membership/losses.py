"""Which incarnations a watcher knows to be lost, and who wants to hear of the next."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable

from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.membership.recent import RecentIds
from opmesh_runtime.membership.task_info import TaskInfo
from opmesh_runtime.membership.view import Loss

_log = logging.getLogger(__name__)


class Losses:
    """Only the watch's thread records and announces. Any thread may subscribe or ask."""

    def __init__(self) -> None:
        self._lost = RecentIds()
        self._lock = threading.Lock()  # Guards the subscribers.
        self._subscribers: dict[object, Callable[[TaskInfo, str], None]] = {}

    def is_lost(self, incarnation: int) -> bool:
        """Whether it is among the latest incarnations that are known to be lost."""
        return incarnation in self._lost

    def subscribe(self, on_lost: Callable[[TaskInfo, str], None]) -> Callable[[], None]:
        """Calls back when a live incarnation dies, is replaced or is removed.

        The callback gets its last live record and a clause that says why. It runs on the
        watch's thread, after the view has changed, and must not block. Returns the function
        that unsubscribes.
        """
        key = object()
        with self._lock:
            self._subscribers[key] = on_lost

        def unsubscribe() -> None:
            with self._lock:
                self._subscribers.pop(key, None)

        return unsubscribe

    def record(self, update: coordinator_pb2.WatchResponse, losses: Iterable[Loss]) -> None:
        """Includes those that were lost before this watcher saw them alive."""
        for task in update.tasks:
            if not task.alive:
                self._lost.add(task.endpoint.incarnation)
        for info, _ in losses:
            self._lost.add(info.incarnation)

    def announce(self, losses: Iterable[Loss]) -> None:
        with self._lock:
            subscribers = list(self._subscribers.values())
        for info, reason in losses:
            for on_lost in subscribers:
                try:
                    on_lost(info, reason)
                except Exception:
                    _log.exception("A subscriber failed on the loss of %s", info.name)
