"""Cancel tokens, which end the waits of the work that they cover."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError


class CancelToken:
    """A flag that is set at most once, with the error that the covered work then raises."""

    __slots__ = ("_callbacks", "_lock", "error")

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the two fields below.
        self._callbacks: dict[Callable[[OpmeshError], object], None] = {}
        self.error: OpmeshError | None = None

    def cancel(self, error: OpmeshError) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.error = error
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks:
            callback(error)

    def check(self) -> None:
        if self.error is not None:
            raise error_codec.fresh(self.error)

    def add(self, callback: Callable[[OpmeshError], object]) -> None:
        """Calls back on cancellation, or now if that has happened. It must not block."""
        with self._lock:
            if self.error is None:
                self._callbacks[callback] = None
                return
        callback(self.error)

    def remove(self, callback: Callable[[OpmeshError], object]) -> None:
        with self._lock:
            self._callbacks.pop(callback, None)


#: Covers what the current thread is doing. Every `Promise.wait` obeys it.
current_token: ContextVar[CancelToken | None] = ContextVar("opmesh_cancel_token", default=None)


def check_cancelled() -> None:
    if (token := current_token.get()) is not None:
        token.check()


@contextlib.contextmanager
def on_cancel(
    token: CancelToken | None, callback: Callable[[OpmeshError], object]
) -> Iterator[None]:
    """A scope in which cancelling the token, if there is one, calls back."""
    try:
        if token is not None:
            token.add(callback)
        yield
    finally:
        if token is not None:
            token.remove(callback)
