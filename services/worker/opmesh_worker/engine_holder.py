"""Which engine, if any, a worker serves with now."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict

from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import lost_error

# How long an RPC that comes just before the worker has heard of its task waits, in seconds.
_START_WAIT = 10.0
_ENDED_KEPT = 256


class EngineHolder:
    """The worker's engine: a new one for each incarnation, and none between them or as a spare."""

    def __init__(self, directory: Directory, process: int) -> None:
        self._directory = directory
        self._process = process
        # Guards the fields below. Any thread may read `engine`.
        self._changed = threading.Condition()
        self.engine: Engine | None = None
        self._reason = "it is not registered with its coordinator"  # Why there is no engine.
        self._expecting = True  # Whether one is about to come.
        # The task of each of the latest incarnations, and why it ended.
        self._ended: OrderedDict[int, tuple[str, str]] = OrderedDict()

    def set(self, engine: Engine) -> None:
        with self._changed:
            self.engine = engine
            self._changed.notify_all()

    def clear(self, reason: str, expecting: bool) -> None:
        """Closes the engine, which drops all that it held. `expecting` says if another comes."""
        with self._changed:
            engine, self.engine = self.engine, None
            self._reason, self._expecting = reason, expecting
            if engine is not None:
                self._ended[engine.endpoint.incarnation] = (engine.endpoint.task, reason)
                if len(self._ended) > _ENDED_KEPT:
                    self._ended.popitem(last=False)
            self._changed.notify_all()
        if engine is not None:
            engine.close(lost_error(engine.endpoint.task, reason))

    def current(self) -> Engine:
        with self._changed:
            self._changed.wait_for(lambda: self.engine or not self._expecting, _START_WAIT)
            if self.engine is None:
                raise self._no_task_error()
            return self.engine

    def for_incarnation(self, incarnation: int) -> Engine:
        """Others may hear of an incarnation before its worker does, so this may wait."""
        if not incarnation:
            return self.current()
        deadline = time.monotonic() + _START_WAIT
        while (engine := self.engine) is None or engine.endpoint.incarnation != incarnation:
            with self._changed:
                if incarnation in self._ended:
                    raise lost_error(*self._ended[incarnation])
            if not self._may_come(incarnation) or time.monotonic() > deadline:
                if engine is None:
                    raise self._no_task_error()
                raise lost_error(engine.endpoint.task, "another process has its address now")
            with self._changed:
                self._changed.wait_for(lambda: self.engine is not engine, 0.25)
        return engine

    def _no_task_error(self) -> UnavailableError:
        return UnavailableError(f"This worker holds no task now, because {self._reason}.")

    def _may_come(self, incarnation: int) -> bool:
        if self._directory.is_lost(incarnation):
            return False
        return not self._directory.refresh() or any(
            (task.process, task.incarnation, task.alive) == (self._process, incarnation, True)
            for task in self._directory.tasks.values()
        )
