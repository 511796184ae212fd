"""What the processes hold of the machine, and whether they have given it back."""

import contextlib
import ctypes
import gc
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    threads: int
    descriptors: int
    shared_mib: int
    memory_mib: int

    def __str__(self):
        return "{} threads, {} descriptors, {} MiB shared, {} MiB of memory".format(*self)


# gRPC and the allocator keep pools, whose sizes depend on the busiest moment so far.
_SLACK = Usage(threads=4, descriptors=2, shared_mib=0, memory_mib=64)


def tidy():
    """Gives back the memory that this process has freed, so that only the rest is measured."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def measure(*pids):
    """Their sums, without any that ends meanwhile."""
    figures = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            figures.append(_measure(pid))
    return Usage(*map(sum, zip(*figures, strict=True)))


def _measure(pid):
    process = psutil.Process(pid)
    shared = 0
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "/memfd:" in line or "/dev/shm/" in line:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            shared += end - start
    memory = process.memory_info()
    own = memory.rss - memory.shared  # Without the pages of libraries.
    return Usage(process.num_threads(), process.num_fds(), -(-shared >> 20), own >> 20)


def has_grown(before, after, **slack):
    limits = zip(before, after, _SLACK._replace(**slack), strict=True)
    return any(now > then + more for then, now, more in limits)
