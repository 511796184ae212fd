"""The samples of a run, and how they stand against the targets."""

from __future__ import annotations

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.entries import contestant_of
from benchmarks.rows import FASTEST, OURS, UNITS, Target

# Ends the name under which a system's failure is kept, if that came after its last row.
AFTERWARDS = ": afterwards"


@dataclass(frozen=True)
class Verdict:
    value: float
    against: str | None
    met: bool


@dataclass
class Results:
    """Samples, and the reasons for missing ones, by row and then by system."""

    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    missing: dict[str, dict[str, str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    #: Like `missing`, for what this machine has no means to try.
    skipped: dict[str, dict[str, str]] = field(default_factory=dict)
    #: The kinds of processor on which the samples were taken.
    processors: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Results:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)))

    def update(self, newer: Results) -> None:
        """Whatever the newer results tried replaces what is here, even if it failed."""
        for row, samples in newer.samples.items():
            self.samples.setdefault(row, {}).update(samples)
            for system in samples:
                for name in (system, system + AFTERWARDS):
                    self.missing.get(row, {}).pop(name, None)
        for row, reasons in newer.missing.items():
            self.missing.setdefault(row, {}).update(reasons)
            for system in reasons:
                self.samples.get(row, {}).pop(system, None)
        for row, reasons in newer.skipped.items():
            self.skipped.setdefault(row, {}).update(reasons)
        for row, reasons in self.skipped.items():
            for system in (*self.samples.get(row, {}), *self.missing.get(row, {})):
                reasons.pop(system, None)
        self.versions.update(newer.versions)
        self.processors += [each for each in newer.processors if each not in self.processors]

    def median(self, row: str, system: str) -> float | None:
        samples = self.samples.get(row, {}).get(system)
        return statistics.median(samples) if samples else None

    def speed(self, row: str, system: str) -> float | None:
        """How many times as fast opmesh is."""
        ours, theirs = self.median(row, OURS), self.median(row, system)
        if ours is None or theirs is None:
            return None
        return ours / theirs if UNITS[row] in ("per s", "GB/s") else theirs / ours

    def fastest_peer(self, row: str) -> str | None:
        speeds = {
            system: speed
            for system in self.samples.get(row, {})
            if contestant_of(system) not in (OURS, "floor") and (speed := self.speed(row, system))
        }
        return min(speeds, key=speeds.__getitem__, default=None)

    def judge(self, row: str, target: Target) -> Verdict | None:
        """None if either side has not been measured."""
        against = self.fastest_peer(row) if target.against == FASTEST else target.against
        if target.kind == "excess":
            ours, theirs = self.median(row, OURS), self.median(row, against) if against else 0.0
            if ours is None or theirs is None:
                return None
            return Verdict(ours - theirs, against, ours - theirs <= target.bound)
        if against is None or (speed := self.speed(row, against)) is None:
            return None
        if target.kind == "speed":
            return Verdict(speed, against, speed >= target.bound)
        return Verdict(1 / speed, against, 1 / speed <= target.bound)
