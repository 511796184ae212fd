"""What a contestant uses to learn its plan, take samples and report them."""

from __future__ import annotations

import functools
import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

PLAN_VARIABLE = "BENCHMARK_PLAN"
MARK = "samples:"
SAMPLES, FEWEST_SAMPLES = 9, 3


@dataclass(frozen=True)
class Plan:
    """Which works to measure and for how long each. A quick plan shrinks the work too."""

    system: str
    works: list[str]
    seconds: float
    quick: bool
    #: The type of the workers' devices.
    device: str = "cpu"
    #: The seconds that a packet takes from one process to another.
    delay: float = 0.0


@functools.cache
def plan() -> Plan:
    return Plan(**json.loads(os.environ[PLAN_VARIABLE]))


def wanted(*works: str) -> bool:
    return any(work in plan().works for work in works)


def sized(full: T, quick: T) -> T:
    return quick if plan().quick else full


def sample(seconds_for: Callable[[int], float]) -> list[float]:
    """Seconds for one repetition, in several samples that together fill the plan's time.

    `seconds_for(count)` does the work that often, and says how long that took without its checks.
    """
    seconds_for(1)  # Pays for whatever is done only once.
    share, count = plan().seconds / SAMPLES, 1
    while (seconds := seconds_for(count)) < share / 3:
        count *= 3
    count = max(1, round(count * share / seconds))
    samples: list[float] = []
    deadline = time.monotonic() + plan().seconds
    while len(samples) < FEWEST_SAMPLES or time.monotonic() < deadline:
        samples.append(seconds_for(count) / count)
    return samples


def repeated(work: Callable[[], object]) -> Callable[[int], float]:
    """For `sample`, where the work's checks cost next to nothing."""

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return time.perf_counter() - start

    return seconds_for


def publish(work: str, samples: list[float], system: str | None = None) -> None:
    """Reports at once, so that a later failure loses nothing."""
    print(f"\n{MARK}{json.dumps([work, system or plan().system, samples])}", flush=True)


def check(value: object, expected: object) -> None:
    if value != expected:
        raise AssertionError(f"Got {value!r:.100}, not {expected!r:.100}.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
