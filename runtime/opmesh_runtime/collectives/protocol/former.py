"""Makes the formation state machine safe to use from many threads."""

from __future__ import annotations

import threading
from collections.abc import Callable

from opmesh_protos.v1.collective_pb2 import Group, Withdrawal
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base.errors import CancelledError, OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.protocol.formation import Formation, JoinResult


class GroupRegistry:
    """Forms groups: in the coordinator, or in a client that has no cluster. Nothing blocks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the fields below.
        self._formation = Formation(first_id=random_id())
        self._joins: dict[int, Promise[Group]] = {}
        self._closed: OpmeshError | None = None

    def counts(self) -> tuple[int, int]:
        """The groups on record, and the joins that are waiting."""
        with self._lock:
            return self._formation.group_count, self._formation.waiting_count

    def join(self, request: JoinRequest) -> Promise[Group]:
        """Failing the promise does not give up the place. A join with its ticket takes over."""
        promise: Promise[Group] = Promise()
        replaced: list[Promise[Group] | None] = []

        def event() -> list[JoinResult]:
            replaced.append(self._joins.get(request.ticket))
            self._joins[request.ticket] = promise
            return self._formation.join(request)

        self._apply(event)
        for earlier in filter(None, replaced):
            earlier.fail(CancelledError("Another call has taken this join over."))
        if self._closed is not None:
            promise.fail(self._closed)
        return promise

    def leave(self, withdrawal: Withdrawal) -> None:
        self._apply(lambda: self._formation.withdraw(withdrawal))

    def task_lost(self, task: str, incarnation: int) -> None:
        self._apply(lambda: self._formation.task_lost(task, incarnation))

    def namespace_ended(self, namespace: str) -> None:
        self._apply(lambda: self._formation.namespace_ended(namespace))

    def close(self, error: OpmeshError) -> None:
        """Fails the joins that are waiting, and all later ones."""
        with self._lock:
            self._closed = error
            joins, self._joins = self._joins, {}
        for promise in joins.values():
            promise.fail(error)

    def _apply(self, event: Callable[[], list[JoinResult]]) -> None:
        with self._lock:
            if self._closed is not None:
                return
            ended = [(self._joins.pop(ticket), outcome) for ticket, outcome in event()]
        for promise, outcome in ended:
            if isinstance(outcome, OpmeshError):
                promise.fail(outcome)
            else:
                promise.resolve(outcome)
