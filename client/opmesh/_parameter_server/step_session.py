"""One call's use of the working copies on its device."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from opmesh._execution.body import BodyContext
from opmesh._functions.reference import Ref
from opmesh._parameter_server import server_calls
from opmesh._parameter_server.exactly_once import AttemptToken, applied_once
from opmesh._parameter_server.messages import ShardUpdate, StateAddress, WriteId
from opmesh._parameter_server.skeleton import Skeleton
from opmesh._parameter_server.working_copy import ScheduledWriteOrder, WorkingCopy, WriteOrder
from opmesh._session.ambient import current_body, current_client, home_name
from opmesh._session.call_context import current_replica, end_any_trial
from opmesh._training.protocol.messages import StepRequest
from opmesh._training.replica import copies, results
from opmesh._training.replica.context import ReplicaContext
from opmesh._training.replica.replica import Replica, replica_of
from opmesh._training.replica.run_context import RunContext
from opmesh._training.replica.state_index import StateIndex
from opmesh._training.replica.step import arguments_of
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.engine.metrics import RecoveryCause

# Each call, and each replica's lane, touches only its own entry.
_sessions: weakref.WeakKeyDictionary[BodyContext, StepSession] = weakref.WeakKeyDictionary()
#: The first run since each replica's gradients were last synchronized, where a replay would begin.
_oldest: weakref.WeakKeyDictionary[Replica, int] = weakref.WeakKeyDictionary()


class CachedCopy(NamedTuple):
    """A working copy, in the form in which a replica finds its parameters and shares it."""

    objects: list[Any]
    copy: WorkingCopy
    #: The strategy's variables that the objects hold.
    variables: dict[StateAddress, Any]

    def _opmesh_reduce(self, pickler: Any) -> Any:
        """A new replica needs only the gradients. The servers have the rest."""
        tensors = self.copy.assembled.tensors
        gradients = {slot: t.grad for slot, t in tensors.items() if t.grad is not None}
        return _build, (self.copy.skeleton, self.variables, gradients)


class StepSession:
    """The call's thread owns it. Handles join it as the function and its arguments are loaded."""

    def __init__(self, controller: int, cache: dict[int, Any]) -> None:
        self.controller, self.cache = controller, cache
        self.used: dict[int, CachedCopy] = {}

    def use(self, address: StateAddress) -> CachedCopy:
        if address.id not in self.used:
            kept: CachedCopy | None = self.cache.get(address.id)
            if kept is None or not self._is_usable(kept):
                request = server_calls.ServerRequest(
                    address.servers[0], address.id, server_calls.skeleton_of
                )
                (skeleton,) = server_calls.call_servers([request])
                kept = _build(skeleton, {held: self.use(held) for held in skeleton.variables}, {})
            self.used[address.id] = kept
        return self.used[address.id]

    @contextlib.contextmanager
    def working(self, write_order: WriteOrder) -> Iterator[None]:
        """Pulls, and pushes what the block has changed unless it raises."""
        copies = [kept.copy for kept in self.used.values()]
        try:
            pulls = [(copy, request) for copy in copies for request in copy.begin(write_order)]
            answers = server_calls.call_servers([request for _, request in pulls])
            for (copy, _), delta in zip(pulls, answers, strict=True):
                copy.take(delta)
            for copy in copies if write_order.attempt else ():
                copy.watch()
            yield
            blank = write_order.take()
            for copy in copies:
                copy.finish(blank)
        finally:
            for copy in copies:
                copy.write_order = None

    def _is_usable(self, kept: CachedCopy) -> bool:
        """A cancelled call that will not stop may still own it, or a variable that it holds."""
        _, copy, variables = kept
        return copy.write_order is None and all(
            self.use(a) is held for a, held in variables.items()
        )


def current_session(controller: int, cache: dict[int, Any] | None = None) -> StepSession:
    """That of the calling function, which begins with `cache`, or else with a replica's objects."""
    body = current_body.get()
    found = None if body is None else _sessions.get(body)
    if found is None:
        found = StepSession(controller, replica_of(controller).objects if cache is None else cache)
        assert body is not None
        _sessions[body] = found
    if found.controller != controller:
        raise FailedPreconditionError(
            "A replicated object can be used only by the strategy that made it, or its scheduler."
        )
    return found


def cache_of_this_call() -> dict[int, Any] | None:
    body = current_body.get()
    found = None if body is None else _sessions.get(body)
    return None if found is None else found.cache


def look_up(controller: int, address: StateAddress, index: int) -> Any:
    """What a handle unpickles as."""
    return current_session(controller).use(address).objects[index]


def execute_run(
    controller: int, function: Callable[..., Any], number: int, /, *args: Any, **kwargs: Any
) -> Any:
    """The function of a `strategy.run`. Its `number` is never reused, unlike a failed run's own."""
    replica, context, session = (
        replica_of(controller),
        current_replica.get(),
        current_session(controller),
    )
    assert isinstance(context, RunContext)
    step = context.step
    if context.trial is not None:
        return step.call(context, function, args, kwargs)
    replica.objects.update(session.used)
    step.given = step.objects = [each for kept in session.used.values() for each in kept.objects]
    # A server takes one replica's changes for those of all.
    context.compares = True
    if context.follows_a_synchronized_run:
        _oldest[replica] = number
    with session.working(RunWriteOrder(context, number, _oldest[replica])):
        step.prepare(context, StateIndex(replica.objects), None)
        result = step.call(context, function, args, kwargs)
        context.finish()  # It brings the buffers into step, which must come before they are pushed.
    return result


vars(execute_run)["_opmesh_served"] = True


def _build(
    skeleton: Skeleton,
    variables: dict[StateAddress, CachedCopy],
    gradients: dict[int, torch.Tensor],
) -> CachedCopy:
    with torch.inference_mode(False):
        copy = WorkingCopy(skeleton, lambda address: variables[address].objects[0])
    for slot, gradient in gradients.items():
        copy.assembled.tensors[slot].grad = gradient
    return CachedCopy(copy.assembled.objects, copy, variables)


class WorkerCache(dict[int, Any]):
    """Working copies and resources, by id. The scheduler makes one call at a time on it."""


class _FailedResource(NamedTuple):
    reason: str


class CacheKey(NamedTuple):
    """It is loaded ahead of a function, so that the handles which that captures find the desk."""

    scheduler: int
    controller: int

    def __reduce__(self) -> Any:
        return _open_session, tuple(self)


#: By scheduler and device. Each is kept alive by its client's `Ref`.
_caches: weakref.WeakValueDictionary[tuple[int, str], WorkerCache] = weakref.WeakValueDictionary()


def create_cache(scheduler: int) -> Ref[WorkerCache]:
    cache = _caches[scheduler, home_name()] = WorkerCache()
    return Ref(current_client().keep(cache, home_name()))


def execute_scheduled(
    name: CacheKey,
    function: Callable[..., Any],
    order: StepRequest,
    attempt: AttemptToken,
    alive: Collection[int],
    resource: int | None,
    retry_cause: RecoveryCause | None,
) -> tuple[bytes, list[Any]]:
    """Keeps the result as that `resource`, if one is given. It drops all that is not `alive`."""
    if retry_cause is not None:
        current_client().engine.metrics.recoveries[retry_cause].inc()
    session = _session_for(name)
    cache = session.cache
    for key in cache.keys() - alive:
        del cache[key]
    try:
        args, kwargs = arguments_of(order)
        cache.update(session.used)
        with session.working(ScheduledWriteOrder(attempt)), applied_once(attempt):
            objects = [kept.objects for kept in session.used.values()]
            with copies.guarded(order, (function, args, kwargs), objects):
                result = users_code(function, args, kwargs)
            if resource is not None:
                cache[resource], result = result, None
            packed = results.pack(result, order.signature)
            body = current_body.get()
            assert body is not None
            body.finish()
    except Exception as exception:
        if resource is not None:
            cache[resource] = _FailedResource(repr(exception))
        raise
    return packed


def look_up_resource(scheduler: int, key: int) -> Any:
    """What a per-worker resource unpickles as."""
    cache = _caches.get((scheduler, home_name()))
    if cache is None or cache_of_this_call() is not cache:
        raise FailedPreconditionError(
            "A per-worker resource can be used only in a function of the scheduler that made it."
        )
    resource = cache.get(key, _FailedResource("it was cancelled"))
    if isinstance(resource, _FailedResource):
        raise FailedPreconditionError(
            f"This per-worker resource could not be made on {home_name()}: {resource.reason}. "
            "Call scheduler.per_worker again."
        )
    return resource


def _open_session(scheduler: int, controller: int) -> CacheKey:
    name = CacheKey(scheduler, controller)
    _session_for(name)
    return name


def _session_for(name: CacheKey) -> StepSession:
    return current_session(name.controller, _caches[name.scheduler, home_name()])


class RunWriteOrder(WriteOrder):
    """Every replica makes each of a run's writes, and a server applies the first that comes.

    So nothing after the gradients' averaging needs another replica, and the loss of one cannot
    stop an update half-way.
    """

    def __init__(self, context: RunContext, run: int, oldest: int) -> None:
        self.generation = context.group.assignment.key
        self._context, self._run, self._oldest = context, run, oldest
        self._writes = 0

    def now(self) -> WriteId:
        return WriteId(self._run, self._writes)

    def take(self) -> ShardUpdate:
        end_any_trial()
        group = self._context.group
        if group.size > 1 and not group.count:
            # A write lets the servers forget earlier runs, so all must have finished those.
            ReplicaContext(self._context).all_reduce(torch.zeros((), device="cpu"))
        write_id = self.now()
        self._writes += 1
        return ShardUpdate(write_id, self._oldest)
