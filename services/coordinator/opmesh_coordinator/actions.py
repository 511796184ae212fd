"""What goes into the membership's state machine, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.membership.filters import Filters
from opmesh_runtime.membership.task_info import TaskInfo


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


Action = Commit | AssignTask | Supersede | MarkLost
