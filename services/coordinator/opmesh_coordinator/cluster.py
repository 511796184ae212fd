"""Gives the state machines a lock, a clock and a disk, and carries out their actions."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from opmesh_coordinator import contexts
from opmesh_coordinator.groups import GroupsServicer
from opmesh_coordinator.jobs import scheduler as jobs
from opmesh_coordinator.jobs.fencing import Fencing
from opmesh_coordinator.jobs.storage import JobStorage
from opmesh_coordinator.membership import (
    AnnounceTask,
    AssignTask,
    Commit,
    MarkLost,
    Membership,
    MembershipAction,
    RegisteringWorker,
    ServerDefUpdate,
)
from opmesh_coordinator.message_queue import MessageQueue
from opmesh_coordinator.outages import OutageDetector, Timing
from opmesh_coordinator.state_file import StateFile
from opmesh_coordinator.subscribers import Subscribers
from opmesh_coordinator.wakeups import Wakeup
from opmesh_coordinator.watchers import Watcher
from opmesh_protos.v1 import common_pb2, jobs_pb2
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.base.errors import InternalError, OpmeshError, UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.jobs.records import state_of
from opmesh_runtime.membership.view import (
    CLIENT_CLOSED,
    TOLD_TO_STOP,
    Exits,
    TaskInfo,
    filters_to_proto,
    job_and_index,
)

T = TypeVar("T")
_log = logging.getLogger(__name__)

_Action = MembershipAction | contexts.Action | jobs.JobAction


class Updated(NamedTuple):
    server_def: pb.ServerDef
    #: The tasks whose workers start afresh.
    assigned: list[TaskInfo]


class Cluster:
    """The shell around the coordinator's state machines, with their lock, clock and disk.

    Every method but `close` raises UnavailableError once the coordinator is stopping.

    Attributes:
        failed: Fails if a change could not be stored. Memory is then ahead of the disk, so the
            cluster answers nobody, and the process must end.
    """

    def __init__(
        self,
        state: StateFile,
        groups: GroupsServicer,
        storage: JobStorage,
        fencing: Fencing,
        timing: Timing,
    ) -> None:
        self.failed: Promise[None] = Promise()
        self._groups = groups  # Told, under the lock, of each namespace and task that ends.
        self._storage, self._fencing, self._timing = storage, fencing, timing
        self._lock = threading.Condition()  # Guards all below, and wakes the timer.
        self._state = state
        self._clock = OutageDetector(timing.stall, time.monotonic())
        self._members = Membership(state.head, state.tasks, self._clock.now + timing.recovery)
        self._jobs = jobs.Scheduler(state.jobs, self._members.tasks, timing.script_lease, random_id)
        self._contexts = contexts.Contexts()
        self._subscribers = Subscribers(self._members, self._contexts)
        self._losses: Counter[str] = Counter()  # By reason.
        self._stopped = False
        self._jobs_rested = -math.inf  # When the scheduler may next take its news.
        self._timer_is_set = False  # For then.
        self._next_round: Promise[None] = Promise()
        with self._lock:
            self._perform([])
        self._timer = threading.Thread(target=self._run_timer, name="opmesh-timer", daemon=True)
        self._timer.start()

    def register(self, worker: RegisteringWorker) -> MessageQueue[pb.RegisterResponse]:
        with self._event(), self._subscribers.opening(self._subscribers.workers) as queue:
            self._perform(self._members.register(queue.stream, worker))
        return queue

    def leave(self, process: int) -> None:
        with self._event():
            self._members.leave(process)

    def attach(
        self, context: common_pb2.Context, lease: float, client: str
    ) -> MessageQueue[pb.AttachResponse]:
        id, namespace, job = context.id, context.namespace, context.job
        with self._event(), self._subscribers.opening(self._subscribers.clients) as queue:
            if job.id:
                self._jobs.check_running(job.id, job.attempt)
            self._perform(self._contexts.attach(queue.stream, id, lease, namespace, client, job.id))
        return queue

    def read_jobs(self, read: Callable[[jobs.Scheduler], T], caught_up: bool = False) -> T:
        """What it returns must not be a part of a record, which may change."""
        with self._event(heard=False):
            if caught_up:
                self._jobs_rested = -math.inf
                self._perform([])
            return read(self._jobs)

    def change_jobs(self, event: Callable[[jobs.Scheduler], list[jobs.JobAction]]) -> None:
        with self._event():
            self._perform(event(self._jobs))

    def report_claim(self, report: jobs_pb2.ClaimReport) -> None:
        """Returns once the scheduler has taken it, and renews the lease of its script."""
        taken = Wakeup()
        with self._event():
            self._jobs.report(report)
            if self._jobs.has_news:
                self._next_round.on_done(lambda _: taken.set())
            else:
                taken.set()
            self._perform([])
        taken.wait()
        # Under the lock, so that no lease is renewed once its worker is lost.
        with self._event(heard=False):
            if not report.released and self._jobs.holding(report.of).claim.script:
                self._fencing.renew(report.of.job)

    def watch(self, request: pb.WatchRequest) -> Watcher:
        with self._event():
            return self._subscribers.watch(request)

    def watch_response(self, watcher: Watcher, batch: list[pb.WatchResponse]) -> bytes:
        """The serialized response to send for a batch from a watcher's queue."""
        with self._event(heard=False):
            return self._subscribers.watchers.response(watcher, batch)

    def update(self, update: ServerDefUpdate, found: Mapping[str, int]) -> Updated | dict[str, str]:
        """Applies it if `found` has the process at each new address. Or returns the others."""
        with self._event():
            new = self._members.new_addresses(update)
            if lacking := {name: address for name, address in new.items() if address not in found}:
                return lacking
            steps = self._members.update(update, found, random_id)
            self._perform(steps)
            assigned = [s.task for s in steps if isinstance(s, AssignTask) and s.task]
            return Updated(self._server_def(), assigned)

    def expects(self, processes: Iterable[int]) -> bool:
        """Whether any of them is known here, but not connected."""
        with self._event(heard=False):
            return any(map(self._members.expects, processes))

    def report_exits(self, worker: common_pb2.Endpoint, exits: tuple[Exits, ...]) -> None:
        with self._event():
            self._perform(self._members.report_exits(worker.task, worker.incarnation, exits))

    def stream_ended(self, queue: MessageQueue[Any]) -> None:
        """Takes the end of an RPC. While the coordinator stops, that says nothing of the caller."""
        queue.end()
        with contextlib.suppress(UnavailableError), self._event(heard=False):
            self._subscribers.watchers.drop(queue.stream)
            if self._subscribers.workers.pop(queue.stream, None):
                self._perform(self._members.disconnect(queue.stream))
            if self._subscribers.clients.pop(queue.stream, None):
                self._contexts.disconnect(queue.stream, self._clock.now)
                self._lock.notify()

    def detach(self, id: int) -> None:
        with self._event():
            self._perform(self._contexts.detach(id))

    def summon(self, id: int, worker: common_pb2.Endpoint) -> None:
        with self._event():
            stream = self._contexts.stream_of(id, self._members.recovering)
            self._subscribers.clients[stream].put(pb.AttachResponse(summons=[worker]))

    def address_of(self, task: str) -> str:
        with self._event():
            info = self._members.tasks.get(task)
            if info is None or not info.alive:
                raise UnavailableError(f"The cluster has no live task {task[:200]}.")
            return info.address

    def revision(self, watch: int = 0) -> pb.Revision:
        with self._event():
            return self._subscribers.watchers.revision(watch)

    def server_def(self) -> pb.ServerDef:
        with self._event():
            return self._server_def()

    def status(self) -> pb.GetStatusResponse:
        """The response to `GetStatus`, without the engines' reports."""
        with self._event():
            tasks = self._members.tasks
            message = pb.GetStatusResponse(
                server_def=self._server_def(),
                tasks=[tasks[name].to_proto() for name in sorted(tasks, key=job_and_index)],
                spares=self._members.spare_addresses(),
                recovering=self._members.incomplete,
            )
            for id, record in self._contexts.records.items():
                attached = message.contexts.add(client=record.client)
                attached.context.id, attached.context.namespace = id, record.namespace
                if record.job:
                    attached.context.job.id = record.job
                attached.context.lease.FromNanoseconds(round(record.lease * 1e9))
                if record.stream is None:
                    left = max(record.expires - self._clock.now, 0)
                    attached.expires_in.FromNanoseconds(round(left * 1e9))
            return message

    def poll(self, id: int) -> None:
        with self._event():
            self._subscribers.watchers.poll(id)

    def counts(self) -> dict[str, int]:
        """For metrics, with the losses so far under their reasons. It does not raise."""
        with self._lock:
            alive = sum(task.alive for task in self._members.tasks.values())
            return {
                "version": self._members.head.version,
                "alive": alive,
                "lost": len(self._members.tasks) - alive,
                "spare": len(self._members.spare_addresses()),
                "contexts": len(self._contexts.live),
                "watchers": self.watcher_count,
                "wanted": self._jobs.workers_wanted,
                **Counter(map(state_of, self._jobs.records.values())),
                **self._losses,
            }

    @property
    def watcher_count(self) -> int:
        return len(self._subscribers.watchers)

    def close(self) -> None:
        with self._lock:
            self._stop()
        self._timer.join()

    @contextlib.contextmanager
    def _event(self, heard: bool = True) -> Iterator[None]:
        with self._lock:
            if self._stopped:
                raise _stopping()
            self._read_clock()
            if heard:
                self._clock.hear()
            yield

    def _server_def(self) -> pb.ServerDef:
        head = self._members.head
        message = pb.ServerDef(version=head.version, device_filters=filters_to_proto(head.filters))
        for task in self._members.tasks.values():
            job, index = job_and_index(task.name)
            message.jobs[job].tasks[index] = task.address
        return message

    def _read_clock(self) -> None:
        """Precedes every event, since those that an outage caused may come ahead of the timer."""
        known = self._clock.cause
        callers = len(self._subscribers.workers) + len(self._subscribers.clients)
        self._clock.advance(time.monotonic(), callers)
        if self._clock.cause:
            self._members.stall(self._clock.now + self._timing.recovery)
            self._contexts.stall(self._clock.now + self._timing.recovery)
            if not known:
                _log.warning(
                    "The coordinator %s. Once it is in touch, its callers have %g s to reconnect.",
                    self._clock.cause,
                    self._timing.recovery,
                )

    def _run_timer(self) -> None:
        with contextlib.suppress(UnavailableError), self._lock:
            while not self._stopped:
                self._read_clock()
                now = self._clock.now
                self._perform([*self._members.tick(now), *self._contexts.tick(now)])
                if self._clock.wants_roll_call:
                    self._subscribers.watchers.roll_call()
                deadline = min(self._members.deadline, self._contexts.deadline)
                if self._jobs.has_news:
                    deadline = min(deadline, self._jobs_rested)
                # It wakes even with nothing to do, so that a long gap can only be a stall.
                self._lock.wait(min(deadline - now, self._timing.stall / 5))

    def _perform(self, steps: Sequence[_Action]) -> None:
        try:
            for action in steps:
                self._perform_one(action)
            self._schedule_jobs()
        except Exception as error:
            if not isinstance(error, OpmeshError):
                _log.exception("An action failed")
                error = InternalError(f"The coordinator failed with {error!r}. Start it again.")
            self._stop()
            self.failed.fail(error)
            raise _stopping() from None

    def _schedule_jobs(self) -> None:
        """The scheduler takes its news at once or, just after a round, when it has rested."""
        if self._jobs.has_news:
            if self._clock.now < self._jobs_rested:
                if not self._timer_is_set:
                    self._timer_is_set = True
                    self._lock.notify()
                return
            for action in self._jobs.catch_up(time.time()):
                self._perform_for_job(action)
            self._jobs_rested = time.monotonic() + self._jobs.rest
        self._timer_is_set = False
        ended, self._next_round = self._next_round, Promise()
        ended.resolve(None)

    def _perform_one(self, action: _Action) -> None:
        if isinstance(action, jobs.JobAction):
            self._perform_for_job(action)
            return
        match action:
            case Commit(head, tasks, removed):
                if tasks or removed or head != self._state.head:
                    self._state.commit(action)
                self._jobs.tasks_changed(tasks)
            case AssignTask(task=TaskInfo() as task):
                _log.info("%s has registered from %s", task.name, task.address)
            case MarkLost(task):
                fate = "has left" if task.reason == TOLD_TO_STOP else "is lost"
                _log.info("%s %s: %s", task.name, fate, task.reason)
                self._losses[task.reason] += 1
                self._groups.task_lost(task.name, task.incarnation)
            case AnnounceTask(_, ended):
                for process, reason in ended:
                    if reason == CLIENT_CLOSED:
                        self._groups.process_closed(process.incarnation)
                    else:
                        self._groups.task_lost(process.name, process.incarnation)
            case contexts.EndNamespace(namespace):
                self._groups.namespace_ended(namespace)
        self._subscribers.publish(action)

    def _perform_for_job(self, action: jobs.JobAction) -> None:
        match action:
            case jobs.StoreJobs(records, removed):
                self._state.commit_jobs(records, removed)
            case jobs.AnnounceClaim(task, claim):
                for news in self._members.set_claim(task, claim):
                    self._perform_one(news)
            case jobs.EndContexts(job):
                for step in self._contexts.end_job(job):
                    self._perform_one(step)
            case jobs.Note():
                self._storage.note(action)
            case jobs.Fence(id, worker):
                incarnation = worker.endpoint.incarnation

                def fenced() -> None:
                    with contextlib.suppress(UnavailableError), self._event(heard=False):
                        self._jobs.fenced(id, incarnation)
                        self._perform([])

                self._fencing.fence(id, worker, fenced)

    def _stop(self) -> None:
        self._stopped = True
        self._lock.notify()
        self._next_round.resolve(None)
        self._subscribers.end_all(_stopping())


def _stopping() -> UnavailableError:
    return UnavailableError("The coordinator is stopping. Try again once it is back.")
