"""What Linux says of a process, which takes no help from the process."""

from __future__ import annotations

import mmap
from pathlib import Path


def resident_bytes(pid: int | str = "self") -> int:
    """0 if it has gone."""
    fields = _stat(pid)
    return int(fields[21]) * mmap.PAGESIZE if fields else 0


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped it. A debugger's stop does not count."""
    return _stat(pid)[:1] == [b"T"]


def _stat(pid: int | str) -> list[bytes]:
    """The fields after its name, of which the first is its state."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
