"""What one process knows of the cluster's tasks, as values that never change."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base.device_spec import LOCAL_TASK, DeviceSpec, matches, short_task
from opmesh_runtime.base.errors import OpmeshError, UnavailableError

#: Why a worker that has left in order is gone, as a clause.
TOLD_TO_STOP = "it was told to stop"
#: Why one that a submitted job has given up is gone, for that job.
HANDED_OVER = "it has gone to another job"
#: Why a process that has ended with its context is gone.
CLIENT_CLOSED = "its client has closed"
#: Why one is gone that died while a coordinator with no state file was away.
NO_LONGER_LISTED = "the coordinator no longer lists it"
#: How the reason begins for a context's process that has died by itself.
CRASHED = "the client's process there"
#: Of one context on one worker. Nobody still uses a process that has had so many successors.
EXITS_ANNOUNCED = 16
#: A process that uses more tasks than this follows them all.
MOST_FOLLOWED = 256

# How the incarnations of a context's processes on one worker follow each other.
_INCARNATIONS, _NEXT_PROCESS, _MOST_CRASHES = 1 << 62, 0xC2B2AE3D27D4EB4F, 1 << 24
_AFTER_A_CRASH = (
    "and all that the client held there with it. A fresh process takes its place: make the values "
    "again."
)
_CRASH = re.compile(rf" was lost \(({CRASHED}.*?)\), {re.escape(_AFTER_A_CRASH)}(.*)", re.DOTALL)

#: Parts of devices' names, by job or by task.
Filters = Mapping[str, tuple[str, ...]]


def process_endpoint(worker: common_pb2.Endpoint, context: int, number: int) -> common_pb2.Endpoint:
    """The process that a worker starts for a context after `number` earlier ones have ended.

    Everyone can work it out, so the coordinator need not hear of a process until it dies.
    """
    mixed = worker.incarnation + context * 0x9E3779B97F4A7C15 + (number + 1) * _NEXT_PROCESS
    return common_pb2.Endpoint(
        task=worker.task,
        address=worker.address,
        incarnation=mixed % _INCARNATIONS + 1,
        context=context,
        supervisor=worker.incarnation,
    )


def namespace_of(context: int, given: str) -> str:
    """A context that was given none has one of its own."""
    return given or f"{context:x}"


def ends_with(endpoint: common_pb2.Endpoint, incarnation: int) -> bool:
    """Whether losing that incarnation, of a process or of a whole worker, loses the endpoint."""
    return incarnation in (endpoint.incarnation, endpoint.supervisor)


class Exits(NamedTuple):
    """The processes of one context that have ended on one worker."""

    context: int
    ended: int
    #: How the last one did.
    reason: str
    #: The context's, or "" if it shares none.
    namespace: str = ""

    def to_proto(self) -> coordinator_pb2.ProcessExits:
        return coordinator_pb2.ProcessExits(
            context=self.context, count=self.ended, reason=self.reason, namespace=self.namespace
        )

    @staticmethod
    def from_proto(exits: coordinator_pb2.ProcessExits) -> Exits:
        return Exits(exits.context, exits.count, exits.reason, exits.namespace)


@dataclass(frozen=True)
class TaskInfo:
    """A task of the server_def, and the last process that held it.

    In a context's view of the cluster, that is the context's own process on the worker.
    """

    name: str
    address: str
    incarnation: int
    #: Full names.
    devices: tuple[str, ...]
    alive: bool
    versions: common_pb2.Versions = field(default_factory=common_pb2.Versions, hash=False)
    #: If it is not alive, why: a clause such as "its connection to the coordinator closed".
    reason: str = ""
    #: The id that the process has for its whole life, under any name and incarnation.
    process: int = 0
    #: What the process advertises. An update may have made `address` another name for that.
    own_address: str = ""
    exits: tuple[Exits, ...] = ()
    #: Which submitted job has it. The message is never changed.
    claim: coordinator_pb2.Claim | None = field(default=None, hash=False)
    #: In a context's view: its id, and the worker's incarnation.
    context: int = 0
    supervisor: int = 0

    @property
    def endpoint(self) -> common_pb2.Endpoint:
        return common_pb2.Endpoint(
            task=self.name,
            address=self.address,
            incarnation=self.incarnation,
            context=self.context,
            supervisor=self.supervisor,
        )

    @property
    def recalled(self) -> bool:
        """Whether its job has been asked to give it up."""
        return self.claim is not None and self.claim.stage == self.claim.STAGE_RECALLED

    def is_or_precedes(self, incarnation: int) -> bool:
        """Whether that is this process, or one that its worker starts after some crashes."""
        crashes = (incarnation - self.incarnation) * pow(_NEXT_PROCESS, -1, _INCARNATIONS)
        return crashes % _INCARNATIONS < (_MOST_CRASHES if self.context else 1)

    def serves(self, job: common_pb2.JobAttempt) -> bool:
        """Whether that submitted job may use it. All jobs share the tasks that are no workers."""
        if (claim := self.claim) is None:
            return not is_worker(self.name)
        usable = claim.stage in (claim.STAGE_ACTIVE, claim.STAGE_RECALLED)
        return usable and (claim.job.id, claim.job.attempt) == (job.id, job.attempt)

    def of_context(self, context: int, number: int) -> TaskInfo:
        """The task as that context sees it, once `number` of its processes there have ended."""
        return dataclasses.replace(
            self,
            incarnation=process_endpoint(self.endpoint, context, number).incarnation,
            exits=(),
            context=context,
            supervisor=self.incarnation,
        )

    def to_proto(self) -> coordinator_pb2.Task:
        return coordinator_pb2.Task(
            endpoint=self.endpoint,
            devices=self.devices,
            versions=self.versions,
            alive=self.alive,
            reason=self.reason,
            process=self.process,
            own_address=self.own_address,
            exits=[each.to_proto() for each in self.exits],
            claim=self.claim,
        )

    @staticmethod
    def from_proto(task: coordinator_pb2.Task) -> TaskInfo:
        versions = common_pb2.Versions()
        versions.CopyFrom(task.versions)  # A part of a message keeps all of it in memory.
        return TaskInfo(
            name=task.endpoint.task,
            address=task.endpoint.address,
            incarnation=task.endpoint.incarnation,
            devices=tuple(task.devices),
            alive=task.alive,
            versions=versions,
            reason=task.reason,
            process=task.process,
            own_address=task.own_address,
            exits=tuple(map(Exits.from_proto, task.exits)),
            claim=copy.deepcopy(task.claim) if task.HasField("claim") else None,
        )


def filters_from_proto(filters: Mapping[str, coordinator_pb2.DeviceFilter]) -> Filters:
    return {owner: tuple(filters[owner].devices) for owner in sorted(filters)}


def filters_to_proto(filters: Filters) -> dict[str, coordinator_pb2.DeviceFilter]:
    return {owner: coordinator_pb2.DeviceFilter(devices=parts) for owner, parts in filters.items()}


#: An incarnation that was alive, and why it no longer is.
Loss = tuple[TaskInfo, str]


class Interest(NamedTuple):
    """The tasks that a process follows. It hears of the others only when they are lost."""

    #: Their names, or None for all.
    tasks: frozenset[str] | None = frozenset()
    #: Besides, whichever task this worker's process holds.
    process: int = 0
    #: Its context's. It hears of the exits of the processes that share the namespace.
    context: int = 0
    namespace: str = ""

    def covers(self, tasks: Iterable[str] | None) -> bool:
        return self.tasks is None or (tasks is not None and self.tasks.issuperset(tasks))

    def adding(self, tasks: Iterable[str] | None) -> Interest:
        if self.tasks is None or tasks is None:
            return EVERYTHING
        names = self.tasks.union(tasks)
        return self._replace(tasks=names) if len(names) <= MOST_FOLLOWED else EVERYTHING

    def to_proto(self) -> coordinator_pb2.Interest | None:
        if self.tasks is None:
            return None
        return coordinator_pb2.Interest(**self._asdict())

    @staticmethod
    def of(request: coordinator_pb2.WatchRequest) -> Interest:
        if not request.HasField("narrow"):
            return EVERYTHING
        given = request.narrow
        return Interest(frozenset(given.tasks), given.process, given.context, given.namespace)


EVERYTHING = Interest(None)


@dataclass(frozen=True)
class ClusterView:
    """The tasks and filters as of one revision. Each message of the watch gives a new view."""

    #: By job and then index. It stays the same object until a task changes.
    tasks: Mapping[str, TaskInfo] = field(default_factory=lambda: MappingProxyType({}))
    #: 0 before the first snapshot.
    epoch: int = 0
    revision: int = 0
    #: Tasks that only an earlier coordinator knew, kept while the present one recovers.
    unconfirmed: frozenset[str] = frozenset()
    #: The server_def's.
    version: int = 0
    #: It stays the same object until a filter changes.
    device_filters: Filters = field(default_factory=dict)
    #: Whether the coordinator may count a task as alive that has not come back to it yet.
    recovering: bool = False

    def apply(self, update: coordinator_pb2.WatchResponse) -> tuple[ClusterView, list[Loss]]:
        reported = {task.endpoint.task: TaskInfo.from_proto(task) for task in update.tasks}
        doubted = frozenset(self.tasks) if update.snapshot else self.unconfirmed
        unconfirmed = doubted.difference(reported, update.removed)
        gone = dict.fromkeys(update.removed, "it was removed from the cluster")
        if not update.recovering:
            gone |= dict.fromkeys(unconfirmed, NO_LONGER_LISTED)
            unconfirmed = frozenset()

        tasks = dict(self.tasks)
        losses: list[Loss] = []
        changed = added = False
        for name, reason in gone.items():
            if (old := tasks.pop(name, None)) is not None:
                changed = True
                if old.alive:
                    losses.append((old, reason))
        for name, new in reported.items():
            old = tasks.get(name)
            if old == new:
                continue
            tasks[name] = new
            changed, added = True, added or old is None
            if old is not None and old.alive:
                if old.incarnation != new.incarnation:
                    losses.append((old, "another process took its place"))
                elif not new.alive:
                    losses.append((old, new.reason))
        if added:
            tasks = {name: tasks[name] for name in sorted(tasks, key=job_and_index)}
        device_filters = filters_from_proto(update.device_filters)
        view = ClusterView(
            MappingProxyType(tasks) if changed else self.tasks,
            update.revision.epoch,
            update.revision.number,
            unconfirmed,
            update.version,
            self.device_filters if device_filters == self.device_filters else device_filters,
            update.recovering,
        )
        # Polls change nothing, and must not void what others have worked out from this view.
        return self if view == self else view, losses

    def snapshot(self) -> coordinator_pb2.WatchResponse:
        """The message that gives an empty view this one."""
        return coordinator_pb2.WatchResponse(
            revision=coordinator_pb2.Revision(epoch=self.epoch, number=self.revision),
            snapshot=True,
            tasks=[task.to_proto() for task in self.tasks.values()],
            recovering=self.recovering,
            version=self.version,
            device_filters=filters_to_proto(self.device_filters),
        )


def job_and_index(name: str) -> tuple[str, int]:
    """A task's job and index, by which tasks are put in order."""
    spec = DeviceSpec.from_string(name)
    return spec.job or "", spec.task or 0


def is_worker(task: str) -> bool:
    """Whether it is one of the tasks that are shared out among submitted jobs."""
    return task.startswith("/job:worker/")


def lost_error(task: str, reason: str) -> UnavailableError:
    if reason.startswith(CRASHED):
        clause, newline, output = reason.partition("\n")
        return UnavailableError(
            f"{short_task(task)} was lost ({clause}), {_AFTER_A_CRASH}{newline}{output}", task
        )
    hint = "" if reason in (TOLD_TO_STOP, HANDED_OVER, CLIENT_CLOSED) else " Its log may say why."
    return UnavailableError(
        f"{short_task(task)} was lost ({reason}), and all that it held with it.{hint} "
        "Once it is back, or on another task, make the values again.",
        task,
    )


def crash_reason(error: OpmeshError) -> str | None:
    """The reason that `lost_error` was given, if it tells of a context's process that died."""
    found = _CRASH.search(error.message) if isinstance(error, UnavailableError) else None
    return found and found[1] + found[2]


class FilteredView:
    """What one task sees of a server_def. It never changes.

    Attributes:
        tasks: Those with a device that it sees, each with only those devices.
        filter: The task's own or else its job's, or None if it sees everything.
    """

    def __init__(self, task: str, view: ClusterView) -> None:
        self.filter = _filter_of(task, view.device_filters)
        self._allowed = list(map(DeviceSpec.from_string, (task, LOCAL_TASK, *(self.filter or ()))))
        self.tasks = view.tasks
        if self.filter is not None:
            self.tasks = {
                name: dataclasses.replace(info, devices=devices)
                for name, info in view.tasks.items()
                if (devices := tuple(filter(self.sees, info.devices)))
            }

    def sees(self, device: str) -> bool:
        if self.filter is None:
            return True
        spec = DeviceSpec.from_string(device)
        return any(matches(part, spec) for part in self._allowed)


def _filter_of(task: str, filters: Filters) -> tuple[str, ...] | None:
    own = DeviceSpec.from_string(task)
    owners = {DeviceSpec.from_string(owner): parts for owner, parts in filters.items()}
    matching = [owner for owner in owners if matches(owner, own)]
    return owners[max(matching, key=lambda owner: owner.task is not None)] if matching else None
