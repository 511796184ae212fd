"""The functions that a strategy calls on its replicas' devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from opmesh._functions.reference import Ref
from opmesh._serialization import pickling
from opmesh._session.ambient import current_body, current_client, home_name
from opmesh._training.protocol.messages import RankAssignment, StepRequest, StepStatus
from opmesh._training.replica import drift, state_transfer
from opmesh._training.replica.replica import Replica, for_the_others, replica_of
from opmesh_protos.v1.common_pb2 import Error
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.engine.metrics import RecoveryCause


def create(controller: int, point: int | None) -> Ref[Replica]:
    return Ref(current_client().keep(Replica(controller, point), home_name()))


def reconfigure(
    controller: int, assignment: RankAssignment, wanted: int, cause: RecoveryCause | None
) -> int | None:
    """The first replica counts a recovery, so that a sum over the workers has each once."""
    point = replica_of(controller).reconfigure(assignment, wanted)
    if cause is not None and point is not None and assignment.rank == 0:
        current_client().engine.metrics.recoveries[cause].inc()
    return point


def execute(function: Callable[..., Any], request: StepRequest, *more: StepRequest) -> Any:
    """The answer to one run, or a list of those to several."""
    replica = replica_of(request.controller)
    if not more:
        return replica.execute(function, request)
    with replica.group.unheard() if replica.group else contextlib.nullcontext():
        return replica.execute_all(function, (request, *more))


def interrupt(device: str, controller: int, key: int, first: int) -> None:
    """Outside the lane. Stops the runs from `first` on, of the group with that key."""
    replica = replica_of(controller, device)
    replica.interrupts[key] = min(first, replica.interrupts.get(key, first))
    if (group := replica.group) is not None and group.assignment.key == key:
        replica.interrupts.pop(key, None)
        group.interrupt(first)


def fail_extra_collectives(
    device: str, controller: int, key: int, number: int, collectives: int
) -> None:
    """Outside the lane, on a replica that has finished a run for which others are slow."""
    if (group := replica_of(controller, device).group) is not None and group.assignment.key == key:
        group.fail_extra_collectives(number, collectives)


def fail_extra_collectives_latest(device: str, controller: int, key: int) -> None:
    """The same for the last run that it has finished, of several in one call."""
    if (group := replica_of(controller, device).group) is not None and group.assignment.key == key:
        group.fail_extra_collectives_ended()


def progress(device: str, controller: int) -> StepStatus | None:
    """Outside the lane."""
    running = replica_of(controller, device).running
    return None if running is None else running.progress()


def halt(device: str, controller: int, number: int, error: bytes) -> None:
    """Outside the lane. Fails the run with that number, if the replica is still in it."""
    replica, cause = replica_of(controller, device), error_codec.from_proto(Error.FromString(error))
    running = replica.running
    if running is not None and running.number == number and not running.halt(cause):
        # Its thread may yet wake up, so nothing that it holds is used again.
        replica.note_raised(running)
        replica.cache.forget_objects(running.thread)
        if running.group.assignment.shared:
            running.group.exchange_errors(for_the_others(running.group, cause))
        running.abandon()


def digests(controller: int, values: list[Any], rough: bool) -> drift.Digests:
    """Of all that the client is about to copy from one replica."""
    replica = replica_of(controller)
    assert replica.group is not None
    buffers = replica.group.assignment.exact and not replica.cache.drew
    return drift.digests_of(drift.state_of(values, everything=True, buffers=buffers), rough)


def install(controller: int, keys: list[int], data: bytes, items: list[Any]) -> None:
    """A run. With several clients, the objects are those of the first."""
    replica, body = replica_of(controller), current_body.get()
    group, parts = replica.group, (data, items)
    assert group is not None and body is not None
    if group.assignment.shared and group.size > 1:
        parts = state_transfer.share(
            group, body, 0, None if group.rank else parts, lambda size: None
        )
    replica.objects.update(zip(keys, pickling.put_together(parts, local=True), strict=True))


def look_up(controller: int, key: int) -> Any:
    """What a handle unpickles as."""
    objects = replica_of(controller).objects
    if key not in objects:
        raise FailedPreconditionError(
            "This handle's object was never replicated. Replicate it again."
        )
    return objects[key]


def parts_of(value: Any) -> pickling.Parts:
    """Its tensors are the replica's own, so no run may begin until they have been copied."""
    return pickling.take_apart(value, "The replicated object")


def nothing() -> None:
    pass
