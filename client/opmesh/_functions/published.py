"""Functions that any client may call by name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from opmesh._execution import output
from opmesh._execution.body import BodyContext, current_body
from opmesh._execution.default_device import body_scope
from opmesh._functions.calls import Call
from opmesh._functions.function import Function, remote_call
from opmesh._session.ambient import current_client, home_name
from opmesh._tensor import moves, scope
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import AlreadyExistsError
from opmesh_runtime.base.promise import current_token
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.tensors.trees import tree_map


def publish(name: str, fn: Callable[..., Any], *, device: str | DeviceSpec) -> None:
    """Lets any client call `fn` on that device by name, until this client's context ends.

    Programs that have only the generated stubs call it through `RemoteCall`. It runs in the
    publisher's context, so it can use the variables that it captured. Calls run side by side.

    Raises:
        AlreadyExistsError: The name is taken on that device.
    """
    if not isinstance(name, str) or not name or "::" in name:
        raise ValueError(f"{name!r} cannot be published: use a non-empty string without '::'.")
    if not callable(fn):
        raise TypeError(f"om.publish takes a callable, not a {type(fn).__name__}.")
    body = fn._fn if type(fn) is Function else fn
    with torch.no_grad():
        remote_call(functools.partial(_register, name, body), target=device)


def lookup(name: str, *, device: str | DeviceSpec | None = None) -> Function[Any]:
    """The function that is published on that device, or on the scope's, or NotFoundError."""
    target = scope.scope_or_home() if device is None else scope.resolve(device)
    remote_call(_check, name, target=target.name)
    return _Published(name, target.name)


def published(device: str | DeviceSpec) -> list[str]:
    """The names that are published on a device, in order."""
    return remote_call(_names, target=device)


class _Published(Function[Any]):
    """What `om.lookup` returns: a function that calls a published one by name."""

    def __init__(self, name: str, device: str) -> None:
        super().__init__(functools.partial(_call, name))
        self._name, self._device = name, device

    def __repr__(self) -> str:
        return f"<om.function published as {self._name!r} on {self._device}>"

    def _prepare(self, args: Any, kwargs: dict[str, Any], device: Any = None) -> Call:
        return super()._prepare(args, kwargs, device or scope.resolve(self._device))

    def _finish(self, call: Call) -> Any:
        return call.run_outside_lanes(math.inf)

    def _in_place(self, args: Any, kwargs: dict[str, Any]) -> None:
        return None


# The rest runs on the function's device.


def _register(name: str, fn: Callable[..., Any]) -> None:
    context = current_client().context
    entries, key = context.engine.published, (home_name(), name)
    entry = functools.partial(_serve, context, context.engine.device(home_name()), fn)
    if entries.setdefault(key, entry) is not entry:
        raise AlreadyExistsError(f"{name!r} is already published on {key[0]}. Use another name.")
    context.token.add(lambda _: entries.pop(key, None))


def _names() -> list[str]:
    keys = list(current_client().engine.published)
    return sorted(name for device, name in keys if device == home_name())


def _check(name: str) -> None:
    current_client().engine.find_published(home_name(), name)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return current_client().engine.find_published(home_name(), name)(*args, **kwargs)


def _serve(context: Context, device: Device, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    caller, token = current_body.get(), current_token.get()
    reply_to = (caller.link, caller.request) if caller else ()
    body = BodyContext(context, device, *reply_to)
    if token is not None:
        token.add(body.cancel)

    def plain(value: Any) -> Any:
        """Handles belong to the publisher's context, and mean nothing in the caller's."""
        return moves.bring(value, None) if isinstance(value, torch.Tensor) else value

    with body, body_scope(body):
        try:
            return tree_map(plain, users_code(fn, args, kwargs))
        except BaseException:
            body.unwind()
            raise
        finally:
            output.finish(body)
            body.finish()
            body.launch()
            if token is not None:
                token.remove(body.cancel)
