"""What Linux counts for a process, and which processes descend from it."""

from __future__ import annotations

import contextlib
import re
import time
from pathlib import Path


def family(pid: int) -> set[int]:
    """The process and all its descendants."""
    parents = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            parents[int(status.parent.name)] = _field(status, "PPid")
    found = {pid}
    while children := {child for child, parent in parents.items() if parent in found} - found:
        found |= children
    return found


def cpu_seconds(pid: int) -> float:
    """Of all its threads. The clock is that of `clock_getcpuclockid`, which Python lacks."""
    return time.clock_gettime(~pid << 3 | 2)


def voluntary_switches(pid: int) -> int:
    """How often the threads that it now has have gone to sleep."""
    total = 0
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            total += _field(status, "voluntary_ctxt_switches")
    return total


def _field(status: Path, name: str) -> int:
    [value] = re.findall(rf"^{name}:\s*(\d+)", status.read_text(), re.MULTILINE)
    return int(value)
