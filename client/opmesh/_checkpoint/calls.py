"""How a save or a restore runs its parts on other tasks and agrees with other processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from opmesh._functions.calls import Call
from opmesh._functions.serialized import SerializedFunction
from opmesh._session.ambient import current_client, current_executor
from opmesh._session.executor import Executor
from opmesh._session.executor_scope import executor_scope
from opmesh._session.peer import Device
from opmesh._tensor import scope
from opmesh._training.controller.roster import Roster
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import CancelledError, OpmeshError

T = TypeVar("T")

#: A device, a function of this package, and its arguments.
Job = tuple[Device, Callable[..., Any], tuple[Any, ...]]


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Follows the caller's queued work, and keeps out of its scope and its executor."""
    current_executor().wait()
    executor = Executor()
    with scope.entered(None), executor_scope(executor), torch.no_grad():
        try:
            yield
        except Exception:
            executor.clear_error()
            raise
        executor.clear_error()  # Each step has checked its own work. A lost replica is no failure.


def task_of(device: Device) -> str:
    return device.peer.link.peer.task


def is_here(device: Device) -> bool:
    return task_of(device) == current_client().engine.endpoint.task


def on(device: Device, function: Callable[..., T], *args: Any) -> T:
    if is_here(device):
        return function(*args)
    return Call(_shipment(function), args, {}, device).run()  # type: ignore[no-any-return]


def side_by_side(jobs: Sequence[Job]) -> list[Any]:
    """Waits for all. For each, the result is its value or else its OpmeshError."""
    calls: dict[int, Call] = {}
    results: dict[int, Any] = {}
    try:
        # This process's own come last, so that they run while the others do.
        for index, (device, function, args) in sorted(enumerate(jobs), key=_is_own):
            try:
                if is_here(device):
                    results[index] = function(*args)
                else:
                    call = Call(_shipment(function), args, {}, device)
                    with executor_scope(Executor()):  # One's failure must not skip another.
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
            if not call.cancel(CancelledError("It was interrupted.")) and call.settled.error:
                call.take_error()
        raise
    return [results[index] for index in range(len(jobs))]


def together(roster: Roster | None, purpose: str, work: Callable[[], T]) -> list[T]:
    """Has every process of a multi-worker script do its work, and returns their results.

    If it fails in one, it fails in all, so that none waits for ever.
    """
    if roster is None:
        return [work()]
    try:
        value = work()
    except Exception as error:
        told = error if isinstance(error, OpmeshError) else OpmeshError(repr(error))
        with contextlib.suppress(OpmeshError):
            roster.exchange((error_codec.to_proto(told), None), purpose)
        raise
    outcomes = roster.exchange((None, value), purpose)
    for process, (failure, _) in enumerate(outcomes):
        if failure is not None:
            failure.message = f"In process {process}: {failure.message}"
            raise error_codec.from_proto(failure)
    return [value for _, value in outcomes]


def _is_own(numbered: tuple[int, Job]) -> bool:
    return is_here(numbered[1][0])


def _shipment(function: Callable[..., Any]) -> SerializedFunction:
    return SerializedFunction(function, f"a checkpoint's {function.__name__}")
