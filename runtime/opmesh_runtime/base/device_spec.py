"""The names of tasks and devices."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

from opmesh_runtime.base.limits import MAX_DEVICES, check_name

LOCAL_TASK = "/job:localhost/replica:0/task:0"

_TYPES = {"CPU": "CPU", "GPU": "GPU", "CUDA": "GPU", "XLA": "XLA", "TPU": "XLA"}
# A packed handle's device has a name, but no task offers one.
_NAMED_TYPES = {**_TYPES, "COMPOSITE": "COMPOSITE"}
_JOB = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_NUMBER = re.compile(r"[0-9]{1,9}")


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    """A device's name, or any part of one. `str()` gives the canonical form.

    Attributes:
        job: Such as "worker". Each field is None where the name leaves it open.
        replica: 0 in every full name. It has nothing to do with a strategy's replicas.
        task: The task's index in its job.
        device_type: "CPU", "GPU" or "XLA". "CUDA" and "TPU" are read as the last two.
        device_index: The device's index among the task's devices of that type.

    Example:
        >>> str(om.DeviceSpec.from_string("job:worker/cpu:0"))
        '/job:worker/device:CPU:0'
    """

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        if self.device_type is not None:
            object.__setattr__(self, "device_type", _device_type(self.device_type))

    @staticmethod
    def from_string(name: str) -> DeviceSpec:
        """Parses a name. Every part is optional, and `*` leaves one open."""
        if not isinstance(name, str):
            raise TypeError(
                f'A device name is a string such as "/job:worker/task:0", '
                f"not {type(name).__name__}."
            )
        return _parse(name)

    def merge(self, other: DeviceSpec) -> DeviceSpec:
        """Takes the fields that `other` sets, and this one's for the rest."""
        return DeviceSpec(
            self.job if other.job is None else other.job,
            self.replica if other.replica is None else other.replica,
            self.task if other.task is None else other.task,
            self.device_type if other.device_type is None else other.device_type,
            self.device_index if other.device_index is None else other.device_index,
        )

    def __str__(self) -> str:
        parts = (("job", self.job), ("replica", self.replica), ("task", self.task))
        name = "".join(f"/{key}:{value}" for key, value in parts if value is not None)
        if self.device_type is None and self.device_index is None:
            return name
        index = "*" if self.device_index is None else self.device_index
        return f"{name}/device:{self.device_type or '*'}:{index}"


def matches(part: DeviceSpec, full: DeviceSpec) -> bool:
    """Says whether `full` has the same value in each field that `part` sets."""
    return (
        part.job in (None, full.job)
        and part.replica in (None, full.replica)
        and part.task in (None, full.task)
        and part.device_type in (None, full.device_type)
        and part.device_index in (None, full.device_index)
    )


def task_name(name: str) -> str:
    """The full name of the task in `name`, which must have a job. No index means 0."""
    spec = DeviceSpec.from_string(name)
    if spec.job is None:
        raise ValueError(f'{name!r} names no job. A task is named like "/job:worker/task:0".')
    return _task_of(spec)


def short_task(task: str) -> str:
    """A task's full name as users write it: "/job:worker/task:0"."""
    return task.replace("/replica:0/", "/")


def host_of(device: str) -> str:
    """The full name of the CPU:0 of a device's task. No job means this process."""
    return f"{_task_of(DeviceSpec.from_string(device))}/device:CPU:0"


def check_job(job: str) -> str:
    """Returns `job` if workers may take that name, and raises ValueError if not."""
    if not isinstance(job, str) or not _JOB.fullmatch(job) or len(job) > 63:
        raise ValueError(
            f"{job!r:.100} is not a job name. "
            "Use a letter, then up to 62 letters, digits, '_' or '-'."
        )
    if job == "localhost":
        raise ValueError("The job name 'localhost' stands for the client. Choose another.")
    return job


def parse_devices(spec: str) -> tuple[tuple[str, int | None], ...]:
    """Reads a `--devices` value such as "cpu:1,gpu" as (type, count) pairs.

    A type with no count asks for all that there are, and an empty value for whatever is found.
    """
    if not isinstance(spec, str):
        raise TypeError(f'Devices are a string such as "cpu:2", not {type(spec).__name__}.')
    check_name(spec, "A list of devices")
    counts: dict[str, int | None] = {}
    for part in spec.split(",") if spec.strip() else ():
        word, colon, count = part.strip().partition(":")
        device_type = _TYPES.get(word.upper())
        if device_type is None:
            problem = f"{word!r} is not cpu, gpu or xla"
        elif device_type in counts:
            problem = f"it has {word} twice"
        elif colon and not (_NUMBER.fullmatch(count) and 1 <= int(count) <= MAX_DEVICES):
            problem = f"{count!r} is not a count from 1 to {MAX_DEVICES}"
        else:
            counts[device_type] = int(count) if colon else None
            continue
        raise ValueError(
            f"{spec!r} is not a list of devices: {problem}. "
            f'Write types and how many of each, like "cpu:2", "gpu" or "cpu:1,xla:4".'
        )
    return tuple(counts.items())


def _task_of(spec: DeviceSpec) -> str:
    return f"/job:{spec.job or 'localhost'}/replica:{spec.replica or 0}/task:{spec.task or 0}"


@functools.lru_cache(maxsize=8192)
def _parse(name: str) -> DeviceSpec:
    check_name(name, "A device's name")
    fields: dict[str, Any] = {}
    try:
        for part in filter(None, name.split("/")):
            found = _parse_part(part)
            if fields.keys() & found.keys():
                raise ValueError(f"{part!r} repeats an earlier part")
            fields.update(found)
        return DeviceSpec(**fields)
    except ValueError as problem:
        raise ValueError(
            f"{name!r} is not a device name: {problem}. The form is "
            f'"/job:worker/replica:0/task:0/device:CPU:0", and every part is optional.'
        ) from None


def _parse_part(part: str) -> dict[str, Any]:
    key, _, value = part.partition(":")
    if key == "job":
        if value != "*" and not _JOB.fullmatch(value):
            raise ValueError(f"{value!r} is not a job name")
        return {"job": None if value == "*" else value}
    if key in ("replica", "task"):
        return {key: _index(value)}
    word, colon, index = (value if key == "device" else part).partition(":")
    if key != "device" and word.upper() not in _NAMED_TYPES:
        raise ValueError(f"{key!r} is not job, replica, task, device or a device type")
    return {
        "device_type": None if word == "*" else word,
        "device_index": _index(index) if colon else None,
    }


def _device_type(word: str) -> str:
    if word.upper() not in _NAMED_TYPES:
        raise ValueError(f"the device type {word!r} is not CPU, GPU or XLA")
    return _NAMED_TYPES[word.upper()]


def _index(text: str) -> int | None:
    if text == "*":
        return None
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{text!r} is not an index")
    return int(text)
