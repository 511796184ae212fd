"""The client's side of a scheduled function: its record, its future, and an attempt at it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, Literal, TypeVar, cast

from torch.optim import Optimizer

from opmesh._execution.exceptions import pickle_exception
from opmesh._functions.calls import Call
from opmesh._functions.future import Future, identity
from opmesh._functions.internal import InternalCalls
from opmesh._functions.reference import Ref
from opmesh._parameter_server import server_calls, step_session
from opmesh._parameter_server.exactly_once import AttemptToken
from opmesh._parameter_server.module_snapshots import snapshots_in
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session import client
from opmesh._session.peer import PeerDevice
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.controller import TrainingController
from opmesh._training.controller.per_replica import (
    PerReplica,
    ReplicaLayout,
    ReplicaValue,
    Scattered,
)
from opmesh._training.replica import results
from opmesh_runtime.base import clock, error_codec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import CancelToken, Promise, current_token
from opmesh_runtime.engine.metrics import RecoveryCause

T = TypeVar("T")
_calls = InternalCalls("a scheduler's ")


class ScheduledCall:
    """A scheduled function, with what a `Future` needs of a `Call`.

    Its dispatcher's lock guards it.
    """

    device = SimpleNamespace(name="any worker")  # For the messages of its future.

    def __init__(
        self,
        arguments: RunArguments,
        on_cancel: Callable[[ScheduledCall], object],
        resource: int | None = None,
    ) -> None:
        self.name = arguments.function.name
        #: None once it has ended.
        self.arguments: RunArguments | None = arguments
        #: The id of the per-worker resource that it makes, if it makes one.
        self.resource = resource
        #: How many failures its dispatcher had seen when it was started.
        self.failures_seen = 0
        #: How many of its attempts ended in the crash of their process, and in a worker's loss.
        self.crashes = self.losses = 0
        #: Why it is being run again, if it is.
        self.retry_cause: RecoveryCause | None = None
        #: The token of its latest attempt.
        self.attempt: AttemptToken | None = None
        #: While an attempt is on its worker: its call, once it has one, and since when. The
        #: attempt's thread sets it.
        self.running: tuple[Call | None, float] | None = None
        #: How far the attempt's stall has been dealt with.
        self.stall: Literal["reported", "ended"] | None = None
        #: Whether its future has given its outcome to the user.
        self.was_read = False
        self.token = CancelToken()
        self.settled: Promise[tuple[bytes, list[Any]]] = Promise()
        self._on_cancel = on_cancel

    @property
    def ready(self) -> bool:
        """Whether the futures among its arguments are done."""
        given = self.arguments.per_replica if self.arguments else ()
        return all(each._future.done() for each in given if isinstance(each, _PendingFuture))

    def fail(self, error: OpmeshError) -> bool:
        self.arguments = None
        return self.settled.fail(error)

    def exception(self) -> BaseException:
        assert self.settled.error is not None
        return client.exception_for([error_codec.to_proto(self.settled.error)])

    def read(self) -> Any:
        self.was_read = True
        if self.settled.value is None:
            raise self.exception()
        return results.unpack(*self.settled.value)

    def cancel_with(self, manager: CancelToken) -> None:
        """Has the call cancelled when the token is. It needs no lock."""
        manager.add(self.cancel)
        self.settled.on_done(lambda _: manager.remove(self.cancel))

    def cancel(self, error: OpmeshError) -> bool:
        if not self.fail(error):
            return False
        self.token.cancel(error)
        self._on_cancel(self)
        return True


class ScheduledFuture(Future[T]):
    """The result of `scheduler.schedule`. Its tensors are local, so it outlives its worker."""

    def __init__(self, call: ScheduledCall, on_interrupt: Callable[[], object]) -> None:
        super().__init__(cast(Call, call))
        self._on_interrupt = on_interrupt

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        except KeyboardInterrupt:
            if not self.done():
                self._on_interrupt()
            raise

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        if getattr(pickler, "for_a_run", False) and not self.done():
            return pickler.handle(_PendingFuture(self))
        return identity, (self.result(),)


class _PendingFuture(PerReplica):
    """A future among a function's arguments, which is waited for only when that is to start."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def _await(self) -> None:
        self._future.result()

    def _parts(self) -> list[ReplicaValue]:
        return [ReplicaValue(self._future.result())]

    def _scatter(self, layout: ReplicaLayout) -> Scattered:
        return Scattered([self._future.result()] * len(layout.devices))


#: A packed result, whose tensors have all been brought here, or an error.
AttemptResult = tuple[bytes, list[Any]] | OpmeshError


class SchedulerWorker:
    """One incarnation of a worker. The dispatcher's lock guards all but `attempt`."""

    def __init__(
        self, device: PeerDevice, key: step_session.CacheKey, controller: TrainingController | None
    ) -> None:
        self.id, self.device = random_id(), device
        self.call: ScheduledCall | None = None
        #: The resources that it has been asked to make.
        self.resources: set[int] = set()
        self._key, self._controller = key, controller
        # Its call's thread owns these two.
        self._cache: Ref[step_session.WorkerCache] | None = None
        self._modules: set[int] = set()  # The snapshots that are in the cache.

    @property
    def lost(self) -> bool:
        """Only the link decides this: an error that names another task says nothing of it."""
        return self.device.peer.link.error is not None

    @property
    def available(self) -> bool:
        """Whether it is neither lost nor leaving."""
        return self.device.peer.unavailable is None

    def attempt(
        self, call: ScheduledCall, arguments: RunArguments, alive: Collection[int]
    ) -> AttemptResult:
        """Runs the call once, on a thread of its own. It raises nothing."""
        try:
            if self._controller is not None:
                self._controller.drain()  # Not under the call's token, lest that stop a recovery.
            for argument in arguments.per_replica:
                argument._await()
            current_token.set(call.token)
            call.running = None, clock.now()
            return self._run(call, arguments, alive)
        except BaseException as exception:
            return _as_error(exception, call)

    def _run(
        self, call: ScheduledCall, arguments: RunArguments, alive: Collection[int]
    ) -> AttemptResult:
        if self._cache is None:
            self._cache = _calls.run(self.device, step_session.create_cache, self._key.scheduler)
        alive = self._send_modules(arguments, alive)
        layout = ReplicaLayout((self.device.name,), 0, 1)
        (request,) = arguments.requests(self._key.controller, 0, layout)
        # In a plain queue a function may train its own copy of a model. Only an optimizer of the
        # client's shows that the updates were meant to last.
        if self._controller is None and not any(
            isinstance(each, Optimizer) for each in arguments.stateful
        ):
            request = request._replace(has_copies=False)
        with arguments.modes():
            args = (request, call.attempt, alive, call.resource, call.retry_cause)
            sent = Call(arguments.function, args, {}, self.device)
            call.running = sent, clock.now()
            try:
                packed = sent.run_outside_lanes(math.inf)
            except BaseException:
                if sent.settled.error is None:
                    raise
                return error_codec.from_proto(sent.take_error())
        return server_calls.bring(*packed)

    def _send_modules(self, arguments: RunArguments, alive: Collection[int]) -> set[int]:
        """Sends those of the call's that the worker lacks. Returns all that it is to keep."""
        needed = snapshots_in(arguments)
        kept = {*alive, *(each.id for each in needed)}
        self._modules &= kept
        for each in needed:
            if each.id not in self._modules:
                parts = (self._key.scheduler, each.id, each.data, each.tensors)
                _calls.run(self.device, step_session.store_module, *parts)
                self._modules.add(each.id)
        return kept


def _as_error(exception: BaseException, call: ScheduledCall) -> OpmeshError:
    """An error that is raised again as the exception's own class, and holds no frames."""
    if isinstance(exception, OpmeshError):
        return error_codec.fresh(exception)
    error = error_codec.to_proto(OpmeshError(f"{call.name} could not be started: {exception!r}"))
    error.pickled_exception = pickle_exception(exception)
    return error_codec.from_proto(error)
