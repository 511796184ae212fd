"""What the calling code is inside of: a client, a function's body, a scope and an executor."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from opmesh._session import process
from opmesh._session.call_context import current_body
from opmesh._session.client import Client
from opmesh._session.executor import Executor
from opmesh._session.peer import PeerDevice
from opmesh_runtime.base.device_spec import LOCAL_TASK, DeviceSpec
from opmesh_runtime.compat.dispatch import current_graph_task_id

LOCAL_HOST = f"{LOCAL_TASK}/device:CPU:0"


class Scope:
    """One entry into `om.device`. Immutable."""

    __slots__ = ("graph_task", "spec")

    def __init__(self, spec: DeviceSpec) -> None:
        self.spec = spec
        #: The backward pass in which it was entered, or -1.
        self.graph_task = current_graph_task_id()

    def device(self) -> PeerDevice:
        return current_client().resolve(self.spec)


class ParallelScope(Protocol):
    """What other modules need of the `ParallelDevice` that has been entered."""

    @property
    def components(self) -> list[str]: ...

    def unpack(self, x: Any) -> list[Any]: ...

    def _each(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class _Ambient(threading.local):
    """The scopes of one thread. PyTorch keeps the dispatch mode of a scope by thread too."""

    scope: Scope | None = None
    #: Set while the innermost scope is a `ParallelDevice`. `scope` is then None.
    parallel: ParallelScope | None = None
    executor: Executor | None = None


ambient = _Ambient()


def current_client() -> Client:
    body = current_body.get()
    return process.client() if body is None else body.client


def current_executor() -> Executor:
    executor = ambient.executor
    if executor is None:
        executor = ambient.executor = Executor()
    return executor


def home_name() -> str:
    """The device on which plain tensors are."""
    body = current_body.get()
    return LOCAL_HOST if body is None else body.home


def _leave_all() -> None:
    """A forked child, such as a DataLoader's, has none of its parent's threads or links."""
    ambient.scope = ambient.parallel = ambient.executor = None
    current_body.set(None)


os.register_at_fork(after_in_child=_leave_all)


@contextlib.contextmanager
def executor_scope(executor: Executor) -> Iterator[Executor]:
    """Makes `executor` this thread's. Leaving the scope does not wait for it."""
    if not isinstance(executor, Executor):
        raise TypeError(f"om.executor_scope takes an om.Executor, not {type(executor).__name__}.")
    body = current_body.get()
    if body is not None and executor not in body.executors:
        executor._wait_limit = executor._wait_limit or body.executor._wait_limit
        body.executors.append(executor)
    outer, ambient.executor = ambient.executor, executor
    try:
        yield executor
    finally:
        ambient.executor = outer


def async_wait() -> None:
    """Waits for the current executor, and raises what has failed and not been reported."""
    current_executor().wait()
