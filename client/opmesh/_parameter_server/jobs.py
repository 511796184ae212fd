"""A scheduled function, as the client keeps it, and its future."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast

from opmesh._functions.calls import Call
from opmesh._functions.future import Future
from opmesh._parameter_server.receipts import Ticket
from opmesh._serialization.pickling import Packer
from opmesh._session import raising
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.per_replica import (
    PerReplica,
    ReplicaLayout,
    ReplicaValue,
    Scattered,
)
from opmesh._training.replica import results
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.cancellation import CancelToken
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.engine.metrics import RecoveryCause

T = TypeVar("T")


class _Place(NamedTuple):
    name: str


class Job:
    """Its dispatcher's lock guards it. It has what a `Future` needs of a call."""

    device = _Place("any worker")

    def __init__(
        self,
        arguments: RunArguments,
        on_cancel: Callable[[Job], object],
        resource: int | None = None,
    ) -> None:
        self.name = arguments.shipment.name
        #: None once it has ended.
        self.arguments: RunArguments | None = arguments
        #: The id of the per-worker resource that it makes, if it makes one.
        self.resource = resource
        #: How many failures had been met when it was started.
        self.era = 0
        #: How many workers in a row were lost while they had it.
        self.strikes = 0
        #: Why it is being run again, if it is.
        self.again: RecoveryCause | None = None
        #: That of its latest attempt.
        self.ticket: Ticket | None = None
        #: While an attempt is on its worker: its call, once it has one, and since when. The
        #: attempt's thread sets it.
        self.running: tuple[Call | None, float] | None = None
        #: How far the attempt's stall has been dealt with.
        self.stall: Literal["reported", "ended"] | None = None
        #: Whether its future has given its outcome to the user.
        self.read_out = False
        self.token = CancelToken()
        self.settled: Promise[tuple[bytes, list[Any]]] = Promise()
        self._on_cancel = on_cancel

    @property
    def ready(self) -> bool:
        """Whether the futures among its arguments are done."""
        given = self.arguments.per_replica if self.arguments else ()
        return all(each._future.done() for each in given if isinstance(each, _Awaited))

    def fail(self, error: OpmeshError) -> bool:
        self.arguments = None
        return self.settled.fail(error)

    def exception(self) -> BaseException:
        assert self.settled.error is not None
        return raising.exception_for([error_codec.to_proto(self.settled.error)])

    def read(self) -> Any:
        self.read_out = True
        if self.settled.value is None:
            raise self.exception()
        return results.unpack(*self.settled.value)

    def obey(self, manager: CancelToken) -> None:
        """Is cancelled with it. It needs no lock."""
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

    def __init__(self, job: Job, on_interrupt: Callable[[], object]) -> None:
        super().__init__(cast(Call, job))
        self._on_interrupt = on_interrupt

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        except KeyboardInterrupt:
            if not self.done():
                self._on_interrupt()
            raise

    def _opmesh_reduce(self, packer: Packer) -> Any:
        if getattr(packer, "for_a_run", False) and not self.done():
            return packer.handle(_Awaited(self))
        return _same, (self.result(),)


class _Awaited(PerReplica):
    """A future among a function's arguments, which is waited for only when that is to start."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def _await(self) -> None:
        self._future.result()

    def _parts(self) -> list[ReplicaValue]:
        return [ReplicaValue(self._future.result())]

    def _scatter(self, places: ReplicaLayout) -> Scattered:
        return Scattered([self._future.result()] * len(places.devices))


def _same(value: T) -> T:
    return value
