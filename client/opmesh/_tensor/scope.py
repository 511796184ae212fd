"""Device scopes: `om.device`, and the dispatch mode that shows a scope its ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from opmesh._session.ambient import Scope as Scope
from opmesh._session.ambient import ambient, current_client, home_name
from opmesh._session.peer import PeerDevice
from opmesh._tensor import dispatch
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.compat.dispatch import DispatchMode, current_graph_task_id, dispatch_modes


def current_scope() -> Scope | None:
    """A backward pass runs where its forward pass did, so it ignores the scope around it."""
    scope = ambient.scope
    return scope if scope is not None and scope.graph_task == current_graph_task_id() else None


def in_backward() -> bool:
    return current_graph_task_id() != -1


class ScopeMode(DispatchMode):
    """The mode that shows a device scope the ops with no remote input, such as factories."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.dispatch(func, args, kwargs or {})


def entered(scope: Scope | None) -> contextlib.AbstractContextManager[None]:
    return _NoScope() if scope is None else _entered(scope)


class _NoScope:
    """Every step enters a dozen of these, and a generator would take three times as long."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer = ambient.scope, ambient.parallel
        ambient.scope = ambient.parallel = None

    def __exit__(self, *exception: object) -> None:
        ambient.scope, ambient.parallel = self._outer


@contextlib.contextmanager
def _entered(scope: Scope) -> Iterator[None]:
    outer = ambient.scope, ambient.parallel
    needs_mode = ScopeMode not in map(type, dispatch_modes())
    try:
        ambient.scope, ambient.parallel = scope, None
        with ScopeMode() if needs_mode else contextlib.nullcontext():
            yield
    finally:
        ambient.scope, ambient.parallel = outer


def at(device: PeerDevice) -> contextlib.AbstractContextManager[None]:
    return entered(Scope(DeviceSpec.from_string(device.name)))


class device(contextlib.ContextDecorator):
    """A scope whose ops run on the named device.

    Nested scopes merge field by field, and `None` clears them.

    Example:
        >>> with om.device("/job:worker/task:0"):
        ...     x = torch.ones(2, 2)
    """

    def __init__(self, name: str | DeviceSpec | None) -> None:
        self._spec = None if name is None else as_spec(name)

    def __repr__(self) -> str:
        return f"om.device({None if self._spec is None else str(self._spec)!r})"

    def __enter__(self) -> None:
        spec, outer = self._spec, current_scope()
        if spec is not None and outer is not None:
            spec = outer.spec.merge(spec)
        push(entered(None if spec is None else Scope(spec)))

    def __exit__(self, *exception: object) -> None:
        pop()


def push(inside: contextlib.AbstractContextManager[None]) -> None:
    """Keeps open scopes with the thread, so that one object can be entered anywhere, and again."""
    inside.__enter__()
    vars(ambient).setdefault("open_scopes", []).append(inside)


def pop() -> None:
    vars(ambient)["open_scopes"].pop().__exit__(None, None, None)


def as_spec(name: str | DeviceSpec | torch.device) -> DeviceSpec:
    if isinstance(name, DeviceSpec):
        return name
    return DeviceSpec.from_string(str(name) if isinstance(name, torch.device) else name)


def resolve(name: str | DeviceSpec) -> PeerDevice:
    """A device that is named in full, or as one of this task's. The scope plays no part."""
    return current_client().resolve(as_spec(name))


def scope_or_home() -> PeerDevice:
    active = current_scope()
    return active.device() if active else resolve(home_name())
