"""The threads on which a server runs its RPCs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from opmesh_runtime.base import threads


class UnboundedPool(ThreadPoolExecutor):
    """Starts each job at once, on one of the process's pooled threads.

    The standard pool has a bound, which long-lived streams would fill, and lets one stuck handler
    hold up the interpreter's exit. gRPC asks for its type, but none of it is used.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._lock = threading.Lock()  # Guards `_running`.
        self._running: set[Future[None]] = set()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[None] = Future()  # gRPC only asks to be told when it is done.

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                with self._lock:
                    self._running.discard(future)
                future.set_result(None)

        with self._lock:
            self._running.add(future)
        # An exception here would end the one thread on which gRPC serves all calls.
        threads.spawn(run, "opmesh-rpc", may_wait=True)
        return future

    def drain(self, timeout: float) -> None:
        """Waits for the jobs, and abandons any that has not ended in time."""
        with self._lock:
            running = list(self._running)
        wait(running, timeout)
