"""The functions that a training controller calls on its replicas' devices."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from opmesh._deferred.replay import DeferredTensor
from opmesh._execution.body import present_body
from opmesh._functions.function import ManagerToken
from opmesh._functions.reference import Ref
from opmesh._serialization import pickling
from opmesh._session.ambient import current_client, home_name
from opmesh._training.protocol.messages import RankAssignment, StepDone, StepRequest, StepStatus
from opmesh._training.replica import drift
from opmesh._training.replica.current import current_replica
from opmesh._training.replica.replica import Replica, replica_of
from opmesh._training.replica.replica_group import ReplicaGroup
from opmesh._training.replica.state import ReplicaState
from opmesh_protos.v1.common_pb2 import Error
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.base.promise import CancelToken, current_token
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.engine.metrics import RecoveryCause

_lock = threading.Lock()  # Guards the two below.
#: What stands here for each of the clients' managers, by its key.
_tokens: weakref.WeakValueDictionary[int, ManagerToken] = weakref.WeakValueDictionary()
#: Those that have been cancelled are kept for the runs that are still queued.
_cancelled: weakref.WeakKeyDictionary[Context, set[ManagerToken]] = weakref.WeakKeyDictionary()


def create(controller: int, step: int | None, state: Callable[..., ReplicaState]) -> Ref[Replica]:
    return Ref(
        current_client().keep(Replica(controller, step, state), home_name(), replaceable=True)
    )


def reconfigure(
    controller: int, assignment: RankAssignment, committed: int, cause: RecoveryCause | None
) -> int | None:
    """The first replica counts a recovery, so that a sum over the workers has each once."""
    step = replica_of(controller).reconfigure(assignment, committed)
    if cause is not None and step is not None and assignment.rank == 0:
        current_client().engine.metrics.recoveries[cause].inc()
    return step


def execute(function: Callable[..., Any], request: StepRequest, *more: StepRequest) -> Any:
    """The answer to one run, or a list of those to several."""
    replica, call = replica_of(request.controller), present_body().call
    assert call is not None
    if more:
        answers = replica.execute_all(function, (request, *more))
        call.routine = all(isinstance(answer, StepDone) for answer in answers)
        return answers
    answer = replica.execute(function, request)
    call.routine = isinstance(answer, StepDone)
    return answer


def interrupt(device: str, controller: int, key: int, first: int) -> None:
    """Outside the lane. Stops the runs from `first` on, of the group with that key."""
    replica = replica_of(controller, device)
    replica.interrupts[key] = min(first, replica.interrupts.get(key, first))
    if (group := replica.group) is not None and group.assignment.key == key:
        replica.interrupts.pop(key, None)
        group.interrupt(first)


def fail_extra_collectives(device: str, controller: int, key: int) -> None:
    """Outside the lane, when a run is slow to end on some replicas."""
    if (group := replica_of(controller, device).group) is not None and group.assignment.key == key:
        group.fail_extra_collectives()


def status(device: str, controller: int) -> StepStatus | None:
    """Outside the lane."""
    running = replica_of(controller, device).running
    return None if running is None else running.status()


def abort(device: str, controller: int, number: int, error: bytes) -> None:
    """Outside the lane. Fails the run with that number, if the replica is still in it."""
    replica_of(controller, device).abort(number, error_codec.from_proto(Error.FromString(error)))


def digests(controller: int, values: list[Any], rough: bool) -> drift.Digests:
    """Of all that the client is about to copy from one replica."""
    replica = replica_of(controller)
    assert replica.group is not None
    buffers = replica.group.assignment.exact and not replica.cache.drew
    return drift.digests_of(drift.state_of(values, everything=True, buffers=buffers), rough)


def install(controller: int, keys: list[int], data: bytes, items: list[Any]) -> None:
    """A run, which adds replicated objects."""
    replica = replica_of(controller)
    assert replica.group is not None
    adopt = replica.group.device.adopt
    items = [adopt(item.compute()) if isinstance(item, DeferredTensor) else item for item in items]
    replica.state.install(replica.group, keys, (data, items))


def look_up(controller: int, key: int) -> Any:
    """What a handle unpickles as."""
    replica = replica_of(controller)
    objects, replica.index = replica.state.objects, None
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


def exchange(assignment: RankAssignment, number: int, data: bytes) -> list[bytes]:
    """How the processes of a multi-worker script give each other a value, outside any run."""
    body = present_body()
    group = ReplicaGroup(assignment, body)
    group.begin(number, body.era)
    return group.gather_bytes(data)


def run_under(keys: list[int], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a step that the `CancellationManager`s with those keys cover.

    It is not torn from its thread as an ordinary call is, which could stop an optimizer half-way.
    It raises where it waits for opmesh, or before it begins, and so fails like any other step.
    """
    if (run := current_replica.get()) is not None and run.step.request.concluded:
        keys = []
    own = CancelToken()
    covering = [*map(_token_of, keys), *filter(None, [current_token.get()])]
    for token in covering:
        token.add(own.cancel)
    outer = current_token.set(own)
    try:
        own.check()
        return users_code(function, args, kwargs)
    finally:
        current_token.reset(outer)
        for token in covering:
            token.remove(own.cancel)


def cancel(key: int) -> None:
    """Outside the lane."""
    token = _token_of(key)
    with _lock:
        _cancelled.setdefault(current_client().context, set()).add(token)
    token.end()


def _token_of(key: int) -> ManagerToken:
    with _lock:
        return _tokens.setdefault(key, ManagerToken())
