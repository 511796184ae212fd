"""Finds a process's hardware, and makes its logical devices."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.devices import cuda, xla_runtime
from opmesh_runtime.devices.configuration import CPU, DevicePart, Physical, cpus
from opmesh_runtime.devices.device import Device
from opmesh_runtime.devices.xla import XlaDevice

_CLASSES: dict[str, type[Device]] = {"CPU": Device, "GPU": cuda.CudaDevice, "XLA": XlaDevice}


def hardware() -> list[Physical]:
    """The CPU and the GPUs. It does not start CUDA, so the process may still fork."""
    return [CPU, *(("GPU", index) for index in range(torch.cuda.device_count()))]


def offer(
    requested: Iterable[tuple[str, int | None]], first_gpu: int = 0
) -> tuple[DevicePart, ...]:
    """A worker's devices. Every task has a CPU, which is its host.

    A count of None asks for all that there are, and no request at all for whatever is found.
    """
    wanted = dict(requested)
    gpus = len(hardware()) - 1
    if not wanted:
        found = {"GPU": gpus, "XLA": _xla_is_named()}
        wanted = {kind: None for kind, present in found.items() if present}
    parts = list(cpus(wanted.get("CPU") or 1))
    if "GPU" in wanted:
        count = _count("gpu", wanted["GPU"], gpus, _gpu_advice())
        parts += [DevicePart("GPU", (first_gpu + index) % gpus) for index in range(count)]
        for part in parts[-count:]:
            cuda.start(part)
    if "XLA" in wanted:
        available = xla_runtime.start(wanted["XLA"])
        count = _count("xla", wanted["XLA"], available, "Check PJRT_DEVICE and CPU_NUM_DEVICES.")
        parts += [DevicePart("XLA", index) for index in range(count)]
    return tuple(parts)


def preload(requested: Iterable[tuple[str, int | None]]) -> None:
    """Imports what `offer` will need, and starts none of it. Any fault is left for `offer`."""
    wanted = dict(requested)
    if "XLA" in wanted or (not wanted and _xla_is_named()):
        with contextlib.suppress(OpmeshError):
            xla_runtime.load(wanted.get("XLA"))


def start(parts: Sequence[DevicePart]) -> None:
    """Readies devices that another process has found. A GPU starts by itself, at its first use."""
    if count := sum(part.kind == "XLA" for part in parts):
        xla_runtime.start(count)


def exclusive(parts: Sequence[DevicePart]) -> str | None:
    """The name of hardware among them that only one process at a time can use."""
    hardware = os.environ.get("PJRT_DEVICE", "TPU")
    return hardware if hardware != "CPU" and any(part.kind == "XLA" for part in parts) else None


def make_devices(task: str, parts: Sequence[DevicePart]) -> dict[str, Device]:
    devices, numbered = {}, Counter[str]()
    sharing = Counter((part.kind, part.index) for part in parts)
    for part in parts:
        name = f"{task}/device:{part.kind}:{numbered[part.kind]}"
        numbered[part.kind] += 1
        devices[name] = _CLASSES[part.kind](name, part, sharing[part.kind, part.index] == 1)
    return devices


def _xla_is_named() -> bool:
    """Starting XLA takes hold of its hardware, so it is done only where that has been named."""
    return "PJRT_DEVICE" in os.environ and xla_runtime.is_installed()


def _count(word: str, wanted: int | None, available: int, advice: str) -> int:
    if not available or (wanted or 0) > available:
        asked = f"{word}:{wanted}" if wanted else word
        raise InvalidArgumentError(
            f"--devices asks for {asked}, but this worker finds {available or 'none'}. {advice}"
        )
    return wanted or available


def _gpu_advice() -> str:
    if torch.version.cuda is None:
        return f"Its torch {torch.__version__} is built without CUDA: install a CUDA build."
    return "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container its GPUs."
