"""The fast path, on which the processes of one host agree on a small instance and swap its data.

It succeeds only if every process comes soon, with the same signature. In any other case nothing has
happened, and each goes to the leader, which alone finds faults and explains them.
"""

from __future__ import annotations

import fcntl
import os
import threading
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from opmesh_runtime.base.promise import current_token
from opmesh_runtime.collectives.control.backend import FAST_PATH_BYTES, PEER_TIMEOUT, FastPathMember
from opmesh_runtime.tensors import shared_memory
from opmesh_runtime.tensors.shared_memory import Segment, Semaphore

# With many members each can bring less than FAST_PATH_BYTES, since each reads all the buffers.
_READ_BYTES = 8 << 20

# Each process has an entry: a semaphore, these three bytes, and then its signature.
_STATE, _BYPASSING, _IS_SOURCE, _SIGNATURE = range(
    shared_memory.SEMAPHORE_BYTES, shared_memory.SEMAPHORE_BYTES + 4
)
_ENTRY_BYTES = 512
_IDLE, _WAITING, _MATCHED, _REJECTED = range(4)
# The first bytes of all say that it is closed, that a process has left, and that one is
# handing out an outcome.
_CLOSED, _PEER_LEFT, _DECIDING = range(3)
_HEADER_BYTES = 64
_VIEWS_KEPT = 256


class SharedMemoryFastPath:
    """A `FastPath` in a segment that has one entry and two slots for each process.

    A lock on the segment's file guards the entries, and is freed if its holder is killed.
    """

    def __init__(self, segment: Segment, rank: int, size: int) -> None:
        self._segment, self._memory, self._rank = segment, segment.memory, rank
        self._entries = [_HEADER_BYTES + process * _ENTRY_BYTES for process in range(size)]
        self._entry = self._entries[rank]
        self._signals = [Semaphore(segment.address + entry, segment) for entry in self._entries]
        self._limit = min(FAST_PATH_BYTES, _READ_BYTES // size)
        self._file_lock = threading.Lock()  # The file's lock does not keep threads apart.
        self._bypass_lock = threading.Lock()  # Ctrl-C can leave the one above held for good.
        self._bypassing = 0
        self._busy = threading.Lock()  # Held by the thread in `exchange`, and guards the rest.
        # Slots alternate, since one process may be ahead of another's reading by a round.
        self._round = 0
        self._views: dict[object, list[Tensor]] = {}

    @staticmethod
    def bytes_for(size: int) -> int:
        return _slots_start(size) + 2 * size * FAST_PATH_BYTES

    def initialize(self) -> None:
        for signal in self._signals:
            signal.initialize()

    @property
    def peer_left(self) -> bool:
        return bool(self._memory[_PEER_LEFT])

    def leave(self) -> None:
        self._memory[_CLOSED] = self._memory[_PEER_LEFT] = 1

    def exchange(
        self, signature: bytes, buffer: Tensor, is_source: bool | None, member: FastPathMember
    ) -> Tensor | None:
        fits = buffer.nbytes <= self._limit and len(signature) < _ENTRY_BYTES - _SIGNATURE
        usable = fits and not self._bypassing and not self._memory[_CLOSED]
        if not usable or not self._busy.acquire(blocking=False):
            return None
        try:
            buffers = self._slots(buffer)
            buffers[self._rank].copy_(buffer)
            if not self._post_and_wait(signature + b"\n", is_source, member.check):
                return None
            self._round ^= 1
            return member.combine(buffers, self._memory[self._entry + _IS_SOURCE])
        except BaseException:
            self._memory[_CLOSED] = 1  # Ctrl-C leaves no telling whether the others have its data.
            raise
        finally:
            self._busy.release()

    def bypass(self, change: int) -> None:
        with self._bypass_lock:
            self._bypassing += change
            self._memory[self._entry + _BYPASSING] = self._bypassing > 0
        if change > 0:
            self._withdraw()

    def _post_and_wait(
        self, signature: bytes, is_source: bool | None, check: Callable[[Sequence[int]], None]
    ) -> bool:
        memory, entry, token = self._memory, self._entry, current_token.get()
        if not self._lock():
            return False
        try:
            if any(memory[other + _BYPASSING] for other in self._entries):
                return False
            memory[entry + _SIGNATURE : entry + _SIGNATURE + len(signature)] = signature
            memory[entry + _IS_SOURCE], memory[entry + _STATE] = bool(is_source), _WAITING
            if all(memory[other + _STATE] == _WAITING for other in self._entries):
                self._decide(signature, is_source is not None)
        finally:
            self._unlock()
        signal = self._signals[self._rank]
        if not signal.take():
            # The canceller withdraws at once, because it may go on to use the same keys again.
            if token is not None:
                token.add(self._withdraw)
            try:
                if not signal.wait(PEER_TIMEOUT):
                    self._withdraw()
                    # Once closed, it cannot withdraw, and others may already have been matched.
                    while memory[_DECIDING] and memory[entry + _STATE] == _WAITING:
                        check(())
                        time.sleep(PEER_TIMEOUT)
                    signal.take()
            finally:
                if token is not None:
                    token.remove(self._withdraw)
        return memory[entry + _STATE] == _MATCHED

    def _decide(self, signature: bytes, has_source: bool) -> None:
        memory, entries = self._memory, self._entries
        sources = [rank for rank, entry in enumerate(entries) if memory[entry + _IS_SOURCE]]
        same = all(
            memory[entry + _SIGNATURE : entry + _SIGNATURE + len(signature)] == signature
            for entry in entries
        )
        memory[_DECIDING] = 1  # First, so that whoever leaves a closed segment is seen, or waits.
        agreed = same and len(sources) == has_source and not memory[_CLOSED]
        outcome = _MATCHED if agreed else _REJECTED
        for entry, signal in zip(entries, self._signals, strict=True):
            memory[entry + _IS_SOURCE], memory[entry + _STATE] = sum(sources[:1]), outcome
            signal.post()
        memory[_DECIDING] = 0

    def _withdraw(self, _: object = None) -> None:
        """Sends every process that is waiting to the leader."""
        if not self._lock():
            return
        try:
            for entry, signal in zip(self._entries, self._signals, strict=True):
                if self._memory[entry + _STATE] == _WAITING:
                    self._memory[entry + _STATE] = _REJECTED
                    signal.post()
        finally:
            self._unlock()

    def _lock(self) -> bool:
        """Takes the lock. False if the fast path is closed, as once a frozen process keeps it."""
        deadline = 0.0
        while not self._memory[_CLOSED]:
            if self._file_lock.acquire(blocking=False):
                try:
                    fcntl.flock(self._segment.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                except BlockingIOError:
                    self._file_lock.release()
            deadline = deadline or time.monotonic() + 1.0
            if time.monotonic() > deadline:
                self._memory[_CLOSED] = 1
            os.sched_yield()
        return False

    def _unlock(self) -> None:
        fcntl.flock(self._segment.fd, fcntl.LOCK_UN)
        self._file_lock.release()

    def _slots(self, like: Tensor) -> list[Tensor]:
        key, size = (self._round, like.dtype, like.shape), len(self._entries)
        if (views := self._views.get(key)) is None:
            if len(self._views) >= _VIEWS_KEPT:
                self._views.clear()
            first = _slots_start(size) + self._round * size * FAST_PATH_BYTES
            slots = (
                self._segment.bytes(first + n * FAST_PATH_BYTES, FAST_PATH_BYTES)
                for n in range(size)
            )
            views = [slot[: like.nbytes].view(like.dtype).view(like.shape) for slot in slots]
            self._views[key] = views
        return views


def _slots_start(size: int) -> int:
    return -(-(_HEADER_BYTES + size * _ENTRY_BYTES) // 4096) * 4096
