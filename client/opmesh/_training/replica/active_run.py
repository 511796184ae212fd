"""A run in progress, as other threads see it: where it is, and how it is ended from outside."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from opmesh._execution.body import BodyContext
from opmesh._training.protocol.messages import StepStatus
from opmesh._training.replica.replica_group import ReplicaGroup
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.threads import frame_of
from opmesh_runtime.engine.report import format_stack

if TYPE_CHECKING:
    from opmesh._training.replica.run_context import RunContext

# How long a step gets to unwind, and how long an optimizer gets to finish first, in seconds.
_GRACE_SECONDS, _UPDATE_SECONDS = 1.0, 10.0
_LOOK_SECONDS = 0.05


class RunAborted(BaseException):
    """Is raised in a step that has to end, past any `except Exception` of its own."""


class ActiveRun:
    """The run that a replica is in. It ends once: by its own thread, or by an abort."""

    def __init__(self, number: int, group: ReplicaGroup, body: BodyContext) -> None:
        """On the run's thread."""
        self.number, self.group, self._call = number, group, body.call
        self.run: RunContext | None = None
        #: Why it has been told to end.
        self.aborted: OpmeshError | None = None
        #: Whether an optimizer was at work when it ended.
        self.updating = False
        self.thread, self._started = threading.get_ident(), time.monotonic()
        self._lock = threading.Lock()  # Guards `_over`, which one thread gets to set.
        self._over = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def status(self) -> StepStatus | None:
        stack = format_stack(frame_of(self.thread))
        status = StepStatus(self.number, self.group.rank, self.seconds, self.group.waits, stack)
        return None if self._over else status

    def end(self) -> bool:
        """False if another thread has ended it, and has answered for it."""
        with self._lock:
            first, self._over = not self._over, True
            if first:
                self.updating, self.run = self._is_updating(), None
            return first

    def abort(self, error: OpmeshError) -> bool:
        """Waits for its thread to end it. False if that does not, and it is now over."""
        assert self._call is not None
        self.aborted, started = error, time.monotonic()
        while self._is_updating() and time.monotonic() < started + _UPDATE_SECONDS:
            time.sleep(_LOOK_SECONDS)
        deadline, told = time.monotonic() + _GRACE_SECONDS, False
        while not self._over and time.monotonic() < deadline:
            with self._lock:
                if not (told or self._over):
                    told = self._call.raise_in_body(RunAborted)
                if not (told or self._over) and self.group.waits:
                    told = True
                    self.group.abort(error)
            time.sleep(_LOOK_SECONDS / 10)
        run = self.run
        if (abandoned := self.end()) and run is not None:
            run.abandoned = True
        return not abandoned

    def abandon(self) -> None:
        """Gives the lane a new thread. The old one is stuck in C code, or will not stop."""
        assert self._call is not None and self.aborted is not None
        self._call.cancel(self.aborted)

    def _is_updating(self) -> bool:
        return (run := self.run) is not None and run.updating
