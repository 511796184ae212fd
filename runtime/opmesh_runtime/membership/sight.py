"""Which devices a task's filter lets it see."""

from __future__ import annotations

import dataclasses

from opmesh_runtime.base.device_spec import LOCAL_TASK, DeviceSpec, matches
from opmesh_runtime.membership.filters import Filters
from opmesh_runtime.membership.view import ClusterView


class FilteredView:
    """What one task sees of a server_def. It never changes.

    Attributes:
        tasks: Those with a device that it sees, each with only those devices.
        filter: The task's own or else its job's, or None if it sees everything.
    """

    def __init__(self, task: str, view: ClusterView) -> None:
        self.filter = _filter_of(task, view.device_filters)
        self._allowed = [
            DeviceSpec.from_string(p) for p in (task, LOCAL_TASK, *(self.filter or ()))
        ]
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
