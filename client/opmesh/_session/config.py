"""The functions of `om.config`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opmesh._session import process
from opmesh._session.ambient import current_client
from opmesh._session.settings import settings
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.devices.configuration import CPU, Configuration, Physical
from opmesh_runtime.devices.discovery import hardware


class DeviceName(str):
    """A string that names a device, from `om.config`'s lists."""

    @property
    def name(self) -> str:
        """The same, as a plain string."""
        return str.__str__(self)

    @property
    def device_type(self) -> str:
        """One of "CPU", "GPU" and "XLA"."""
        return self.rsplit(":", 2)[-2]


@dataclass(frozen=True)
class LogicalDeviceConfiguration:
    """One part of a physical device.

    Attributes:
        memory_limit: In MiB. A part of a GPU needs one, and a part of the CPU takes none.
    """

    memory_limit: float | None = None


def list_physical_devices(type: str | None = None) -> list[DeviceName]:
    """The hardware that this process can offer, of one type or all. It counts as no use."""
    return _of_type(_physical_devices(), type)


def list_logical_devices(type: str | None = None) -> list[DeviceName]:
    """This process's devices by full name, of one type or all. It counts as their first use."""
    return _of_type(map(DeviceName, current_client().engine.devices), type)


def set_logical_device_configuration(
    device: str, logical_devices: Sequence[LogicalDeviceConfiguration]
) -> None:
    """Splits a physical device. After the first use of this process's devices, it cannot change."""
    physical = _physical(device)
    if not all(isinstance(part, LogicalDeviceConfiguration) for part in logical_devices):
        raise TypeError("logical_devices must be a list of om.config.LogicalDeviceConfiguration.")
    limits = [part.memory_limit for part in logical_devices]
    _change("Logical devices", settings.devices.split(physical, limits))


def get_logical_device_configuration(device: str) -> list[LogicalDeviceConfiguration] | None:
    """How a physical device is split, or None if that has not been set."""
    limits = settings.devices.splits.get(_physical(device))
    return None if limits is None else list(map(LogicalDeviceConfiguration, limits))


def set_visible_devices(devices: str | Iterable[str], type: str | None = None) -> None:
    """Chooses the physical devices to use, of one type or all. The CPU cannot be hidden."""
    chosen = list(map(_physical, [devices] if isinstance(devices, str) else devices))
    among = list(map(_physical, list_physical_devices(type)))
    if type is not None and CPU in among and CPU not in chosen:
        raise ValueError("The CPU cannot be hidden: it is the host of every other device.")
    _change("Visible devices", settings.devices.show(chosen, among))


def set_memory_growth(device: str, enable: bool) -> None:
    """Whether a GPU's memory grows in place, which fragments less than adding blocks does.

    By their first use, it must be the same for all visible GPUs that are not split.
    """
    _change("Memory growth", settings.devices.grow(_physical(device), bool(enable)))


def get_memory_growth(device: str) -> bool:
    """Whether memory growth has been set on a physical device."""
    return _physical(device) in settings.devices.growing


def set_soft_device_placement(enabled: bool) -> None:
    """Whether a missing device of this process falls back to its CPU:0. It is off at first."""
    settings.soft_placement = bool(enabled)


def get_soft_device_placement() -> bool:
    """Whether soft placement is on."""
    return settings.soft_placement


def set_log_device_placement(enabled: bool) -> None:
    """Whether to print, on stderr, the device of each op and function that opmesh places."""
    settings.log_placement = bool(enabled)


def set_device_policy(policy: str) -> None:
    """What an op does with inputs on another device: "silent" copies them, "explicit" raises."""
    if policy not in ("silent", "explicit"):
        raise ValueError(f'The device policy is "silent" or "explicit", not {policy!r}.')
    settings.explicit_copies = policy == "explicit"


def _of_type(devices: Iterable[DeviceName], type: str | None) -> list[DeviceName]:
    wanted = DeviceSpec(device_type=type).device_type
    return [device for device in devices if wanted in (None, device.device_type)]


def _physical_devices() -> dict[DeviceName, Physical]:
    return {DeviceName("/physical_device:{}:{}".format(*device)): device for device in hardware()}


def _physical(device: str) -> Physical:
    found = _physical_devices().get(DeviceName(device)) if isinstance(device, str) else None
    if found is None:
        raise ValueError(f"{device!r} is not one of om.config.list_physical_devices().")
    return found


def _change(what: str, wanted: Configuration) -> None:
    client = process.existing()
    if client is not None and client.engine.devices_in_use:
        used = tuple(device.part for device in client.engine.devices.values())
        try:
            same = wanted.parts(hardware()) == used
        except ValueError:
            same = False
        if not same:
            raise FailedPreconditionError(
                f"{what} cannot be modified after the first use of this process's devices. "
                "Configure them at the start of the program, or call om.reset() first."
            )
    settings.devices = wanted
