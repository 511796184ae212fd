"""Who watches which tasks, and what each has yet to be told.

A join wakes only the watchers of that task and of all tasks. An exit also wakes those of its
namespace, and the loss of a worker wakes every one. A change costs nothing for a watcher that is
awake already, so a burst costs little more than the few messages that carry it.
"""

from __future__ import annotations

import bisect
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opmesh_coordinator.contexts import Contexts
from opmesh_coordinator.membership import AnnounceTask, Commit, Membership
from opmesh_coordinator.message_queue import MessageQueue
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.membership.view import Interest, TaskInfo, filters_to_proto, namespace_of

# How many watchers, picked at random, are asked for a sign of life at a time.
_ROLL_CALL = 16
# How many losses a watcher can fall behind by, and how many a new one is told of.
_LOSSES_KEPT, _LOSSES_AT_FIRST = 16384, 256


class _Audience(NamedTuple):
    """The narrow watchers of one namespace or, with none, all of them."""

    namespace: str = ""


_EVERYONE = _Audience()

#: What wakes watchers: a task's name, a worker's process, a loss, or None for any task.
_Topic = str | int | _Audience | None


@dataclass(eq=False)
class Watcher:
    #: It holds only polls, roll calls and empty wake-ups. The rest is added as each is sent.
    queue: MessageQueue[pb.WatchResponse]
    id: int
    interest: Interest
    #: The revisions after which it lacks losses and exits. None if it has heard none in this epoch.
    since: tuple[int | None, int | None]
    #: The revision that this stream has been sent.
    told: int | None = None
    #: What it sleeps on. It has none while a response is due.
    topics: Sequence[_Topic] = ()


class Watchers:
    """The open watches. The cluster's lock guards it, and it only reads the state machines."""

    def __init__(self, members: Membership, contexts: Contexts) -> None:
        self._members, self._contexts, self._filters = members, contexts, members.head.filters
        self._epoch, self._changes = random_id(), TaskChangeLog(members.tasks.values())
        # Apart, so that no number of exits pushes a worker's loss out.
        self._losses, self._exits = _LossLog(), _LossLog()
        self._by_stream: dict[int, Watcher] = {}
        self._by_id: dict[int, Watcher] = {}
        self._asleep: dict[_Topic, set[Watcher]] = {}
        self._removals = 0  # Since the log last forgot some.
        for task in members.tasks.values():
            if not task.alive:
                self.lost(task)

    def __len__(self) -> int:
        return len(self._by_stream)

    def queues(self) -> Iterator[MessageQueue[pb.WatchResponse]]:
        return (watcher.queue for watcher in self._by_stream.values())

    def add(self, stream: int, request: pb.WatchRequest) -> Watcher:
        since = self._number_of(request.since), self._number_of(request.exits_since)
        watcher = Watcher(MessageQueue(stream), request.id, Interest.of(request), since)
        self._by_stream[stream] = self._by_id[watcher.id] = watcher
        watcher.queue.put(pb.WatchResponse())
        return watcher

    def drop(self, stream: int) -> None:
        if (watcher := self._by_stream.pop(stream, None)) is None:
            return
        if self._by_id.get(watcher.id) is watcher:
            del self._by_id[watcher.id]
        self._file(watcher, ())

    def revision(self, watch: int = 0) -> pb.Revision:
        """The present one, which the watch with that id is then sure to be sent."""
        watcher = self._by_id.get(watch) if watch else None
        if watcher is not None and watcher.told != self._changes.revision:
            self._wake([watcher])
        return pb.Revision(epoch=self._epoch, number=self._changes.revision)

    def response(self, watcher: Watcher, extras: Iterable[pb.WatchResponse]) -> bytes:
        """The serialized response that brings the watcher up to date, with what was put for it."""
        head = pb.WatchResponse(
            revision=self.revision(),
            snapshot=watcher.told is None,
            recovering=self._members.recovering,
            version=self._members.head.version,
            device_filters=filters_to_proto(self._members.head.filters),
        )
        for extra in extras:
            head.MergeFrom(extra)
        names, process, _, _ = watcher.interest
        topics: list[_Topic] = [None]
        if names is None:
            pieces = self._changes.since(watcher.told)
        else:
            own, topics = self._members.task_of(process), [*names, process, _EVERYONE]
            pieces = self._changes.of(names | {own.name} if own else names, watcher.told)
            # Exits first, since a worker has none after its loss.
            if (audience := self._audience_of(watcher)) is not None:
                pieces += self._exits.since(audience, watcher.since[1])
                topics.append(audience)
            pieces += self._losses.since(_EVERYONE, watcher.since[0])
        watcher.told = now = self._changes.revision
        watcher.since = now, now
        if watcher.queue.stream in self._by_stream:
            self._file(watcher, topics)
        return b"".join([*pieces, head.SerializeToString()])

    def poll(self, id: int) -> None:
        for queue in self.queues():
            queue.put(pb.WatchResponse(polls=[id]))

    def roll_call(self) -> None:
        for queue in random.sample(list(self.queues()), min(_ROLL_CALL, len(self))):
            queue.put(pb.WatchResponse(roll_call=True))

    def committed(self, commit: Commit) -> None:
        self._record(commit.tasks, commit.removed)
        self._removals += len(commit.removed)
        if self._removals > len(self):  # It takes a look at every watcher.
            told = (each.told for each in self._by_stream.values() if each.told is not None)
            self._changes.forget_removals(min(told, default=self._changes.revision))
            self._removals = 0
        # One with no task ends the coordinator's recovery.
        if commit.head.filters != self._filters or not (commit.tasks or commit.removed):
            self._filters = commit.head.filters
            self._wake(self._by_stream.values())

    def announced(self, news: AnnounceTask) -> None:
        self._record([news.task], ())
        contexts = {process.context for process, _ in news.ended}
        for exits in news.task.exits:
            if exits.context in contexts:
                audience = _Audience(namespace_of(exits.context, exits.namespace))
                loss = pb.Task(endpoint=news.task.endpoint, alive=True, exits=[exits.to_proto()])
                self._exits.add(audience, self._changes.revision, loss)
                for watcher in list(self._asleep.get(audience, ())):
                    if self._audience_of(watcher) is None:
                        self._file(watcher, [each for each in watcher.topics if each != audience])
                self._wake(self._asleep.get(audience, ()))

    def lost(self, task: TaskInfo) -> None:
        """It follows the commit that has lost the task."""
        loss = pb.Task(endpoint=task.endpoint, reason=task.reason)
        self._losses.add(_EVERYONE, self._changes.revision, loss)
        self._wake(self._asleep.get(_EVERYONE, ()))

    def _number_of(self, revision: pb.Revision) -> int | None:
        return revision.number if revision.epoch == self._epoch else None

    def _audience_of(self, watcher: Watcher) -> _Audience | None:
        """The processes of a context that has ended need not hear of each other's going."""
        _, _, context, namespace = watcher.interest
        if not context or context in self._contexts.ended:
            return None
        return _Audience(namespace_of(context, namespace))

    def _record(self, tasks: Sequence[TaskInfo], removed: Iterable[str]) -> None:
        self._changes.record(tasks, removed)
        for topic in (None, *removed, *(key for t in tasks for key in (t.name, t.process))):
            self._wake(self._asleep.get(topic, ()))

    def _wake(self, watchers: Iterable[Watcher]) -> None:
        for watcher in list(watchers):
            if watcher.topics:
                self._file(watcher, ())
                watcher.queue.put(pb.WatchResponse())

    def _file(self, watcher: Watcher, topics: Sequence[_Topic]) -> None:
        for topic in watcher.topics:
            self._asleep[topic].remove(watcher)
            if not self._asleep[topic]:
                del self._asleep[topic]
        watcher.topics = topics
        for topic in topics:
            self._asleep.setdefault(topic, set()).add(watcher)


class _LossLog:
    """The latest losses, by who is to hear of them. Each is serialized once however many do."""

    def __init__(self) -> None:
        # The revisions and the pieces of each audience, and that of each loss. All oldest first.
        self._by_audience: dict[_Audience, tuple[list[int], list[bytes]]] = {}
        self._order: deque[_Audience] = deque()

    def add(self, audience: _Audience, revision: int, loss: pb.Task) -> None:
        revisions, pieces = self._by_audience.setdefault(audience, ([], []))
        revisions.append(revision)
        pieces.append(pb.WatchResponse(losses=[loss]).SerializeToString())
        self._order.append(audience)
        if len(self._order) > _LOSSES_KEPT:
            revisions, pieces = self._by_audience[oldest := self._order.popleft()]
            del revisions[0], pieces[0]
            if not pieces:
                del self._by_audience[oldest]

    def since(self, audience: _Audience, revision: int | None) -> list[bytes]:
        revisions, pieces = self._by_audience.get(audience, ([], []))
        return pieces[
            -_LOSSES_AT_FIRST if revision is None else bisect.bisect(revisions, revision) :
        ]


class TaskChangeLog:
    """The latest change of each task, serialized once however many watch.

    Its pieces are `WatchResponse`s, which merge when they are joined.
    """

    def __init__(self, tasks: Iterable[TaskInfo]) -> None:
        #: How many changes it has recorded.
        self.revision = 0
        # The latest change of each task, and the revision that brought it, oldest first.
        self._latest: dict[str, tuple[int, bytes]] = {}
        self._present: dict[str, bytes] = {}
        self._removed: dict[str, int] = {}
        self._write(tasks)

    def record(self, tasks: Iterable[TaskInfo], removed: Iterable[str]) -> None:
        self.revision += 1
        for name in removed:
            del self._present[name], self._latest[name]
            self._latest[name] = self.revision, pb.WatchResponse(removed=[name]).SerializeToString()
            self._removed[name] = self.revision
        self._write(tasks)

    def since(self, revision: int | None) -> list[bytes]:
        """What has changed since then or, with None, every task."""
        if revision is None:
            return list(self._present.values())
        newer = itertools.takewhile(lambda c: c[0] > revision, reversed(self._latest.values()))
        return [piece for _, piece in newer]

    def of(self, names: Iterable[str], revision: int | None) -> list[bytes]:
        """Like `since`, for those tasks only."""
        if revision is None:
            return list(filter(None, map(self._present.get, names)))
        changes = filter(None, map(self._latest.get, names))
        return [piece for when, piece in changes if when > revision]

    def forget_removals(self, revision: int) -> None:
        """Those up to that revision, of which every watcher has heard."""
        for name in [name for name, when in self._removed.items() if when <= revision]:
            del self._removed[name], self._latest[name]

    def _write(self, tasks: Iterable[TaskInfo]) -> None:
        for task in tasks:
            piece = pb.WatchResponse(tasks=[task.to_proto()]).SerializeToString()
            self._latest.pop(task.name, None)
            self._removed.pop(task.name, None)
            self._latest[task.name], self._present[task.name] = (self.revision, piece), piece
