"""Passes announcements up a group's tree, and the leader's answers down."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opmesh_protos.v1 import worker_pb2
from opmesh_protos.v1.collective_pb2 import (
    Announcement,
    CollectiveAnswer,
    CollectiveControl,
    Withdrawal,
)
from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.base.promise import Promise, failed
from opmesh_runtime.collectives.control.process import Caller, LocalProcess
from opmesh_runtime.collectives.protocol.aggregation import Aggregation, Forward, Hold
from opmesh_runtime.collectives.protocol.topology import Place
from opmesh_runtime.transport.link import Link

#: How long announcements wait for the rest of their branch, in seconds.
HOLD_SECONDS = 0.05


@dataclass
class _Upward:
    """An announcement that goes, or has gone, to the parent."""

    parent: Endpoint
    #: Resolves once it is no longer held.
    sent: Promise[None] = field(default_factory=Promise)
    #: What has carried it, until a withdrawal has followed. Only the first counts.
    link: Link | None = None


class Relay:
    """The shell around `Aggregation`. Any thread may use it, and no method blocks."""

    def __init__(self, caller: Caller, process: LocalProcess) -> None:
        self._caller = caller
        # Guards the fields below. Sending under it keeps a withdrawal behind its announcement.
        self._lock = threading.Lock()
        self._aggregation = Aggregation(functools.partial(next, process.tickets))
        self._responses: dict[int, Promise[CollectiveAnswer]] = {}
        self._upward: dict[int, _Upward] = {}  # By their own tickets.

    def announce(self, announcement: Announcement, place: Place) -> Promise[CollectiveAnswer]:
        response: Promise[CollectiveAnswer] = Promise()
        with self._lock:
            if self._responses.setdefault(announcement.ticket, response) is not response:
                return failed(InvalidArgumentError(f"Ticket {announcement.ticket} is in use."))
            actions = self._aggregation.announce(announcement, place.members)
            ticket = self._aggregation.sent_as(announcement.ticket)
            assert ticket is not None
            if ticket not in self._upward:
                self._upward[ticket] = _Upward(place.ancestors[0])
            sent = self._perform(actions)
        self._await(sent)
        return response

    def withdraw(self, withdrawal: Withdrawal) -> bool:
        """False if it has no such announcement."""
        with self._lock:
            if (ticket := self._aggregation.sent_as(withdrawal.ticket)) is None:
                return False
            sent = self._perform(self._aggregation.release(ticket))
            link, self._upward[ticket].link = self._upward[ticket].link, None
            if link is not None:
                item = worker_pb2.Item(collective_control=CollectiveControl(withdrawal=withdrawal))
                item.collective_control.withdrawal.ticket = ticket
                link.send(item, flush=True)
        self._await(sent)
        return True

    def _perform(self, actions: Iterable[Forward | Hold]) -> list[tuple[int, Promise[Any]]]:
        sent: list[tuple[int, Promise[Any]]] = []
        for action in actions:
            if isinstance(action, Hold):
                hold = functools.partial(self._hold, action.ticket, self._upward[action.ticket])
                threads.spawn(hold, "opmesh-relay", may_wait=True)
                continue
            ticket, item = action.announcement.ticket, worker_pb2.Item()
            upward = self._upward[ticket]
            upward.sent.resolve(None)
            item.collective_control.announcement.CopyFrom(action.announcement)
            try:
                link = upward.link = self._caller.link_to(upward.parent)
                sent.append((ticket, link.request(item, flush=None)))
            except OpmeshError as error:
                sent.append((ticket, failed(error)))
        return sent

    def _await(self, sent: list[tuple[int, Promise[Any]]]) -> None:
        for ticket, reply in sent:
            if (link := self._upward[ticket].link) is not None:
                link.outbox.write_now()
            reply.on_done(functools.partial(self._answered, ticket))

    def _hold(self, ticket: int, upward: _Upward) -> None:
        if not upward.sent.wait(HOLD_SECONDS):
            with self._lock:
                sent = self._perform(self._aggregation.release(ticket))
            self._await(sent)

    def _answered(self, ticket: int, reply: Promise[Any]) -> None:
        with self._lock:
            del self._upward[ticket]
            responses = [self._responses.pop(each) for each in self._aggregation.answered(ticket)]
        for response in responses:
            response.follow(reply, lambda answer: answer.message.collective)
