"""Makes elements ahead of their use, one at a time, on another thread."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from opmesh._execution.body import BodyContext
from opmesh._session.ambient import current_body, current_client, executor_scope
from opmesh._session.executor import Executor
from opmesh_runtime.base import threads
from opmesh_runtime.base.cancellation import CancelToken, current_token
from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.promise import Promise

#: What a pull returned, or else what it raised.
Pending = Promise[tuple[Any, BaseException | None]]


class Prefetcher:
    """It has a thread only while it has orders, and gives those up when it is dropped.

    The thread is not under its callers' cancel tokens: a generator does not survive an exception.
    """

    def __init__(self) -> None:
        self._work = _PrefetchThread()
        # A finalizer may take no lock. Every wait looks at this field soon enough.
        dropped = CancelledError("The iterator that asked for this was dropped.")
        weakref.finalize(self, setattr, self._work.token, "error", dropped)

    def order(self, pull: Callable[[], Any]) -> Pending:
        """`pull` runs after the earlier orders. It must not refer to this puller."""
        work, order = self._work, Pending()
        with work.lock:
            work.orders.append((pull, order))
            idle, work.busy = not work.busy, True
        if idle:
            threads.spawn(work.run, "opmesh-prefetch")
        return order


def collect(order: Pending) -> Any:
    """Waits, and returns what was pulled, or raises what the pull did."""
    value, exception = order.result()
    if exception is not None:
        try:
            raise exception
        finally:
            del order, exception  # Or its traceback would keep the iterator in a cycle.
    return value


class _PrefetchThread:
    def __init__(self) -> None:
        self.token = CancelToken()
        self.lock = threading.Lock()  # Guards the two fields below.
        self.orders: deque[tuple[Callable[[], Any], Pending]] = deque()
        self.busy = False
        self._client, self._executor = current_client(), Executor()
        body = current_body.get()
        self._home = None if body is None else self._client.engine.device(body.home)

    def run(self) -> None:
        current_token.set(self.token)
        context = self._client.context
        inside = BodyContext(context, self._home) if self._home else contextlib.nullcontext()
        with inside, executor_scope(self._executor):
            while True:
                with self.lock:
                    if not self.orders:
                        self.busy = False
                        return
                    pull, order = self.orders.popleft()
                try:
                    self.token.check()
                    context.token.check()
                    order.resolve((self._pull(pull), None))
                except BaseException as exception:
                    order.resolve((None, exception))

    def _pull(self, pull: Callable[[], Any]) -> Any:
        if self._home is None:
            return pull()
        with self._home.visit(None), self._home.tracing():
            return pull()
