"""Choosing an executor, and waiting for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opmesh._session.ambient import ambient, current_body, current_executor
from opmesh._session.executor import Executor


@contextlib.contextmanager
def executor_scope(executor: Executor) -> Iterator[Executor]:
    """Makes `executor` this thread's. Leaving the scope does not wait for it."""
    if not isinstance(executor, Executor):
        raise TypeError(f"om.executor_scope takes an om.Executor, not {type(executor).__name__}.")
    body = current_body.get()
    if body is not None and executor not in body.executors:
        executor._horizon = executor._horizon or body.executor._horizon
        body.executors.append(executor)
    outer, ambient.executor = ambient.executor, executor
    try:
        yield executor
    finally:
        ambient.executor = outer


def async_wait() -> None:
    """Waits for the current executor, and raises what has failed and not been reported."""
    current_executor().wait()
