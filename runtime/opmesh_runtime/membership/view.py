"""A watcher's picture of the cluster, as a value that each message of the stream replaces."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.membership.filters import Filters, filters_from_proto
from opmesh_runtime.membership.task_info import TaskInfo

#: An incarnation that was alive, and why it no longer is.
Loss = tuple[TaskInfo, str]


@dataclass(frozen=True)
class ClusterView:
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
            gone |= dict.fromkeys(unconfirmed, "the coordinator no longer lists it")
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


def job_and_index(name: str) -> tuple[str, int]:
    """A task's job and index, by which tasks are put in order."""
    spec = DeviceSpec.from_string(name)
    return spec.job or "", spec.task or 0
