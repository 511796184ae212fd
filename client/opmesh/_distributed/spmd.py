"""`om.spmd`: it starts the ranks, watches them, and reports the first cause of a failure."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from opmesh._distributed.initializing import note_returned, run_rank
from opmesh._distributed.rank import Counts, World
from opmesh._functions.calls import Call
from opmesh._functions.internal import InternalCalls, ignore
from opmesh._functions.serialized import SerializedFunction, name_of
from opmesh._session.ambient import current_client, executor_scope
from opmesh._session.client import exception_for
from opmesh._session.executor import Executor
from opmesh._session.peer import PeerDevice
from opmesh._tensor import scope
from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import DeviceSpec, short_task
from opmesh_runtime.base.errors import (
    CancelledError,
    FailedPreconditionError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise

T = TypeVar("T")

# How long the others get to return too, before they are told of a rank that has, in seconds.
_NEWS_SECONDS = 0.2
# How long the cause of a failure gets to arrive, when its echo has come first.
_CAUSE_SECONDS = 1.0

_internal_calls = InternalCalls("om.spmd's ")


def spmd(
    fn: Callable[..., T], /, *args: Any, devices: Iterable[str | DeviceSpec] | None = None
) -> list[T]:
    """Runs `fn(*args)` once on each device, with `torch.distributed` initialised, and waits.

    Args:
        fn: Any function.
        *args: Each rank gets a copy of them.
        devices: One for each rank, in order, each on a worker of its own. By default they are the
            GPUs of the job "worker", or else its CPUs. With no cluster, this process is one rank.

    Returns:
        Each rank's result, with its tensors left on the device.

    Example:
        >>> def total():
        ...     x = torch.ones(())
        ...     torch.distributed.all_reduce(x)
        ...     return x.item()
        >>> results = om.spmd(total)
    """
    if not callable(fn):
        raise TypeError(f"om.spmd takes a function first, not a {type(fn).__name__}.")
    chosen = _default_devices() if devices is None else _resolve(devices)
    world = _world_of(chosen)
    function = SerializedFunction(functools.partial(run_rank, fn), name_of(fn), users_code=True)
    grad, calls = torch.is_grad_enabled(), []
    try:
        for device in chosen:
            device.peer.link.drain.objectors[world.id] = lambda: "it is in om.spmd"
        # No gradient flows back, since the ranks' arguments are copies.
        with scope.entered(None), torch.no_grad():
            for number, device in enumerate(chosen):
                calls.append(_RankCall(function, (world, number, grad, args), {}, device))
            with executor_scope(Executor()):
                for call in calls:
                    call.submit()
            return _await_all(world, calls)
    except BaseException:
        for call in calls:
            if not call.cancel(CancelledError(f"{call.name} was cancelled on every rank.")):
                ignore(call)
        raise
    finally:
        for device in chosen:
            device.peer.link.drain.objectors.pop(world.id, None)


class _RankCall(Call):
    concurrent = contained = True


def _await_all(world: World, calls: Sequence[Call]) -> list[Any]:
    results: dict[int, Any] = {}
    returned: dict[int, Counts] = {}
    # How many of those each rank is known to have heard of.
    heard = [0] * len(calls)

    def tell(number: int, news: dict[int, Counts]) -> None:
        with contextlib.suppress(OpmeshError):
            if _internal_calls.run(calls[number].device, note_returned, world.id, news):
                heard[number] = len(news)
                return
        heard[number] = 0  # It has yet to begin, or its own call will say what is wrong.

    while running := [number for number in range(len(calls)) if number not in results]:
        behind = [number for number in running if heard[number] < len(returned)]
        if not _await_any([calls[n] for n in running], _NEWS_SECONDS if returned else math.inf):
            for number in behind:
                heard[number] = len(returned)
                threads.spawn(functools.partial(tell, number, dict(returned)), "opmesh-notify")
        for number in running:
            if (settled := calls[number].settled).done:
                if settled.error is not None:
                    raise _first_cause(calls, number)
                results[number], returned[number] = calls[number].read()
    return [results[number] for number in range(len(calls))]


def _await_any(calls: Sequence[Call], seconds: float) -> bool:
    first: Promise[Any] = Promise()
    for call in calls:
        call.settled.on_done(first.resolve)
    try:
        return first.wait(seconds)
    finally:
        for call in calls:
            call.settled.discard(first.resolve)


def _first_cause(calls: Sequence[Call], first: int) -> BaseException:
    def is_echo(number: int) -> bool:
        error, own = (
            calls[number].settled.error,
            short_task(calls[number].device.peer.link.peer.task),
        )
        of_another = isinstance(error, UnavailableError) and error.task != own
        return error is None or of_another or isinstance(error, CancelledError)

    while True:
        running = [call for call in calls if not call.settled.done]
        causes = [number for number in (first, *range(len(calls))) if not is_echo(number)]
        if causes or not running or not _await_any(running, _CAUSE_SECONDS):
            break
    number = causes[0] if causes else first
    exception = exception_for([calls[number].take_error()])
    exception.add_note(f"It ended rank {number} of {len(calls)}, on {calls[number].device.name}.")
    return exception


def _default_devices() -> list[PeerDevice]:
    client = current_client()
    if (directory := client.engine.directory) is None:
        own = list(client.engine.devices)
        return _resolve(([name for name in own if ":GPU:" in name] or own)[:1])
    directory.refresh()
    tasks = (task for task in client.tasks().values() if task.alive and not task.recalled)
    offered = (name for task in tasks for name in task.devices)
    specs = [spec for spec in map(DeviceSpec.from_string, offered) if spec.job == "worker"]
    kind = "GPU" if any(spec.device_type == "GPU" for spec in specs) else "CPU"
    if not specs:
        raise FailedPreconditionError(
            'om.spmd has found no live task in the job "worker". Call om.wait_for_workers first, '
            "or name the devices."
        )
    return _resolve([spec for spec in specs if spec.device_type == kind])


def _resolve(names: Iterable[str | DeviceSpec]) -> list[PeerDevice]:
    if isinstance(names, str | DeviceSpec) or not isinstance(names, Iterable):
        raise TypeError(f"om.spmd takes a list of devices, not {names!r}.")
    if not (devices := [scope.resolve(name) for name in names]):
        raise ValueError("om.spmd needs at least one device.")
    return devices


def _world_of(devices: Sequence[PeerDevice]) -> World:
    by_process: dict[int, PeerDevice] = {}
    for device in devices:
        device.peer.check()
        if (other := by_process.get(device.peer.link.peer.incarnation)) is not None:
            raise ValueError(
                f"{other.name} and {device.name} share a process, but each rank needs its own, "
                "since PyTorch keeps its process groups and its generators for a whole process. "
                "Start a worker for each device, or name one device of each worker."
            )
        by_process[device.peer.link.peer.incarnation] = device
    return World(random_id(), tuple(device.name for device in devices), tuple(by_process))
