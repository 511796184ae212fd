"""The memory of idle services, and what ten times the ops, handles, keys or bytes cost."""

import ctypes
import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

import opmesh as om
from benchmarks import memory
from benchmarks.contestants.with_opmesh import WORKERS, Adder
from benchmarks.measuring import FEWEST_SAMPLES, check, publish, sized, wanted
from benchmarks.rows import BARE, OURS, TENTH

# In MiB. Less than this is the allocators' noise, and would make a ratio of nothing.
RESOLUTION = 1.0


def chain(count: int) -> None:
    check(Adder().add_and_fetch(count), [count] * 4)


def hold(count: int) -> None:
    with om.device(WORKERS[0]):
        one = torch.ones(4)
    handles = [one + index for index in range(count)]
    check([handles[0].tolist(), handles[-1].tolist()], [[1] * 4, [count] * 4])


def fetch_keys(count: int) -> None:
    state = om.to({f"key{index}": torch.tensor(index) for index in range(count)}, WORKERS[0])
    check(om.fetch(state)[f"key{count - 1}"].item(), count - 1)


def move(size: int) -> None:
    tensor = torch.ones(size // 4)
    check(torch.equal(om.fetch(om.to(tensor, WORKERS[0])), tensor), True)


def give_back_memory() -> None:
    """Or else a run would reuse what the last one freed, and seem to need none."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def measure_growth(kind: str, work: Callable[[int], None], tenth: int, pids: list[int]) -> None:
    """The memory is the peak of the client and the worker, above what they had before any run.

    A tenth's time is the mean of ten runs in a row. One alone would end before Python's next full
    collection of garbage, and so pay nothing towards it.
    """

    def milliseconds(size: int) -> float:
        start = time.perf_counter()
        work(size)
        return (time.perf_counter() - start) * 1e3

    def settle() -> None:
        om.remote_call(give_back_memory, target=WORKERS[0])
        give_back_memory()

    if not wanted(f"growth of {kind} in time", f"growth of {kind} in memory"):
        return
    work(8)
    settle()
    before = sum(map(memory.resident, pids))
    for system, size, runs in ((TENTH, tenth, 10), (OURS, 10 * tenth, 1)):
        times, peaks = [], []
        for _ in range(FEWEST_SAMPLES):
            settle()
            for pid in pids:
                memory.forget_peak(pid)
            first = milliseconds(size)
            peaks.append(max(RESOLUTION, sum(map(memory.peak, pids)) - before))
            times.append(statistics.mean([first, *map(milliseconds, [size] * (runs - 1))]))
        publish(f"growth of {kind} in time", times, system)
        publish(f"growth of {kind} in memory", peaks, system)


def bare_torch() -> float:
    code = "import os, torch, benchmarks.memory as m; print(m.resident(os.getpid()))"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    with om.local_cluster(workers=1) as cluster:
        if wanted("idle worker"):
            publish("idle worker", [bare_torch()], BARE)
        worker = om.remote_call(os.getpid, target=WORKERS[0])
        publish("idle worker", [memory.resident(cluster.pid(WORKERS[0])) + memory.resident(worker)])
        publish("idle coordinator", [memory.resident(cluster.pid("coordinator"))])
        pids = [os.getpid(), worker]
        measure_growth("ops", chain, sized(2000, 20), pids)
        measure_growth("handles", hold, sized(2000, 20), pids)
        measure_growth("keys", fetch_keys, sized(5000, 20), pids)
        # Both sizes are beyond the processor's caches, and beyond what malloc keeps for reuse.
        measure_growth("bytes", move, sized(40 << 20, 1 << 16), pids)


if __name__ == "__main__":
    main()
