"""Makes the agreement state machine safe to use from many threads, and carries out its actions."""

from __future__ import annotations

import threading
from collections.abc import Callable

from opmesh_protos.v1.collective_pb2 import Announcement, CollectiveAnswer, Retirement, Withdrawal
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.protocol.agreement import (
    Action,
    Agreement,
    AgreementResponse,
    RetirementNotice,
)


class Leader:
    """Nothing blocks."""

    def __init__(self, notify: Callable[[RetirementNotice], None]) -> None:
        self._notify = notify
        self._lock = threading.Lock()  # Guards the fields below.
        self._agreement = Agreement(first_id=random_id())
        self._responses: dict[int, Promise[CollectiveAnswer]] = {}
        self._closed: CollectiveAnswer | None = None

    def announce(self, announcement: Announcement) -> Promise[CollectiveAnswer]:
        response: Promise[CollectiveAnswer] = Promise()

        def event() -> list[Action]:
            if self._responses.setdefault(announcement.ticket, response) is response:
                return self._agreement.announce(announcement)
            response.fail(InvalidArgumentError(f"Ticket {announcement.ticket} is already in use."))
            return []

        self._apply(event)
        if self._closed is not None:
            response.resolve(self._closed)
        return response

    def withdraw(self, withdrawal: Withdrawal) -> None:
        self._apply(lambda: self._agreement.withdraw(withdrawal))

    def retire(self, retirement: Retirement) -> None:
        self._apply(lambda: self._agreement.retire(retirement))

    def release(self, communicator: int) -> None:
        self._apply(lambda: self._agreement.release(communicator))

    def task_lost(self, task: str, incarnation: int, reason: str) -> None:
        self._apply(lambda: self._agreement.task_lost(task, incarnation, reason))

    def close(self, error: OpmeshError) -> None:
        answer = CollectiveAnswer(error=error_codec.to_proto(error))
        with self._lock:
            self._closed = answer
            responses, self._responses = self._responses, {}
        for response in responses.values():
            response.resolve(answer)

    def _apply(self, event: Callable[[], list[Action]]) -> None:
        with self._lock:
            if self._closed is not None:
                return
            actions = event()
            answered = [
                (self._responses.pop(ticket), action.answer)
                for action in actions
                if isinstance(action, AgreementResponse)
                for ticket in action.tickets
            ]
        # Notices first, so that a member which a fault wakes already knows of it.
        for action in actions:
            if isinstance(action, RetirementNotice):
                self._notify(action)
        for response, answer in answered:
            response.resolve(answer)
