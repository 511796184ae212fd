"""What a call and a step cost opmesh in thread hand-offs and bytecodes, which no processor changes.

It uses only the public API, so that it can measure other versions too.
"""

import functools
import importlib
import itertools
import os
import resource
from collections.abc import Callable

import opmesh as om
from benchmarks import processes, training
from benchmarks.contestants.with_opmesh import WORKERS, increment, start_training
from benchmarks.measuring import FEWEST_SAMPLES, check, publish, sized, wanted

STEP = "step h=64"


def own_switches() -> int:
    """Unlike /proc, this includes the threads that have ended."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def start_counting() -> None:
    """A captured module of ours would travel by value, and each call would get a new counter."""
    importlib.import_module("benchmarks.bytecodes").start()


def own_bytecodes() -> int:
    return int(importlib.import_module("benchmarks.bytecodes").executed())


def everywhere(read: Callable[[], int]) -> int:
    """The sum over the client and the processes that run its work."""
    return sum(int(om.remote_call(read, target=worker)) for worker in WORKERS) + read()


def call(count: int) -> None:
    with om.device(WORKERS[0]):
        for number in range(count):
            check(increment(number), number + 1)


def measure(row: str, total: Callable[[], int], work: Callable[[int], None], count: int) -> None:
    total()  # The first reading also sends the function that reads.
    samples = []
    for _ in range(FEWEST_SAMPLES):
        first, before = total(), total()  # They differ by what a reading itself costs.
        work(count)
        samples.append((total() - before - (before - first)) / count)
    check(min(samples) > 0, True)
    publish(row, samples)


def main() -> None:
    with om.local_cluster(workers=2) as cluster:
        working = {om.remote_call(os.getpid, target=worker) for worker in WORKERS}
        families = [processes.family(cluster.pid(worker)) for worker in WORKERS]
        supervising = set(itertools.chain(*families)) - working
        train = functools.cache(lambda: start_training(STEP))
        losses: dict[int, float] = {}

        def step(count: int) -> None:
            losses[max(losses, default=0) + count] = train()(count)

        def hand_offs() -> int:
            return everywhere(own_switches) + sum(map(processes.voluntary_switches, supervising))

        # Replicas check for drift at every eighth run, so each count is a multiple of that.
        works = {"a call": call, "a step": step}
        for name, work in works.items():
            if wanted(f"hand-offs in {name}", f"bytecodes in {name}"):
                work(32)
            if wanted(row := f"hand-offs in {name}"):
                measure(row, hand_offs, work, sized(256, 16))
        if wanted(*(f"bytecodes in {name}" for name in works)):
            for worker in WORKERS:
                om.remote_call(start_counting, target=worker)
            start_counting()
        for name, work in works.items():
            if wanted(row := f"bytecodes in {name}"):
                measure(row, lambda: everywhere(own_bytecodes), work, sized(64, 8))
    if losses:
        training.check_losses(training.job_of(STEP), losses)


if __name__ == "__main__":
    main()
