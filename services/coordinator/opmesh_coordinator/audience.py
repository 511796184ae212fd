"""The open streams of workers, watchers and clients, and what is sent on them."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

from opmesh_coordinator import actions, contexts, describe
from opmesh_coordinator.journal import Journal
from opmesh_coordinator.membership import Membership
from opmesh_coordinator.outbox import Outbox
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.base.errors import CancelledError, OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.membership.task_info import TaskInfo

T = TypeVar("T")

_SUPERSEDED = "A newer stream of the same caller has taken over from this one."
# How many watchers, picked at random, are asked for a sign of life at a time.
_ROLL_CALL = 16
_NUDGE = pb.WatchResponse()


class Audience:
    """The cluster's lock guards it. It only reads the state machines."""

    def __init__(self, members: Membership, attached: contexts.Contexts) -> None:
        self._members, self._contexts = members, attached
        self._epoch, self._journal = random_id(), Journal(members.tasks.values())
        self._stream_ids = itertools.count(1)
        self.workers: dict[int, Outbox[pb.RegisterResponse]] = {}
        #: These hold only polls, roll calls and empty nudges. The rest is added as each is sent.
        self.watchers: dict[int, Outbox[pb.WatchResponse]] = {}
        self._told: dict[int, int] = {}  # The revision that each watcher has been sent.
        self._waiting: dict[int, Outbox[pb.WatchResponse]] = {}  # Those that are up to date.
        self.clients: dict[int, Outbox[pb.AttachResponse]] = {}

    @property
    def revision(self) -> pb.Revision:
        return pb.Revision(epoch=self._epoch, number=self._journal.revision)

    @contextlib.contextmanager
    def opening(self, streams: dict[int, Outbox[T]]) -> Iterator[Outbox[T]]:
        """Adds a stream, which stays unless the block refuses it."""
        stream = next(self._stream_ids)
        streams[stream] = Outbox(stream)
        try:
            yield streams[stream]
        except OpmeshError:
            del streams[stream]
            raise

    def watch(self) -> Outbox[pb.WatchResponse]:
        with self.opening(self.watchers) as outbox:
            outbox.put(_NUDGE)
        return outbox

    def news(self, stream: int, asides: Iterable[pb.WatchResponse]) -> bytes:
        """The serialized response that brings the watcher up to date, with what was put for it."""
        told = self._told.get(stream)
        head = describe.news(self._members, self.revision)
        head.snapshot = told is None
        for aside in asides:
            head.MergeFrom(aside)
        if stream in self.watchers:
            self._told[stream] = self._journal.revision
            self._waiting[stream] = self.watchers[stream]
        return self._journal.since(told) + head.SerializeToString()

    def drop_watcher(self, stream: int) -> None:
        for record in (self.watchers, self._told, self._waiting):
            record.pop(stream, None)

    def poll(self, id: int) -> None:
        _put(self.watchers.values(), pb.WatchResponse(polls=[id]))

    def call_roll(self) -> None:
        asked = random.sample([*self.watchers.values()], min(_ROLL_CALL, len(self.watchers)))
        _put(asked, pb.WatchResponse(roll_call=True))

    def tell(self, action: actions.Action | contexts.Action) -> None:
        """Sends what the action asks for, if anything."""
        match action:
            case actions.Commit(tasks=tasks, removed=removed):
                self._journal.record(tasks, removed)
                if removed:
                    heard = min(self._told.values(), default=self._journal.revision)
                    self._journal.forget_removals(heard)
                _put(self._waiting.values(), _NUDGE)
                self._waiting.clear()
            case actions.Admit(stream, None):
                live = self._contexts.live
                self.workers[stream].put(pb.RegisterResponse(spare=True, live_contexts=live))
            case actions.Admit(stream, TaskInfo(endpoint=endpoint)):
                live = self._contexts.live
                self.workers[stream].put(pb.RegisterResponse(endpoint=endpoint, live_contexts=live))
            case actions.Supersede(stream):
                self.workers.pop(stream).end(CancelledError(_SUPERSEDED))
            case contexts.Announce(live, ended):
                news = pb.RegisterResponse(live_contexts=live, ended_contexts=ended)
                _put(self.workers.values(), news)
            case contexts.Welcome(stream):
                self.clients[stream].put(pb.AttachResponse())
            case contexts.Dismiss(stream, superseded):
                self.clients.pop(stream).end(CancelledError(_SUPERSEDED) if superseded else None)

    def dismiss(self, error: OpmeshError) -> None:
        for streams in (self.workers, self.watchers, self.clients):
            for outbox in streams.values():
                outbox.end(error)


def _put(outboxes: Iterable[Outbox[T]], message: T) -> None:
    for outbox in outboxes:
        outbox.put(message)
