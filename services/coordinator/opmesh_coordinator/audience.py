"""The open streams of workers, watchers and clients, and what is sent on them."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

from opmesh_coordinator import actions, contexts, describe
from opmesh_coordinator.journal import TaskChangeLog
from opmesh_coordinator.membership import Membership
from opmesh_coordinator.outbox import MessageQueue
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.base.errors import CancelledError, OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.membership.task_info import TaskInfo

T = TypeVar("T")

_SUPERSEDED = "A newer stream of the same caller has taken over from this one."
# How many watchers, picked at random, are asked for a sign of life at a time.
_ROLL_CALL = 16
_WAKE_UP = pb.WatchResponse()


class Subscribers:
    """The cluster's lock guards it. It only reads the state machines."""

    def __init__(self, members: Membership, attached: contexts.Contexts) -> None:
        self._members, self._contexts = members, attached
        self._epoch, self._changes = random_id(), TaskChangeLog(members.tasks.values())
        self._stream_ids = itertools.count(1)
        self.workers: dict[int, MessageQueue[pb.RegisterResponse]] = {}
        #: These hold only polls, roll calls and empty nudges. The rest is added as each is sent.
        self.watchers: dict[int, MessageQueue[pb.WatchResponse]] = {}
        self._told: dict[int, int] = {}  # The revision that each watcher has been sent.
        self._waiting: dict[int, MessageQueue[pb.WatchResponse]] = {}  # Those that are up to date.
        self.clients: dict[int, MessageQueue[pb.AttachResponse]] = {}

    @property
    def revision(self) -> pb.Revision:
        return pb.Revision(epoch=self._epoch, number=self._changes.revision)

    @contextlib.contextmanager
    def opening(self, streams: dict[int, MessageQueue[T]]) -> Iterator[MessageQueue[T]]:
        """Adds a stream, which stays unless the block refuses it."""
        stream = next(self._stream_ids)
        streams[stream] = MessageQueue(stream)
        try:
            yield streams[stream]
        except OpmeshError:
            del streams[stream]
            raise

    def watch(self) -> MessageQueue[pb.WatchResponse]:
        with self.opening(self.watchers) as queue:
            queue.put(_WAKE_UP)
        return queue

    def watch_response(self, stream: int, extras: Iterable[pb.WatchResponse]) -> bytes:
        """The serialized response that brings the watcher up to date, with what was put for it."""
        told = self._told.get(stream)
        head = describe.watch_header(self._members, self.revision)
        head.snapshot = told is None
        for extra in extras:
            head.MergeFrom(extra)
        if stream in self.watchers:
            self._told[stream] = self._changes.revision
            self._waiting[stream] = self.watchers[stream]
        return self._changes.since(told) + head.SerializeToString()

    def drop_watcher(self, stream: int) -> None:
        for record in (self.watchers, self._told, self._waiting):
            record.pop(stream, None)

    def poll(self, id: int) -> None:
        _put(self.watchers.values(), pb.WatchResponse(polls=[id]))

    def roll_call(self) -> None:
        asked = random.sample([*self.watchers.values()], min(_ROLL_CALL, len(self.watchers)))
        _put(asked, pb.WatchResponse(roll_call=True))

    def publish(self, action: actions.Action | contexts.Action) -> None:
        """Sends what the action asks for, if anything."""
        match action:
            case actions.Commit(tasks=tasks, removed=removed):
                self._changes.record(tasks, removed)
                if removed:
                    heard = min(self._told.values(), default=self._changes.revision)
                    self._changes.forget_removals(heard)
                _put(self._waiting.values(), _WAKE_UP)
                self._waiting.clear()
            case actions.AssignTask(stream, None):
                live = self._contexts.live
                self.workers[stream].put(pb.RegisterResponse(spare=True, live_contexts=live))
            case actions.AssignTask(stream, TaskInfo(endpoint=endpoint)):
                live = self._contexts.live
                self.workers[stream].put(pb.RegisterResponse(endpoint=endpoint, live_contexts=live))
            case actions.Supersede(stream):
                self.workers.pop(stream).end(CancelledError(_SUPERSEDED))
            case contexts.AnnounceContexts(live, ended):
                news = pb.RegisterResponse(live_contexts=live, ended_contexts=ended)
                _put(self.workers.values(), news)
            case contexts.ConfirmAttach(stream):
                self.clients[stream].put(pb.AttachResponse())
            case contexts.EndStream(stream, superseded):
                self.clients.pop(stream).end(CancelledError(_SUPERSEDED) if superseded else None)

    def end_all(self, error: OpmeshError) -> None:
        for streams in (self.workers, self.watchers, self.clients):
            for queue in streams.values():
                queue.end(error)


def _put(queues: Iterable[MessageQueue[T]], message: T) -> None:
    for queue in queues:
        queue.put(message)
