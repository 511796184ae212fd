"""What a scheduler keeps on one worker, and how its functions run there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from opmesh._functions.reference import Ref
from opmesh._parameter_server import visit
from opmesh._parameter_server.assignments import applied_once
from opmesh._parameter_server.receipts import Ticket
from opmesh._parameter_server.turns import ScheduledTurns
from opmesh._session.ambient import current_body, current_client, home_name
from opmesh._training.protocol.messages import StepRequest
from opmesh._training.replica import copies, results
from opmesh._training.replica.step import arguments_of
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.engine.metrics import RecoveryCause


class Desk(dict[int, Any]):
    """Working copies and resources, by id. The scheduler makes one call at a time on it."""


class _Unmade(NamedTuple):
    reason: str


class DeskName(NamedTuple):
    """It is loaded ahead of a function, so that the handles which that captures find the desk."""

    scheduler: int
    controller: int

    def __reduce__(self) -> Any:
        return _sit_down, tuple(self)


#: By scheduler and device. Each is kept alive by its client's `Ref`.
_desks: weakref.WeakValueDictionary[tuple[int, str], Desk] = weakref.WeakValueDictionary()


def create(scheduler: int) -> Ref[Desk]:
    desk = _desks[scheduler, home_name()] = Desk()
    return Ref(current_client().keep(desk, home_name()))


def execute(
    name: DeskName,
    function: Callable[..., Any],
    order: StepRequest,
    ticket: Ticket,
    alive: Collection[int],
    resource: int | None,
    again: RecoveryCause | None,
) -> tuple[bytes, list[Any]]:
    """Keeps the result as that `resource`, if one is given. It drops all that is not `alive`."""
    if again is not None:
        current_client().engine.metrics.recoveries[again].inc()
    current = _visit(name)
    desk = current.kept
    for key in desk.keys() - alive:
        del desk[key]
    try:
        args, kwargs = arguments_of(order)
        desk.update(current.used)
        with current.working(ScheduledTurns(ticket)), applied_once(ticket):
            objects = [kept.objects for kept in current.used.values()]
            with copies.guarded(order, (function, args, kwargs), objects):
                result = users_code(function, args, kwargs)
            if resource is not None:
                desk[resource], result = result, None
            packed = results.pack(result, order.signature)
            body = current_body.get()
            assert body is not None
            body.finish()
    except Exception as exception:
        if resource is not None:
            desk[resource] = _Unmade(repr(exception))
        raise
    return packed


def look_up(scheduler: int, key: int) -> Any:
    """What a per-worker resource unpickles as."""
    desk = _desks.get((scheduler, home_name()))
    if desk is None or visit.kept_by_this_call() is not desk:
        raise FailedPreconditionError(
            "A per-worker resource can be used only in a function of the scheduler that made it."
        )
    resource = desk.get(key, _Unmade("it was cancelled"))
    if isinstance(resource, _Unmade):
        raise FailedPreconditionError(
            f"This per-worker resource could not be made on {home_name()}: {resource.reason}. "
            "Call scheduler.per_worker again."
        )
    return resource


def _sit_down(scheduler: int, controller: int) -> DeskName:
    name = DeskName(scheduler, controller)
    _visit(name)
    return name


def _visit(name: DeskName) -> visit.Visit:
    return visit.visit(name.controller, _desks[name.scheduler, home_name()])
