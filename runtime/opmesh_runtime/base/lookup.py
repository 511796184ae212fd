"""Finds things by name on one task, for an engine and for its supervisor alike."""

from __future__ import annotations

from collections.abc import Collection

from opmesh_runtime.base.device_spec import DeviceSpec, matches
from opmesh_runtime.base.errors import InvalidArgumentError, NotFoundError


def find_device(name: str, devices: Collection[str]) -> str:
    """The first of one task's devices that any part of a name matches."""
    try:
        wanted = DeviceSpec.from_string(name)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    for device in devices:
        if matches(wanted, DeviceSpec.from_string(device)):
            return device
    raise InvalidArgumentError(
        f"{name} is an unknown device here. This task has {', '.join(devices)}."
    )


def not_published(device: str, name: str, names: Collection[str]) -> NotFoundError:
    return NotFoundError(
        f"Nothing is published as {name[:200]!r} on {device}. It has {sorted(names)}."
    )
