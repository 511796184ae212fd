"""Memory and semaphores that processes of one user on one host can share."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import queue
import secrets
import time

import torch

from opmesh_protos.v1.common_pb2 import SharedSegment
from opmesh_runtime.base import threads
from opmesh_runtime.compat.dispatch import no_dispatch

_PREFIX = "opmesh-"


def sharing_is_on() -> bool:
    wanted = os.environ.get("OPMESH_SHARED_MEMORY", "").strip().lower()
    return hasattr(os, "memfd_create") and wanted not in ("0", "false", "no", "off")


class Segment:
    """Shared memory in an anonymous file, which others open through `/proc`.

    So it has no name to leave behind after a kill, and does not depend on the size of `/dev/shm`.
    All its pages are allocated when it is made and its size is sealed, so touching it cannot raise
    SIGBUS. It lasts while any process refers to it. Its description is valid while its maker does.
    """

    def __init__(self, fd: int, description: SharedSegment) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115
        self.fd, self.description = fd, description
        self.memory = mmap.mmap(fd, description.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def __del__(self) -> None:
        self._file.close()

    @staticmethod
    def create(size: int) -> Segment | None:
        """None if sharing is off, or there is no room."""
        if not sharing_is_on():
            return None
        name, fd = _PREFIX + secrets.token_hex(16), -1
        try:
            fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.fchmod(fd, 0o600)
            os.posix_fallocate(fd, 0, size)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        except OSError:
            if fd >= 0:
                os.close(fd)
            return None
        return _mapped(fd, SharedSegment(pid=os.getpid(), fd=fd, name=name, size=size))

    @staticmethod
    def open(description: SharedSegment) -> Segment | None:
        """None unless this process really shares a host, and a network, with its maker."""
        path = f"/proc/{description.pid}/fd/{description.fd}"
        if not sharing_is_on() or not description.name.startswith(_PREFIX):
            return None
        try:
            # The name is random, so finding it there is the proof.
            found = os.readlink(path) == f"/memfd:{description.name} (deleted)"
            networks = {os.readlink(f"/proc/{pid}/ns/net") for pid in (description.pid, "self")}
            if not found or len(networks) > 1:
                return None
            fd = os.open(path, os.O_RDWR | os.O_CLOEXEC | os.O_NONBLOCK)
        except OSError:
            return None
        own = SharedSegment()
        own.CopyFrom(description)
        return _mapped(fd, own)

    def bytes(self, start: int, size: int) -> torch.Tensor:
        """A view, which keeps the memory mapped."""
        with no_dispatch(), torch.inference_mode(False):
            return torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=start)


def _mapped(fd: int, description: SharedSegment) -> Segment | None:
    try:
        return Segment(fd, description)
    except (OSError, ValueError, OverflowError):  # No room, or a size that the file does not have.
        return None


def read_process(pid: int, source: int, target: int, size: int) -> bool:
    """Copies from an address in another process. False if the system refuses, as Yama may.

    Two threads share the work, since filling new pages takes as long as copying to them.
    """

    def read(start: int, end: int) -> bool:
        here, there = (_Span(base + start, end - start) for base in (target, source))
        count, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        return bool(
            _blocking.process_vm_readv(pid, here, count, there, count, flags) == end - start
        )

    second: queue.SimpleQueue[bool] = queue.SimpleQueue()
    threads.spawn(lambda: second.put(read(size // 2, size)), "opmesh-copy")
    return read(0, size // 2) & second.get()


_Span = ctypes.c_size_t * 2


#: The room that a semaphore takes, with a cache line to itself.
SEMAPHORE_BYTES = 64
# Waking a sleeping process takes longer than most waits for one that is running.
_SPIN_SECONDS = 0.0003

# These two never block, so they keep the GIL, which could take long to get back.
_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
_Time = ctypes.c_long * 2


class Semaphore:
    """A POSIX semaphore in shared memory. Python's own have names, which outlive a kill."""

    def __init__(self, address: int, owner: object) -> None:
        """`owner` keeps the memory mapped."""
        self._address, self._owner = ctypes.c_void_p(address), owner

    def initialize(self) -> None:
        _quick.sem_init(self._address, 1, 0)

    def post(self) -> None:
        _quick.sem_post(self._address)

    def take(self) -> bool:
        return not _quick.sem_trywait(self._address)

    def wait(self, seconds: float) -> bool:
        """Takes it, unless the time runs out or a signal comes first."""
        spin_until = time.perf_counter() + _SPIN_SECONDS
        while _quick.sem_trywait(self._address):
            if time.perf_counter() > spin_until:
                deadline = _Time(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
                return not _blocking.sem_timedwait(self._address, deadline)
            os.sched_yield()
        return True
