"""`om.place` and `om.create`: Python objects that live on a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opmesh._functions import internal
from opmesh._functions.calls import Call
from opmesh._functions.reference import ClassWatcher, Ref
from opmesh._functions.serialized import SerializedFunction, name_of
from opmesh._serialization import pickling
from opmesh._tensor import scope
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.engine.invocation import users_code

T = TypeVar("T")


def place(obj: T, device: str | DeviceSpec) -> Ref[T]:
    """Copies any Python object to a device, keeps it there, and returns a reference to it."""
    return _make(SerializedFunction(_keep, "om.place"), (obj,), device)


def create(factory: Callable[..., T], *args: Any, device: str | DeviceSpec) -> Ref[T]:
    """Builds `factory(*args)` on a device and keeps it there, so it need not be picklable."""
    if not callable(factory):
        raise TypeError(
            f"om.create takes a class or a function to call, not a {type(factory).__name__}. For "
            "an object that exists, use om.place."
        )
    serialized = SerializedFunction(_create, f"om.create({name_of(factory)})", users_code=True)
    return _make(serialized, (factory, *args), device)


def fetch_object(ref: Ref[T]) -> T:
    with torch.no_grad():
        parts = Call(SerializedFunction(_take_apart, "om.fetch"), (ref,), {}).run()
    return pickling.put_together(parts, local=True)  # type: ignore[no-any-return]


def _make(maker: SerializedFunction, args: Any, device: str | DeviceSpec) -> Ref[Any]:
    call, watcher = Call(maker, args, {}, scope.resolve(device)), ClassWatcher()
    watcher.add(args)
    reference: Ref[Any] = call.run()
    reference._class_watcher = watcher
    return reference


def _keep(value: T) -> Ref[T]:
    return Ref(internal.keep(value))


def _create(factory: Callable[..., T], *args: Any) -> Ref[T]:
    return _keep(users_code(factory, args, {}))


def _take_apart(value: Any) -> pickling.Parts:
    """Copies the tensors while the call holds the object, so that they are of one moment."""
    return pickling.freeze(pickling.take_apart(value, "The object"))
