"""The functions that a strategy calls on its replicas' devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from opmesh._functions.reference import Ref
from opmesh._serialization import snapshots
from opmesh._session.ambient import current_body, current_client, home_name
from opmesh._training.replica import drift, sharing
from opmesh._training.replica.messages import Order, Progress, Seat
from opmesh._training.replica.replica import Replica, for_the_others, replica_of
from opmesh_protos.v1.common_pb2 import Error
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.engine.metrics import RecoveryCause


def create(crew: int, point: int | None) -> Ref[Replica]:
    return Ref(current_client().keep(Replica(crew, point), home_name()))


def regroup(crew: int, seat: Seat, wanted: int, cause: RecoveryCause | None) -> int | None:
    """The first replica counts a recovery, so that a sum over the workers has each once."""
    point = replica_of(crew).regroup(seat, wanted)
    if cause is not None and point is not None and seat.rank == 0:
        current_client().engine.metrics.recoveries[cause].inc()
    return point


def execute(function: Callable[..., Any], order: Order, *more: Order) -> Any:
    """The answer to one run, or a list of those to several."""
    replica = replica_of(order.crew)
    if not more:
        return replica.execute(function, order)
    with replica.team.unheard() if replica.team else contextlib.nullcontext():
        return replica.execute_all(function, (order, *more))


def interrupt(device: str, crew: int, key: int, first: int) -> None:
    """Outside the lane. Stops the runs from `first` on, of the team with that key."""
    replica = replica_of(crew, device)
    replica.interrupts[key] = min(first, replica.interrupts.get(key, first))
    if (team := replica.team) is not None and team.seat.key == key:
        replica.interrupts.pop(key, None)
        team.interrupt(first)


def disown(device: str, crew: int, key: int, number: int, collectives: int) -> None:
    """Outside the lane, on a replica that has finished a run for which others are slow."""
    if (team := replica_of(crew, device).team) is not None and team.seat.key == key:
        team.disown(number, collectives)


def disown_latest(device: str, crew: int, key: int) -> None:
    """The same for the last run that it has finished, of several in one call."""
    if (team := replica_of(crew, device).team) is not None and team.seat.key == key:
        team.disown_ended()


def progress(device: str, crew: int) -> Progress | None:
    """Outside the lane."""
    running = replica_of(crew, device).running
    return None if running is None else running.progress()


def halt(device: str, crew: int, number: int, error: bytes) -> None:
    """Outside the lane. Fails the run with that number, if the replica is still in it."""
    replica, cause = replica_of(crew, device), error_codec.from_proto(Error.FromString(error))
    running = replica.running
    if running is not None and running.number == number and not running.halt(cause):
        # Its thread may yet wake up, so nothing that it holds is used again.
        replica.note_raised(running)
        replica.memory.forget_objects(running.thread)
        if running.team.seat.shared:
            running.team.inquest(for_the_others(running.team, cause))
        running.abandon()


def digests(crew: int, values: list[Any], rough: bool) -> drift.Digests:
    """Of all that the client is about to copy from one replica."""
    replica = replica_of(crew)
    assert replica.team is not None
    buffers = replica.team.seat.exact and not replica.memory.drew
    return drift.digests_of(drift.state_of(values, everything=True, buffers=buffers), rough)


def install(crew: int, keys: list[int], data: bytes, items: list[Any]) -> None:
    """A run. With several clients, the objects are those of the first."""
    replica, body = replica_of(crew), current_body.get()
    team, parts = replica.team, (data, items)
    assert team is not None and body is not None
    if team.seat.shared and team.size > 1:
        parts = sharing.share(team, body, 0, None if team.rank else parts, lambda size: None)
    replica.objects.update(zip(keys, snapshots.put_together(parts, local=True), strict=True))


def look_up(crew: int, key: int) -> Any:
    """What a handle unpickles as."""
    objects = replica_of(crew).objects
    if key not in objects:
        raise FailedPreconditionError(
            "This handle's object was never replicated. Replicate it again."
        )
    return objects[key]


def parts_of(value: Any) -> snapshots.Parts:
    """Its tensors are the replica's own, so no run may begin until they have been copied."""
    return snapshots.take_apart(value, "The replicated object")


def nothing() -> None:
    pass
