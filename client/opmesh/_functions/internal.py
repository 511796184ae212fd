"""Calls of opmesh's own functions on devices, and the remote objects that they work on."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from opmesh._execution import modes
from opmesh._functions.calls import Call
from opmesh._functions.serialized import SerializedFunction
from opmesh._session.ambient import current_client, executor_scope, home_name
from opmesh._session.executor import Executor
from opmesh._session.peer import Handle, PeerDevice
from opmesh._tensor import scope
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import CancelledError, OpmeshError

T = TypeVar("T")

#: A device, a function, and its arguments.
CallSpec = tuple[PeerDevice, Callable[..., Any], tuple[Any, ...]]


class InternalCalls:
    """How one part of opmesh calls its own functions on devices.

    Each function is pickled once and kept, so it must be defined at the top of a module.

    Args:
        label: What errors and traces put before a function's name, such as "a checkpoint's ".
        users_code: Whether the functions run the user's code, which has the caller's settings.
    """

    def __init__(self, label: str, users_code: bool = False) -> None:
        self._users_code = users_code

        @functools.cache
        def serialized(function: Callable[..., Any]) -> SerializedFunction:
            name = label + function.__name__.lstrip("_")
            return SerializedFunction(function, name, users_code=users_code)

        #: Gives a function in the form that a `Call` takes, for a caller that builds its own.
        self.serialized = serialized

    def run(
        self,
        device: PeerDevice,
        function: Callable[..., T],
        *args: Any,
        timeout: float = math.inf,
        on_unread: Callable[[T], object] | None = None,
    ) -> T:
        """Calls the function outside the lanes, so that it waits behind no executor's work.

        The caller's device scope and gradient mode do not apply to the call.

        Args:
            timeout: After this many seconds, the call is cancelled with DeadlineExceededError.
            on_unread: Takes a result that arrived only after the caller was cancelled.
        """
        with torch.no_grad(), modes.settings_only(self._users_code).recalled(), scope.entered(None):
            call = Call(self.serialized(function), args, {}, device)
            call.on_unread = on_unread
            return call.run_outside_lanes(timeout)  # type: ignore[no-any-return]

    def notify(self, device: PeerDevice, function: Callable[..., Any], *args: Any) -> None:
        """Does `run` on another thread, and returns at once. A failure is ignored."""

        def send() -> None:
            with contextlib.suppress(OpmeshError):
                self.run(device, function, *args)

        threads.spawn(send, "opmesh-notify")

    def run_in_lane(self, device: PeerDevice, function: Callable[..., T], *args: Any) -> T:
        """Calls the function after the current executor's work on that device.

        A device of this process needs no call, so there the function runs directly.
        """
        if is_local(device):
            return function(*args)
        return Call(self.serialized(function), args, {}, device).run()  # type: ignore[no-any-return]

    def run_all(self, specs: Sequence[CallSpec]) -> list[Any]:
        """Makes the calls concurrently, and returns each one's value or else its OpmeshError."""
        calls: dict[int, Call] = {}
        results: dict[int, Any] = {}
        try:
            # The local functions come last, so that they run while the others do.
            for index in sorted(range(len(specs)), key=lambda index: is_local(specs[index][0])):
                device, function, args = specs[index]
                try:
                    if is_local(device):
                        results[index] = function(*args)
                    else:
                        call = Call(self.serialized(function), args, {}, device)
                        call.contained = True
                        with executor_scope(Executor()):  # One failure must not skip the rest.
                            call.submit()
                        calls[index] = call
                except OpmeshError as error:
                    results[index] = error
            for index, call in calls.items():
                call.settled.wait()
                try:
                    results[index] = call.read()
                except OpmeshError as error:
                    results[index] = error
        except BaseException:
            for call in calls.values():
                if not call.cancel(CancelledError(f"{call.name} was interrupted.")):
                    ignore(call)
            raise
        return [results[index] for index in range(len(specs))]


class ReplicaCall(Call):
    """A call that runs beside its executor's calls on other devices, and survives Ctrl-C.

    Its maker stores it before submitting it, so that Ctrl-C cannot lose its result.
    """

    concurrent = contained = True
    cancelled_if_interrupted = False  # A cancellation could tear an optimizer's step.


def result_or_error(call: Call | common_pb2.Error) -> Any:
    """Waits for the call's result, or else returns its `Error`, which then counts as reported."""
    if isinstance(call, common_pb2.Error):
        return call
    call.settled.wait()
    return call.read() if call.settled.error is None else call.take_error()


def ignore(call: Call | common_pb2.Error) -> None:
    """Says that nobody will read the call's result, so that its failure is not reported."""
    if isinstance(call, Call):
        call.settled.on_done(lambda settled: call.take_error() if settled.error else None)


def keep(value: object, replaceable: bool = False) -> Handle:
    """Makes a remote object of a value in this process. It lives as long as its handles.

    Unlike a `Ref`, the handle orders no calls, so the members of a collective can share it. One
    that is not `replaceable` keeps a submitted job from giving up its worker.
    """
    return current_client().keep(value, home_name(), replaceable)


def find(handle: Handle) -> Any:
    """The value of a remote object that is in this process."""
    handle.device.peer.check()
    return handle.device.peer.client.context.table.objects[handle.id].value


def is_local(device: PeerDevice) -> bool:
    """Whether the device belongs to the engine that is running the caller."""
    peer = device.peer
    return peer.link.peer.incarnation == peer.client.engine.endpoint.incarnation


def is_lost(device: PeerDevice) -> bool:
    return device.peer.link.error is not None
