"""Which tasks make up a cluster, and which devices each of them sees."""

from __future__ import annotations

import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.base.device_spec import DeviceSpec, check_job
from opmesh_runtime.base.limits import MAX_INDEX, MAX_TASKS
from opmesh_runtime.rpc.address import Address

Jobs = Mapping[str, Sequence[str] | Mapping[int, str] | Mapping[str, str]]

_INDEX = re.compile(r"[+-]?[0-9]{1,20}")


class ClusterSpec:
    """The address of each task of each job. It never changes.

    Args:
        jobs: Maps a job to a list of addresses, or to a dict from task index to address.

    Example:
        >>> om.ClusterSpec({"worker": ["a:1", "b:1"], "ps": {3: "grpc://c:1"}}).as_dict()
        {'ps': {3: 'c:1'}, 'worker': {0: 'a:1', 1: 'b:1'}}
    """

    __slots__ = ("_jobs",)

    def __init__(self, jobs: Jobs | ClusterSpec) -> None:
        self._jobs: dict[str, dict[int, str]] = (
            jobs.as_dict() if isinstance(jobs, ClusterSpec) else _read_jobs(jobs)
        )

    def as_dict(self) -> dict[str, dict[int, str]]:
        """A new dict from job to task index to address, in order."""
        return {job: dict(tasks) for job, tasks in self._jobs.items()}

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, ClusterSpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __bool__(self) -> bool:
        return any(self._jobs.values())

    def __repr__(self) -> str:
        return f"ClusterSpec({self._jobs!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterSpec, (self._jobs,)

    def _key(self) -> tuple[tuple[str, int, str], ...]:
        """Its tasks. A job that has none makes no difference to a cluster."""
        return tuple((job, *task) for job, tasks in self._jobs.items() for task in tasks.items())


class ServerDef:
    """A cluster's definition. It never changes.

    Args:
        cluster: A `ClusterSpec`, or what makes one.
        device_filters: Maps a task or a job to partial device names, which are all that it sees
            besides its own and its clients'. A task's filter takes the place of its job's.
        version: Given by the coordinator, which ignores it in an update.

    Example:
        >>> om.ServerDef({"worker": ["a:1"]}, {"worker": ["job:ps"]}).device_filters
        {'/job:worker': ['/job:ps']}
    """

    __slots__ = ("_cluster", "_filters", "_version")

    def __init__(
        self,
        cluster: ClusterSpec | Jobs,
        device_filters: Mapping[str, Iterable[str]] | None = None,
        *,
        version: int = 0,
    ) -> None:
        self._cluster = ClusterSpec(cluster)
        self._filters = {} if device_filters is None else _read_filters(device_filters)
        self._version = version

    @property
    def cluster(self) -> ClusterSpec:
        """Its tasks."""
        return self._cluster

    @property
    def device_filters(self) -> dict[str, list[str]]:
        """A new dict, whose keys are like "/job:worker" and "/job:worker/task:0"."""
        return {owner: list(names) for owner, names in self._filters.items()}

    @property
    def version(self) -> int:
        """Rises by one with each change. It is 0 unless this came from a coordinator."""
        return self._version

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, ServerDef) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        filters = f", device_filters={self.device_filters!r}" if self._filters else ""
        return f"ServerDef({self._cluster.as_dict()!r}{filters}, version={self._version})"

    def __reduce__(self) -> tuple[Any, ...]:
        return server_def_from_proto, (server_def_to_proto(self),)

    def _key(self) -> tuple[object, ...]:
        return self._cluster, tuple(self._filters.items()), self._version


def server_def_to_proto(server_def: ServerDef) -> coordinator_pb2.ServerDef:
    """Its form on the wire, which leaves out the jobs that have no tasks."""
    jobs = server_def.cluster.as_dict()
    return coordinator_pb2.ServerDef(
        version=server_def.version,
        jobs={job: coordinator_pb2.Job(tasks=tasks) for job, tasks in jobs.items() if tasks},
        device_filters={
            owner: coordinator_pb2.DeviceFilter(devices=names)
            for owner, names in server_def.device_filters.items()
        },
    )


def server_def_from_proto(message: coordinator_pb2.ServerDef) -> ServerDef:
    """Raises ValueError if the message is malformed."""
    return ServerDef(
        {name: dict(job.tasks) for name, job in message.jobs.items()},
        {owner: list(seen.devices) for owner, seen in message.device_filters.items()},
        version=message.version,
    )


def task_index(value: object, owner: str) -> int:
    """Reads a task's index, which may be a string. `owner` begins the message about a bad one."""
    text = str(value).strip() if isinstance(value, str | numbers.Integral) else ""
    index = int(text) if _INDEX.fullmatch(text) else None
    if index is not None and 0 <= index <= MAX_INDEX:
        return index
    problem = "not a whole number" if index is None else "negative" if index < 0 else "too large"
    raise ValueError(
        f"{owner} has the task index {reprlib.repr(value)}, which is {problem}. "
        f"An index is from 0 to {MAX_INDEX}."
    )


def _read_jobs(given: object) -> dict[str, dict[int, str]]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f'A cluster maps jobs to addresses, like {{"worker": ["host:7471"]}}, '
            f"and cannot be {reprlib.repr(given)}."
        )
    lists = (tasks for tasks in given.values() if isinstance(tasks, dict | list | tuple))
    if (count := sum(map(len, lists))) > MAX_TASKS:
        raise ValueError(f"A cluster may have {MAX_TASKS:,} tasks at most, not {count:,}.")
    jobs: dict[str, dict[int, str]] = {}
    holders: dict[str, str] = {}
    for name, tasks in given.items():
        job = check_job(name.strip() if isinstance(name, str) else name)
        if job in jobs:
            raise ValueError(f"The job {job!r} is given twice. List all its tasks in one place.")
        jobs[job] = _read_tasks(job, tasks)
        for index, address in jobs[job].items():
            task = f"/job:{job}/task:{index}"
            if (holder := holders.setdefault(address, task)) != task:
                raise ValueError(
                    f"The address {address} is repeated: {holder} and {task} both have it. "
                    f"Give each task its own."
                )
    return dict(sorted(jobs.items()))


def _read_tasks(job: str, given: object) -> dict[int, str]:
    if isinstance(given, str | bytes) or not isinstance(given, Mapping | Sequence):
        raise TypeError(
            f"The job {job!r} needs a list of addresses, or a mapping from task index to address, "
            f"not {reprlib.repr(given)}."
        )
    tasks: dict[int, str] = {}
    for key, text in given.items() if isinstance(given, Mapping) else enumerate(given):
        index = task_index(key, f"The job {job!r}")
        task = f"/job:{job}/task:{index}"
        if index in tasks:
            raise ValueError(f"{task} is given twice. Give each task its own index.")
        if text is None:
            raise ValueError(f'{task} has no address. Give it one, like "host:7471".')
        try:
            tasks[index] = str(Address.parse(text))
        except (TypeError, ValueError) as problem:
            raise type(problem)(f"{task}: {problem}") from None
    return dict(sorted(tasks.items()))


def _read_filters(given: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f'Device filters map tasks or jobs to device names, like {{"worker": ["/job:ps"]}}, '
            f"and cannot be {reprlib.repr(given)}."
        )
    filters: dict[str, tuple[str, ...]] = {}
    for key, names in given.items():
        owner = _filter_owner(key)
        if owner in filters:
            raise ValueError(f"{owner} has two device filters. List its devices in one.")
        if isinstance(names, bytes | Mapping) or not isinstance(names, Iterable):
            raise TypeError(
                f"The device filter of {owner} needs a list of device names, "
                f"not {reprlib.repr(names)}."
            )
        try:
            specs = [_spec(name) for name in ([names] if isinstance(names, str) else names)]
        except (TypeError, ValueError) as problem:
            raise type(problem)(f"The device filter of {owner}: {problem}") from None
        filters[owner] = tuple(dict.fromkeys(str(spec) for spec in specs))
    return dict(sorted(filters.items()))


def _filter_owner(key: object) -> str:
    try:
        if isinstance(key, str) and ":" not in key:
            return f"/job:{check_job(key.strip())}"
        spec = _spec(key)
        if spec.job is not None:
            owner = DeviceSpec(check_job(spec.job), task=spec.task)
            if spec in (owner, owner.merge(DeviceSpec(replica=0))):
                return str(owner)
    except (TypeError, ValueError) as problem:
        raise type(problem)(f"A device filter belongs to a job or a task. {problem}") from None
    raise ValueError(
        f"{key!r} cannot have a device filter. "
        f'Name a job, like "/job:worker", or a task, like "/job:worker/task:0".'
    )


def _spec(name: Any) -> DeviceSpec:
    return DeviceSpec.from_string(name.strip() if isinstance(name, str) else name)
