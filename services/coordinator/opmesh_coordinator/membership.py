"""Which process holds which task. A state machine: no I/O, no lock and no clock."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from opmesh_coordinator.task_table import TaskTable
from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from opmesh_runtime.base.ids import RecentIds
from opmesh_runtime.membership.view import (
    EXITS_ANNOUNCED,
    TOLD_TO_STOP,
    Exits,
    Filters,
    Loss,
    TaskInfo,
    job_and_index,
)

DISCONNECTED = "its connection to the coordinator closed or went silent"
OVERDUE = "it did not come back after the coordinator had been away"
REPLACED = "another process took its address"
REMOVED = "the server_def was changed"

CAUSE_LABELS = {
    DISCONNECTED: "disconnected",
    OVERDUE: "overdue",
    REPLACED: "replaced",
    REMOVED: "removed",
    TOLD_TO_STOP: "stopped",
}

UNCHANGED = "The server_def was not changed."
#: How many spares that are not connected stay on record. One that has been told says so itself.
ABSENT_SPARES = 1024


@dataclass(frozen=True)
class RegisteringWorker:
    """A checked `RegisterRequest`."""

    job: str
    process: int
    incarnation: int
    address: str
    devices: tuple[tuple[str, int], ...] = ()
    versions: common_pb2.Versions = field(default_factory=common_pb2.Versions)
    index: int | None = None
    last_index: int | None = None
    resume: bool = False
    spare: bool = False
    retired: frozenset[int] = frozenset()
    #: It has since said that it is about to hang up.
    leaving: bool = False

    def name(self, index: int) -> str:
        return f"/job:{self.job}/replica:0/task:{index}"

    def as_task(self, name: str, address: str, incarnation: int) -> TaskInfo:
        devices = tuple(
            f"{name}/device:{kind}:{i}" for kind, count in self.devices for i in range(count)
        )
        return TaskInfo(
            name,
            address,
            incarnation,
            devices,
            alive=True,
            versions=self.versions,
            process=self.process,
            own_address=self.address,
        )


@dataclass(frozen=True)
class ServerDefUpdate:
    """A checked `UpdateServerDefRequest`."""

    #: By tasks' full names. No two are the same.
    addresses: dict[str, str]
    filters: Filters = field(default_factory=dict)
    if_version: int | None = None


@dataclass(frozen=True)
class Head:
    """All that is stored besides the tasks."""

    version: int = 0
    filters: Filters = field(default_factory=dict)
    #: The processes that were left out, oldest first.
    spares: tuple[int, ...] = ()


@dataclass(frozen=True)
class Commit:
    """Store this change as a whole, and then show it to watchers. It precedes the other actions."""

    head: Head
    tasks: tuple[TaskInfo, ...]
    removed: tuple[str, ...] = ()


@dataclass(frozen=True)
class AssignTask:
    """Tell the stream which task it holds. With none, it is a spare."""

    stream: int
    task: TaskInfo | None


@dataclass(frozen=True)
class Supersede:
    """End the stream: its worker has opened another."""

    stream: int


@dataclass(frozen=True)
class MarkLost:
    """This incarnation is gone for good."""

    task: TaskInfo


@dataclass(frozen=True)
class AnnounceTask:
    """Show the task to watchers without storing it. `ended` has each new exit, and its reason."""

    task: TaskInfo
    ended: tuple[Loss, ...]


MembershipAction = Commit | AssignTask | Supersede | MarkLost | AnnounceTask


class Membership:
    """The state machine of tasks and the processes that hold them.

    Each event returns the actions to take, in order. One that raises has changed nothing.

    A live task is either *connected*, by exactly one stream, or *awaited*: its stream ended
    with the last coordinator, or after this one stalled, and it has until the end of recovery to
    come back. A connected process holds one live task, or is a spare.
    """

    def __init__(self, head: Head, tasks: Iterable[TaskInfo], recovery_ends: float) -> None:
        self.head = head
        self._table = TaskTable(tasks)
        self.tasks, self.task_of = self._table.by_name, self._table.of_process
        #: When `tick` next has something to do.
        self.deadline = recovery_ends
        # These hold until the end of recovery at most.
        self._began_empty = head.version == 0
        self._stalled = self._rebuilding = False
        self._callers: dict[int, RegisteringWorker] = {}  # By stream.
        self._streams: dict[int, int] = {}  # By process.
        self._addresses: Counter[str] = Counter()  # Of the callers.
        # By job. Connected workers hold all the indexes below it, so a join need not try those.
        self._held_below: dict[str, int] = {}
        self._lost = RecentIds()
        for task in self.tasks.values():
            if not task.alive:
                self._lost.add(task.incarnation)

    @property
    def recovering(self) -> bool:
        return self.deadline < math.inf

    @property
    def incomplete(self) -> bool:
        """Whether it is known that live workers may have yet to come back."""
        return self._rebuilding or bool(self.awaited())

    def awaited(self) -> list[TaskInfo]:
        return [t for t in self.tasks.values() if t.alive and t.process not in self._streams]

    def spare_addresses(self) -> list[str]:
        """The addresses of the spares that are connected."""
        holders = {task.process for task in self.tasks.values()}
        return sorted(c.address for c in self._callers.values() if c.process not in holders)

    def register(self, stream: int, worker: RegisteringWorker) -> list[MembershipAction]:
        own = self.task_of(worker.process)
        # Only a state file from a backup has an incarnation alive that its process has given up.
        if own is not None and own.alive and own.incarnation not in worker.retired:
            return self._connect(stream, worker, own)
        if own is None and (worker.spare or worker.process in self.head.spares):
            return self._connect(stream, worker, None)
        if worker.incarnation in self._lost or (own is not None and worker.resume):
            raise _fenced()
        if own is not None:
            name, address, replaced = own.name, own.address, [own]
        else:
            # Whoever had the address before has given up its port, and need not be awaited.
            replaced = self._earlier_at(worker.address)
            name = self._resumed(worker) if worker.resume else self._pick(worker, replaced)
            address = next((t.address for t in replaced if t.name == name), worker.address)
            self._rebuilding |= worker.resume

        if [old.name for old in replaced] != [name]:
            self.head = dataclasses.replace(self.head, version=self.head.version + 1)
        task = worker.as_task(name, address, worker.incarnation)
        lost = [self._as_lost(t, REPLACED) for t in replaced if t.alive]
        commit = self._commit([task], [old.name for old in replaced if old.name != name])
        return [commit, *map(MarkLost, lost), *self._connect(stream, worker, task)]

    def new_addresses(self, update: ServerDefUpdate) -> dict[str, str]:
        """The tasks to which the update gives an address that they do not have, with that."""
        if update.if_version not in (None, self.head.version):
            raise AbortedError(
                f"The server_def has version {self.head.version}, but the update was meant for "
                f"version {update.if_version}. {UNCHANGED} "
                "Read it again, and make the change to that."
            )
        return {
            name: address
            for name, address in update.addresses.items()
            if name not in self.tasks or self.tasks[name].address != address
        }

    def expects(self, process: int) -> bool:
        """Whether it is one of this cluster's that is not connected, but may be about to be."""
        task = self.task_of(process)
        return process not in self._streams and (task is not None or process in self.head.spares)

    def update(
        self, update: ServerDefUpdate, found: Mapping[str, int], new_id: Callable[[], int]
    ) -> list[MembershipAction]:
        """`found` has the process at each of the new addresses, and `new_id` gives incarnations."""
        new = self.new_addresses(update)
        holders = {self.tasks[name].process: name for name in update.addresses if name not in new}
        for name, address in new.items():
            if (other := holders.setdefault(found[address], name)) != name:
                raise InvalidArgumentError(
                    f"{address}, for {short_task(name)}, leads to the same worker as "
                    f"{update.addresses[other]}, for {short_task(other)}. {UNCHANGED} "
                    "Give each task a worker of its own."
                )
            if self.expects(found[address]):
                raise UnavailableError(
                    f"The worker at {address}, the new address of {short_task(name)}, is not "
                    f"connected to the coordinator now. {UNCHANGED} Check its log, and try again.",
                    name,
                )
            if found[address] not in self._streams:
                raise foreign_process(name, address, "is not registered with this coordinator")

        changed, assignments = [], []
        for name, address in new.items():
            old, stream = self.tasks.get(name), self._streams[found[address]]
            if old is not None and old.process == found[address]:  # Only the spelling differs.
                changed.append(dataclasses.replace(old, address=address))
            else:
                changed.append(self._callers[stream].as_task(name, address, new_id()))
                assignments.append(AssignTask(stream, changed[-1]))
        displaced = [task for task in self.tasks.values() if holders.get(task.process) != task.name]
        left_out = [task.process for task in displaced if task.process not in holders]
        assignments += [AssignTask(self._streams[p], None) for p in left_out if p in self._streams]
        spares = [process for process in (*self.head.spares, *left_out) if process not in holders]
        forgotten = set([p for p in spares if p not in self._streams][:-ABSENT_SPARES])
        self.head = Head(
            self.head.version + 1, update.filters, tuple(p for p in spares if p not in forgotten)
        )
        lost = [self._as_lost(t, REMOVED) for t in displaced if t.alive]
        commit = self._commit(changed, [n for n in self.tasks if n not in update.addresses])
        return [commit, *map(MarkLost, lost), *assignments]

    def report_exits(
        self, name: str, incarnation: int, exits: tuple[Exits, ...]
    ) -> list[MembershipAction]:
        task = self.tasks.get(name)
        if task is None or not task.alive or task.incarnation != incarnation or task.exits == exits:
            return []
        known = {each.context: each.ended for each in task.exits}
        ended = tuple(
            (task.of_context(context, number), reason)
            for context, count, reason, _ in exits
            for number in range(known.get(context, 0), count)[-EXITS_ANNOUNCED:]
        )
        self._table.put(dataclasses.replace(task, exits=exits))
        return [AnnounceTask(self.tasks[name], ended)]

    def set_claim(self, name: str, claim: coordinator_pb2.Claim | None) -> list[MembershipAction]:
        task = self.tasks.get(name)
        if task is None or not task.alive or task.claim == claim:
            return []
        self._table.put(dataclasses.replace(task, claim=claim))
        return [AnnounceTask(self.tasks[name], ())]

    def leave(self, process: int) -> None:
        if (stream := self._streams.get(process)) is not None:
            self._callers[stream] = dataclasses.replace(self._callers[stream], leaving=True)

    def disconnect(self, stream: int) -> list[MembershipAction]:
        if stream not in self._callers:
            return []
        caller = self._hang_up(stream)
        task = self.task_of(caller.process)
        if task is None or (self._stalled and not caller.leaving):
            return []
        return self._lose([task], TOLD_TO_STOP if caller.leaving else DISCONNECTED)

    def stall(self, recovery_ends: float) -> None:
        """The coordinator was out of touch for a while, so a broken stream may be its own fault."""
        self.deadline, self._stalled = recovery_ends, True

    def tick(self, now: float) -> list[MembershipAction]:
        if now < self.deadline:
            return []
        self.deadline = math.inf
        self._began_empty = self._stalled = self._rebuilding = False
        return self._lose(self.awaited(), OVERDUE)

    def _earlier_at(self, address: str) -> list[TaskInfo]:
        tasks = self._table.at(address)
        for task in tasks:
            if task.process in self._streams:
                raise _address_taken(f"The live worker {task.name}", address)
        if address in self._addresses:
            raise _address_taken("A spare worker", address)
        return tasks

    def _resumed(self, worker: RegisteringWorker) -> str:
        """An incarnation that is not on record is lost, unless the records themselves were."""
        name = None if worker.last_index is None else worker.name(worker.last_index)
        if name is None or not self._began_empty or name in self.tasks:
            raise _fenced()
        return name

    def _pick(self, worker: RegisteringWorker, replaced: list[TaskInfo]) -> str:
        for name in self._candidates(worker, replaced):
            holder = self.tasks.get(name)
            if holder is None or not holder.alive or holder in replaced:
                return name
            if holder.process not in self._streams:
                raise UnavailableError(
                    f"The coordinator has been away, and does not know yet whether {name} is "
                    "alive. Try again."
                )
        raise AlreadyExistsError(
            f"{name} is held by a live worker, at {self.tasks[name].address}. Stop that worker, "
            "choose another --task, or leave --task out to take the lowest free index."
        )

    def _candidates(self, worker: RegisteringWorker, replaced: list[TaskInfo]) -> Iterator[str]:
        if worker.index is not None:
            yield worker.name(worker.index)
            return
        if worker.last_index is not None:
            yield worker.name(worker.last_index)
        for task in replaced:
            if task.alive and job_and_index(task.name)[0] == worker.job:
                yield task.name
        for index in itertools.count(self._held_below.get(worker.job, 0)):
            self._held_below[worker.job] = index
            yield worker.name(index)

    def _connect(
        self, stream: int, worker: RegisteringWorker, task: TaskInfo | None
    ) -> list[MembershipAction]:
        actions: list[MembershipAction] = []
        if (earlier := self._streams.get(worker.process)) is not None:
            self._hang_up(earlier)
            actions.append(Supersede(earlier))
        self._callers[stream], self._streams[worker.process] = worker, stream
        self._addresses[worker.address] += 1
        return [*actions, AssignTask(stream, task)]

    def _hang_up(self, stream: int) -> RegisteringWorker:
        caller = self._callers.pop(stream)
        del self._streams[caller.process]
        self._addresses[caller.address] -= 1
        if not self._addresses[caller.address]:
            del self._addresses[caller.address]
        if (task := self.task_of(caller.process)) is not None:
            job, index = job_and_index(task.name)
            self._held_below[job] = min(self._held_below.get(job, 0), index)
        return caller

    def _lose(self, tasks: list[TaskInfo], reason: str) -> list[MembershipAction]:
        lost = [self._as_lost(task, reason) for task in tasks]
        return [self._commit(lost), *map(MarkLost, lost)]

    def _as_lost(self, task: TaskInfo, reason: str) -> TaskInfo:
        self._lost.add(task.incarnation)
        return dataclasses.replace(task, alive=False, reason=reason, exits=(), claim=None)

    def _commit(self, tasks: Sequence[TaskInfo], removed: Sequence[str] = ()) -> Commit:
        for name in removed:
            self._table.remove(name)
            self._held_below.clear()
        for task in tasks:
            self._table.put(task)
        return Commit(self.head, tuple(tasks), tuple(removed))


def _fenced() -> AbortedError:
    return AbortedError(
        "The coordinator has declared this worker lost, so it must drop its tensors and join again "
        "as a new incarnation. If it was only slow, raise the coordinator's --liveness-timeout."
    )


def _address_taken(holder: str, address: str) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"{holder} already has the address {address}. "
        f"Give each worker an address of its own, with --listen or --advertise."
    )


def foreign_process(name: str, address: str, problem: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"What answers at {address}, the new address of {short_task(name)}, {problem}. {UNCHANGED} "
        f"Use the address of an opmesh-worker whose --coordinator is this cluster's."
    )
