"""Runs a back end's instances in order, on a thread of its own, even if nobody waits for them."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from torch import Tensor

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.control.backend import (
    CLOSED,
    CollectiveWork,
    PromisedWork,
    TransportError,
)


class InstanceQueue:
    """The queue and its thread, which starts with the first instance."""

    def __init__(self, name: str, on_failure: Callable[[], object]) -> None:
        """`on_failure` must make every later instance fail too."""
        self._name, self._on_failure = name, on_failure
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the two fields below.
        self._started = self._closed = False
        #: Resolves once it has been closed, and its last instance has ended.
        self.ended: Promise[None] = Promise()

    def launch(self, move: Callable[[], Tensor]) -> CollectiveWork:
        done: Promise[Tensor] = Promise()

        def work() -> None:
            try:
                done.resolve(move())
            except Exception as error:
                self._on_failure()
                done.fail(UnavailableError(str(error)))

        with self._lock:
            if self._closed:
                raise TransportError(CLOSED)
            if not self._started:
                threads.spawn(self._serve, self._name)
                self._started = True
            self._work.put(work)
        return PromisedWork(done)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.put(None)
        if not self._started:
            self.ended.resolve(None)

    def _serve(self) -> None:
        with contextlib.suppress(TransportError):
            while (work := self._work.get()) is not None:
                with exit_guard:
                    work()
                    del work  # Freeing a tensor is a native call too.
        self.ended.resolve(None)
