"""Reads cluster files and TF_CONFIG, which people type as JSON or YAML."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import yaml

from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.limits import (
    MAX_CLUSTER_FILE_BYTES,
    MAX_CLUSTER_FILE_DEPTH,
    MAX_CLUSTER_FILE_VALUES,
)
from opmesh_runtime.membership.spec import ClusterSpec, ServerDef, task_index

_KEYS = ("cluster", "device_filters", "version", "task")
_TASK_KEYS = ("type", "index")
# What TensorFlow and its launchers also put in TF_CONFIG, and `apply --json` in its output.
_IGNORED_KEYS = ("changes", "environment", "job", "rpc_layer", "service", "session_master", "trial")
_IGNORED_TASK_KEYS = ("cloud", "trial")
#: The jobs whose names mean something to opmesh.
_OWN_JOBS = ("chief", "worker", "ps", "evaluator")
_EXAMPLE = '{"cluster": {"worker": ["host:7471"]}}'

_NULLS = ("", "~", "null", "Null", "NULL")
_TOO_DEEP = "It is nested too deeply to describe a cluster."
_SLASH_COMMENT = re.compile(r"(?<!\S)//")

# YAML would take [::1] for a list. No list of addresses looks like that, so it is safe to quote.
_BARE_IPV6 = re.compile(
    r"""
    "[^"\n]*" | '[^'\n]*' | \#.*
    | (?<![^\s,\[{]) (?P<address>
        (?:grpc://)? \[ [0-9a-f]{0,4} (?::[0-9a-f.]{0,15}){2,8} (?:%[\w.-]+)? \] [^\s,\]}"\\]*
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class TfConfig:
    cluster: ClusterSpec
    task_type: str | None
    task_id: int | None


def read_server_def(data: bytes | str) -> ServerDef:
    """Reads a cluster file, whose version it ignores. Raises ValueError for anything wrong."""
    return normalize(read_unnormalized(data))


def read_unnormalized(data: bytes | str) -> ServerDef:
    """Like `read_server_def`, but each job keeps the case that it was typed in."""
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
    """Applies `normalize_job` to the cluster and its filters. `running` are the known jobs."""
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
    """The known or built-in job that differs from this one only in case, or else this one."""
    if job in known:
        return job
    return next((name for name in (*known, *_OWN_JOBS) if name.lower() == job.lower()), job)


def normalize_jobs(cluster: ClusterSpec, known: Collection[str] = ()) -> ClusterSpec:
    """Applies `normalize_job` to each job of the cluster."""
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
    fields = _load_document(data)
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


def _load_document(data: bytes | str) -> Any:
    """Gives dicts and lists of plain values, or None for an empty text. Raises ValueError.

    YAML's scalars stay strings: left to itself, it reads 10:22 as 622, 010 as 8 and `no` as False.
    """
    if isinstance(data, bytes):
        # Only a comment can rightly hold anything but ASCII.
        data = data.decode(json.detect_encoding(data), errors="replace")
    text = data.lstrip("\ufeff").replace("\xa0", " ")
    try:
        try:
            return json.loads(text, object_pairs_hook=_mapping)
        except json.JSONDecodeError as not_json:
            return _load_yaml(text, not_json)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _load_yaml(text: str, not_json: json.JSONDecodeError) -> Any:
    text = _SLASH_COMMENT.sub("#", text)
    in_braces = text.lstrip().startswith("{")
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        content = line.lstrip()
        if "\t" in line.removesuffix(content) and content[:1] not in "#" and not in_braces:
            raise ValueError(f"Line {number} is indented with a tab. YAML needs spaces.")
        line = line.replace("\t", " ")
        lines.append(_BARE_IPV6.sub(lambda m: f'"{m[0]}"' if m["address"] else m[0], line))
    try:
        root = yaml.compose("\n".join(lines), Loader=yaml.BaseLoader)
    # Its scanner passes escapes such as \UFFFFFFFF to chr(), and numbers to int(), unchecked.
    except (yaml.YAMLError, OverflowError, ValueError) as not_yaml:
        if in_braces:
            raise ValueError(f"It is not valid JSON: {not_json}.") from None
        raise ValueError(f"It is neither JSON nor YAML: {_describe(not_yaml)}.") from None
    return None if root is None else _plain(root, 0, itertools.count(1))


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        return f"{problem}, on line {error.problem_mark.line + 1}"
    if not isinstance(error, yaml.YAMLError):
        return "an escape or a number in it is out of range"
    return str(error).splitlines()[0]


def _mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip() in mapping:
            raise ValueError(f"The key {reprlib.repr(key)} is given twice. Keep one of them.")
        mapping[key.strip()] = value
    return mapping


def _plain(node: yaml.Node, depth: int, count: Iterator[int]) -> Any:
    """Turns YAML's nodes into plain values. It constructs no objects, whatever their tags say."""
    if next(count) > MAX_CLUSTER_FILE_VALUES:
        raise ValueError(
            f"With its aliases expanded, it has over {MAX_CLUSTER_FILE_VALUES:,} values."
        )
    if depth > MAX_CLUSTER_FILE_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1, count) for item in node.value]
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"The key on line {key.start_mark.line + 1} is not a name.")
    return _mapping((key.value, _plain(value, depth + 1, count)) for key, value in node.value)
