"""The open streams of workers, watchers and clients, and what is sent on them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TypeVar

from opmesh_coordinator import contexts
from opmesh_coordinator.membership import (
    AnnounceTask,
    AssignTask,
    Commit,
    MarkLost,
    Membership,
    MembershipAction,
    Supersede,
)
from opmesh_coordinator.message_queue import MessageQueue
from opmesh_coordinator.watchers import Watcher, Watchers
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.base.errors import CancelledError, OpmeshError

T = TypeVar("T")

_SUPERSEDED = "A newer stream of the same caller has taken over from this one."


class Subscribers:
    """The open streams. The cluster's lock guards it, and it only reads the state machines."""

    def __init__(self, members: Membership, attached: contexts.Contexts) -> None:
        self._contexts = attached
        self._stream_ids = itertools.count(1)
        self.workers: dict[int, MessageQueue[pb.RegisterResponse]] = {}
        self.watchers = Watchers(members, attached)
        self.clients: dict[int, MessageQueue[pb.AttachResponse]] = {}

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

    def watch(self, request: pb.WatchRequest) -> Watcher:
        return self.watchers.add(next(self._stream_ids), request)

    def publish(self, action: MembershipAction | contexts.Action) -> None:
        """Sends what the action asks for, if anything."""
        match action:
            case Commit():
                self.watchers.committed(action)
            case AnnounceTask():
                self.watchers.announced(action)
            case MarkLost(task):
                self.watchers.lost(task)
            case AssignTask(stream, task):
                place = pb.RegisterResponse(spare=True, live_contexts=self._contexts.live)
                if task is not None:
                    place.endpoint.CopyFrom(task.endpoint)
                self.workers[stream].put(place)
            case Supersede(stream):
                self.workers.pop(stream).end(CancelledError(_SUPERSEDED))
            case contexts.AnnounceContexts(live, ended):
                news = pb.RegisterResponse(live_contexts=live, ended_contexts=ended)
                for queue in self.workers.values():
                    queue.put(news)
            case contexts.ConfirmAttach(stream):
                self.clients[stream].put(pb.AttachResponse())
            case contexts.EndStream(stream, superseded):
                self.clients.pop(stream).end(CancelledError(_SUPERSEDED) if superseded else None)

    def end_all(self, error: OpmeshError) -> None:
        for queues in (self.workers.values(), self.watchers.queues(), self.clients.values()):
            for queue in queues:
                queue.end(error)


def coalesce_register(batch: list[pb.RegisterResponse]) -> pb.RegisterResponse:
    """Merges the responses that have gathered for a stream into one that means the same."""
    merged = pb.RegisterResponse(
        live_contexts=batch[-1].live_contexts,
        ended_contexts=[id for news in batch for id in news.ended_contexts],
    )
    for news in batch:
        if news.HasField("endpoint"):
            merged.endpoint.CopyFrom(news.endpoint)
        elif news.spare:
            merged.spare = True
    return merged


def coalesce_attach(batch: list[pb.AttachResponse]) -> pb.AttachResponse:
    workers = {worker.incarnation: worker for response in batch for worker in response.summons}
    return pb.AttachResponse(summons=workers.values())
