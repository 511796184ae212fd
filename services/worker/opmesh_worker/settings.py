"""The worker's flags."""

from __future__ import annotations

from dataclasses import dataclass

from opmesh_runtime.base.device_spec import check_job, parse_devices
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.limits import MAX_INDEX
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service.flags import Flag, FlagValues, integer, seconds
from opmesh_runtime.service.settings import SHARED_FLAGS, ServiceSettings, listen_flag


def _dialable(text: str) -> Address:
    address = Address.parse(text, any_port=True)
    if address.is_wildcard:
        raise ValueError(f"Nobody can dial {address}. Name the host as other machines know it.")
    return address


_COORDINATOR: Flag[Address | None] = Flag(
    "--coordinator", "HOST:PORT", Address.parse, None, "the cluster's coordinator (required)"
)
_LISTEN = listen_flag(0)
_ADVERTISE: Flag[Address | None] = Flag(
    "--advertise",
    "HOST:PORT",
    _dialable,
    None,
    "how others reach this worker; port 0 stands for the one that it bound (default: as --listen)",
)
_JOB = Flag("--job", "NAME", check_job, "worker", "the job to join (default worker)")
_TASK: Flag[int | None] = Flag(
    "--task",
    "N",
    integer(0, MAX_INDEX),
    None,
    "its index in the job (default: the lowest that no live worker holds)",
)
_DEVICES: Flag[tuple[tuple[str, int | None], ...]] = Flag(
    "--devices",
    "SPEC",
    parse_devices,
    (),
    "the devices to offer, like cpu:2, gpu or xla:4 (default: what it finds)",
)
_FIRST_GPU = Flag(
    "--first-gpu",
    "N",
    integer(0, MAX_INDEX),
    0,
    "which of the machine's GPUs is its GPU:0, counting round (default 0)",
)
_DRAIN_TIMEOUT = Flag(
    "--drain-timeout",
    "S",
    seconds(0, 86400),
    20.0,
    "on SIGTERM, let running work go on for at most this many seconds (default 20)",
)
FLAGS: tuple[Flag[object], ...] = (
    _COORDINATOR,
    _LISTEN,
    _ADVERTISE,
    _JOB,
    _TASK,
    _DEVICES,
    _FIRST_GPU,
    _DRAIN_TIMEOUT,
    *SHARED_FLAGS,
)


@dataclass(frozen=True)
class WorkerSettings:
    service: ServiceSettings
    coordinator: Address
    advertise: Address | None
    job: str
    task: int | None
    devices: tuple[tuple[str, int | None], ...]
    first_gpu: int
    drain_timeout: float

    @staticmethod
    def read(given: FlagValues) -> WorkerSettings:
        coordinator = given.get(_COORDINATOR)
        if coordinator is None:
            raise InvalidArgumentError(
                f"No coordinator is named. Pass {_COORDINATOR.name} HOST:PORT, "
                f"or set {_COORDINATOR.variable}."
            )
        return WorkerSettings(
            coordinator=coordinator,
            advertise=given.get(_ADVERTISE),
            job=given.get(_JOB),
            task=given.get(_TASK),
            devices=given.get(_DEVICES),
            first_gpu=given.get(_FIRST_GPU),
            drain_timeout=given.get(_DRAIN_TIMEOUT),
            service=ServiceSettings.read(given, _LISTEN),
        )
