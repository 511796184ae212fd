"""Cluster files and TF_CONFIG: the shapes in which people write a cluster down."""

from __future__ import annotations

import dataclasses
import difflib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.limits import MAX_CLUSTER_FILE_BYTES
from opmesh_runtime.membership import document
from opmesh_runtime.membership.spec import ClusterSpec, ServerDef, task_index

_KEYS = ("cluster", "device_filters", "version", "task")
_TASK_KEYS = ("type", "index")
# What TensorFlow and its launchers also put in TF_CONFIG, and `apply --json` in its output.
_IGNORED_KEYS = ("changes", "environment", "job", "rpc_layer", "service", "session_master", "trial")
_IGNORED_TASK_KEYS = ("cloud", "trial")
#: The jobs whose names mean something to opmesh.
_OWN_JOBS = ("chief", "worker", "ps", "evaluator")
_EXAMPLE = '{"cluster": {"worker": ["host:7471"]}}'


@dataclasses.dataclass(frozen=True)
class TfConfig:
    cluster: ClusterSpec
    task_type: str | None
    task_id: int | None


def read_server_def(data: bytes | str) -> ServerDef:
    """Reads a cluster file, whose version it ignores. Raises ValueError for anything wrong."""
    return normalize(read_unnormalized(data))


def read_unnormalized(data: bytes | str) -> ServerDef:
    """Likewise, but each job keeps the case that it was typed in."""
    if len(data) > MAX_CLUSTER_FILE_BYTES:
        raise ValueError(
            f"It is over {MAX_CLUSTER_FILE_BYTES >> 20} MiB, too large for a cluster file."
        )
    fields = _fields(data)
    if not fields:
        raise ValueError(f"It is empty. Write jobs and their addresses, like {_EXAMPLE}.")
    if "cluster" not in fields and not _is_wrapped(fields):
        fields = {"cluster": fields}
    _check_keys(fields, _KEYS, _IGNORED_KEYS)
    if "cluster" not in fields:
        raise ValueError(f'It has no "cluster". Put the jobs under that key, like {_EXAMPLE}.')
    try:
        return ServerDef(fields["cluster"], fields.get("device_filters"))
    except TypeError as problem:
        raise ValueError(str(problem)) from None


def normalize(given: ServerDef, running: Collection[str] = ()) -> ServerDef:
    """Gives each job its `normalize_job`, among those that are `running`."""
    cluster = normalize_jobs(given.cluster, running)
    jobs = [*running, *cluster.as_dict()]

    def normalize_device(name: str) -> str:
        spec = DeviceSpec.from_string(name)
        return str(dataclasses.replace(spec, job=spec.job and normalize_job(spec.job, jobs)))

    filters: dict[str, list[str]] = {}
    for owner, names in given.device_filters.items():
        if normalize_device(owner) in filters:
            raise ValueError(f"{owner} has two device filters. List its devices in one.")
        filters[normalize_device(owner)] = list(map(normalize_device, names))
    return ServerDef(cluster, filters)


def normalize_job(job: str, known: Collection[str] = ()) -> str:
    """The known job, or the one of opmesh's own, that this means, whatever its case."""
    if job in known:
        return job
    return next((name for name in (*known, *_OWN_JOBS) if name.lower() == job.lower()), job)


def normalize_jobs(cluster: ClusterSpec, known: Collection[str] = ()) -> ClusterSpec:
    """With each job under its `normalize_job`."""
    jobs: dict[str, dict[int, str]] = {}
    for name, tasks in cluster.as_dict().items():
        if (job := normalize_job(name, known)) in jobs:
            raise ValueError(f"The job {job!r} is given twice. List all its tasks in one place.")
        jobs[job] = tasks
    return ClusterSpec(jobs)


def to_document(server_def: ServerDef) -> dict[str, Any]:
    """Plain values which `read_server_def` takes back, once written as JSON or YAML."""
    return {
        "version": server_def.version,
        "cluster": server_def.cluster.as_dict(),
        "device_filters": server_def.device_filters,
    }


def read_tf_config(text: str) -> TfConfig:
    """Every part is optional. Raises ValueError for anything wrong."""
    fields = _fields(text)
    # A launcher may add keys of its own, and the user could not remove them.
    foreign = [key for key in fields if "cluster" in fields and not _closest(key, _KEYS)]
    _check_keys(fields, _KEYS, (*_IGNORED_KEYS, *foreign))
    given = {key: value for key, value in fields.items() if value is not None}
    jobs, task = given.get("cluster", {}), given.get("task", {})
    if not isinstance(task, dict) or not isinstance(task.get("type"), str | None):
        raise ValueError(
            f'Its "task" must be like {{"type": "worker", "index": 0}}, not {reprlib.repr(task)}.'
        )
    _check_keys(task, _TASK_KEYS, _IGNORED_TASK_KEYS)
    try:
        cluster = ClusterSpec(jobs)
    except TypeError as problem:
        raise ValueError(str(problem)) from None
    index = None if task.get("index") is None else task_index(task["index"], "This process")
    return TfConfig(cluster, (task.get("type") or "").strip() or None, index)


def _fields(data: bytes | str) -> dict[str, Any]:
    fields = document._load_document(data)
    if not isinstance(fields, dict | None):
        raise ValueError(f"It must be a mapping like {_EXAMPLE}, not {reprlib.repr(fields)}.")
    return fields or {}


def _is_wrapped(fields: Mapping[str, Any]) -> bool:
    """Whether a mapping with no "cluster" was meant to have one, rather than to list jobs."""
    return any(
        isinstance(value, dict)
        and _closest(key, _KEYS)
        and not (value and all(index.isdigit() for index in value))
        for key, value in fields.items()
    )


def _check_keys(
    fields: Mapping[str, Any], known: Collection[str], ignored: Collection[str]
) -> None:
    for key in fields:
        if key not in known and key not in ignored:
            if meant := _closest(key, known):
                advice = f"Did you mean {meant!r}?"
            else:
                advice = f"The keys here are {', '.join(known)}."
                advice += " Jobs go under cluster." if "cluster" in known else ""
            raise ValueError(f"The key {reprlib.repr(key)} is unknown. {advice}")


def _closest(key: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key[:100].lower(), known, 1, cutoff=0.7)), None)
