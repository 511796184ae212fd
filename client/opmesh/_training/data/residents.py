"""Objects that stay on a device, and calls on them that wait behind no other work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from opmesh._functions import internal
from opmesh._session.ambient import current_client, home_name
from opmesh._session.handle import Handle
from opmesh._session.peer import PeerDevice

T = TypeVar("T")
_calls = internal.InternalCalls("the input's ", users_code=True)


def keep(value: object) -> Handle:
    """Unlike a `Ref`, the handle orders no calls, so a collective's members can share it."""
    return current_client().keep(value, home_name())


def find(handle: Handle) -> Any:
    """The object, which must be in this process."""
    handle.device.peer.check()
    return handle.device.peer.client.context.table.objects[handle.id].value


def is_here(handle: Handle) -> bool:
    peer = handle.device.peer
    return peer.link.peer.incarnation == peer.client.engine.endpoint.incarnation


def is_lost(device: PeerDevice) -> bool:
    return device.peer.link.error is not None


def call(device: PeerDevice, function: Callable[..., T], *args: Any) -> T:
    """`function` is one of opmesh's own."""
    return _calls.run(device, function, *args)
