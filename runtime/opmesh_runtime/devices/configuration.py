"""Which logical devices a process has, given its hardware and its configuration."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opmesh_runtime.base.limits import MAX_DEVICES

#: A physical device: its type and its index.
Physical = tuple[str, int]
#: The memory limit of each logical device of a split, in MiB.
Split = tuple[float | None, ...]

CPU: Physical = ("CPU", 0)


@dataclass(frozen=True)
class DevicePart:
    """The hardware behind one logical device."""

    kind: str
    index: int = 0
    #: In bytes.
    memory_limit: int | None = None
    growth: bool = False


def cpus(count: int) -> tuple[DevicePart, ...]:
    return (DevicePart("CPU"),) * count


def counts(parts: Iterable[DevicePart]) -> tuple[tuple[str, int], ...]:
    """How many there are of each type, such as `(("CPU", 2),)`."""
    return tuple(Counter(part.kind for part in parts).items())


@dataclass(frozen=True)
class Configuration:
    """What the user has asked of the hardware. A change that breaks a rule is a ValueError."""

    splits: Mapping[Physical, Split] = field(default_factory=dict)
    hidden: frozenset[Physical] = frozenset()
    growing: frozenset[Physical] = frozenset()

    def split(self, device: Physical, limits: Sequence[float | None]) -> Configuration:
        if not 1 <= len(limits) <= MAX_DEVICES:
            raise ValueError(f"A device splits into 1 to {MAX_DEVICES}, not {len(limits)}.")
        if device == CPU and any(limit is not None for limit in limits):
            raise ValueError("A part of the CPU takes no memory limit. Leave memory_limit out.")
        if device != CPU and not all(map(_is_limit, limits)):
            raise ValueError(
                f"Each part of a GPU needs a memory limit, in MiB and above 0, not {list(limits)}."
            )
        return replace(self, splits={**self.splits, device: tuple(limits)})

    def show(self, chosen: Iterable[Physical], among: Iterable[Physical]) -> Configuration:
        """Hides those of `among` that are not chosen."""
        among = frozenset(among)
        return replace(self, hidden=(self.hidden | among) - frozenset(chosen) - {CPU})

    def grow(self, device: Physical, enable: bool) -> Configuration:
        if device[0] != "GPU":
            raise ValueError(f"Memory growth can be set only on a GPU, not on the {device[0]}.")
        if device in self.splits:
            raise ValueError(
                f"Memory growth cannot be set on GPU:{device[1]}, which is split into virtual "
                "devices. Their memory limits decide what they may take."
            )
        growing = self.growing | {device} if enable else self.growing - {device}
        return replace(self, growing=growing)

    def parts(self, hardware: Sequence[Physical]) -> tuple[DevicePart, ...]:
        visible = [device for device in hardware if device not in self.hidden]
        whole = [device for device in visible if device != CPU and device not in self.splits]
        if len({device in self.growing for device in whole}) > 1:
            raise ValueError(
                "Memory growth cannot differ between visible GPUs, since one allocator serves them "
                "all. Set it on each, or hide some with om.config.set_visible_devices."
            )
        return tuple(
            DevicePart(*device, _bytes(limit), device in self.growing and device in whole)
            for device in visible
            for limit in self.splits.get(device, (None,))
        )


def _is_limit(limit: object) -> bool:
    return isinstance(limit, int | float) and not isinstance(limit, bool) and 0 < limit < math.inf


def _bytes(mebibytes: float | None) -> int | None:
    return None if mebibytes is None else int(mebibytes * (1 << 20))
