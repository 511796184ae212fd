"""Moves large values over a link in chunks, straight into the memory that will hold them.

Between processes on one host, the chunks pass through a ring of shared memory. The largest values
are read from the sender's own memory, where the system allows that.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.worker_pb2 import SharedPart
from opmesh_runtime.base.errors import (
    InvalidArgumentError,
    OpmeshError,
    ResourceExhaustedError,
    UnavailableError,
)
from opmesh_runtime.base.limits import MAX_TRANSFER_BYTES, MAX_UNFINISHED_TRANSFERS
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.compat.dispatch import no_dispatch
from opmesh_runtime.tensors import raw
from opmesh_runtime.tensors.codec import INLINE_BYTES
from opmesh_runtime.tensors.shared_memory import Segment, read_process, sharing_is_on
from opmesh_runtime.transport.outbox import WINDOW_BYTES, BulkChunk, Outbox, framed_chunk

# Other items get their turn between chunks, and gRPC moves these faster than one large message.
_CHUNK_BYTES = 2 << 20
# Below this, the answer that frees a slot costs more than shared memory saves.
_SHARED_FROM = 256 << 10
# A value gets its buffer only once this much of it has come, or all. Touching one byte of a buffer
# can commit a huge page, and under a cap on address space an untouched one counts in full.
_BUFFERED_FROM = 1 << 20

#: Each slot costs a message and its answer, and the receiver waits for the first to be filled.
SLOT_BYTES = 8 << 20
_SLOTS = 4
# About this much is read straight from the sender's memory at a time, while other items wait.
_LENT_BYTES = 64 << 20
# The segment begins with each slot's stamp, which changes whenever the slot is taken.
_STAMP = struct.Struct("Q")
_HEADER_BYTES = 4096


@dataclass
class _Incoming:
    size: int
    #: None until enough has come, or if there was no room for it.
    buffer: torch.Tensor | None = None
    filled: int = 0
    #: What has come before the buffer was asked for. None afterwards.
    early: bytearray | None = None

    @staticmethod
    def begun_by(chunk: worker_pb2.Chunk) -> _Incoming:
        early = bytearray() if chunk.size <= MAX_TRANSFER_BYTES else None
        return _Incoming(chunk.size, early=early)


class Transfers:
    """One link's large values. Its reader owns those that arrive, and any thread may ship."""

    def __init__(self, outbox: Outbox, request: Callable[[worker_pb2.Item], Promise[Any]]) -> None:
        self._outbox, self._request = outbox, request
        self._ids = itertools.count(1)
        self._unfinished: dict[int, _Incoming] = {}
        self._complete: dict[int, _Incoming] = {}
        # This process's ring and the answer to its offer. Threads that race only offer it twice.
        self._offer: tuple[Ring, Promise[Any]] | None = None
        self._peer_ring: Segment | None = None
        self._peer_reads = True  # Until the system has not let it read this process's memory.

    def ship(self, data: memoryview) -> int:
        """Queues the bytes, waiting for room as it goes. An item that names them must follow."""
        transfer, start = next(self._ids), 0
        due = self._offer is None and len(data) >= _SHARED_FROM
        if due and sharing_is_on() and (own := own_ring()) is not None:
            self._offer = own, self._request(worker_pb2.Item(offer=own.segment.description))
        unread: deque[Promise[Any]] = deque()
        lent: deque[BulkChunk] = deque()
        try:
            while start < len(data):
                chunk = worker_pb2.Chunk(transfer=transfer, size=len(data))
                rest = data[start:]
                start += (
                    self._lend(chunk, rest)
                    or self._share(chunk, rest, unread)
                    or self._send(chunk, rest, lent)
                )
            if lent:
                lent[-1].released.wait()
        except BaseException:
            for bulk in lent:
                if not bulk.released.done:
                    bulk.data = bytes(len(bulk))  # The caller may free its memory.
            self.abandon(transfer)
            raise
        return transfer

    def abandon(self, transfer: int) -> None:
        """Has the other end drop a transfer. It does nothing to one whose item has been sent."""
        notice = worker_pb2.Chunk(transfer=transfer, abandon=True)
        self._outbox.put(worker_pb2.Item(chunk=notice), flush=True)

    def hand_over(self, data: memoryview) -> int:
        """`ship` for a link whose two ends are one: a single copy."""
        transfer = next(self._ids)
        with no_dispatch(), torch.inference_mode(False):
            buffer = raw.huge_page_empty([len(data)], torch.uint8, "cpu")
        np.copyto(_window(buffer, 0, len(data)), np.frombuffer(data, np.uint8))
        self._complete[transfer] = _Incoming(len(data), buffer, len(data))
        return transfer

    def accept_offer(self, offer: common_pb2.SharedSegment) -> UnavailableError | None:
        """Takes the other end's ring, or says why not."""
        self._peer_ring = Segment.open(offer) or self._peer_ring
        return None if self._peer_ring else UnavailableError("The two ends share no memory.")

    def receive(self, chunk: worker_pb2.Chunk) -> OpmeshError | None:
        """Takes a chunk. Says so if its value is being dropped, or if it must come another way."""
        if chunk.abandon:
            self._unfinished.pop(chunk.transfer, None)
            self._complete.pop(chunk.transfer, None)
            return None
        incoming = self._complete.get(chunk.transfer) or self._unfinished.pop(chunk.transfer, None)
        incoming = incoming or _Incoming.begun_by(chunk)
        data, shared, peer_ring = chunk.data, chunk.HasField("shared"), self._peer_ring
        start, size = incoming.filled, chunk.shared.size if shared else len(data)
        if shared and (peer_ring is None or not size):
            raise InvalidArgumentError("A chunk is in shared memory that is empty or not accepted.")
        if start + size > incoming.size:
            raise InvalidArgumentError(f"A transfer of {incoming.size} bytes was sent more.")
        incoming.filled += size
        self._store(chunk.transfer, incoming)
        if incoming.early is not None:
            if not shared and incoming.filled < min(incoming.size, _BUFFERED_FROM):
                incoming.early += data
                return None
            incoming.buffer, incoming.early = _buffer(incoming.size, incoming.early), None
        if incoming.buffer is None:
            return _no_room(incoming)
        if not shared:
            raw.keep_freed_memory()
            ctypes.memmove(incoming.buffer.data_ptr() + start, data, size)
        elif peer_ring and chunk.shared.address:
            target = incoming.buffer.data_ptr() + start
            if not read_process(peer_ring.description.pid, chunk.shared.address, target, size):
                incoming.filled = start
                self._complete.pop(chunk.transfer, None)
                self._store(chunk.transfer, incoming)
                return UnavailableError("The sender's memory cannot be read.")
        elif peer_ring and not _read_slot(
            peer_ring, chunk.shared, _window(incoming.buffer, start, size)
        ):
            raise UnavailableError("The other end gave up this link in the middle of a transfer.")
        return None

    def receive_bulk(
        self, chunk: worker_pb2.Chunk, size: int, read_into: Callable[[memoryview], None]
    ) -> None:
        """Reads a chunk's bare bytes into their place. If that fails, it may come again."""
        incoming = self._unfinished.get(chunk.transfer) or _Incoming.begun_by(chunk)
        if not min(_BUFFERED_FROM, left := incoming.size - incoming.filled) <= size <= left:
            raise InvalidArgumentError(f"A transfer of {incoming.size} bytes has no such part.")
        if incoming.early is not None:
            incoming.buffer, incoming.early = _buffer(incoming.size, incoming.early), None
        if incoming.buffer is None:
            discard(size, read_into)
        else:
            read_into(raw.memory_of(incoming.buffer)[incoming.filled :][:size])
        incoming.filled += size
        self._unfinished.pop(chunk.transfer, None)
        self._store(chunk.transfer, incoming)

    def claim(self, transfer: int) -> torch.Tensor:
        incoming = self._complete.pop(transfer, None) or self._unfinished.pop(transfer, None)
        if incoming is not None and incoming.buffer is None and incoming.early is None:
            raise _no_room(incoming)
        if incoming is None or incoming.buffer is None or incoming.filled != incoming.size:
            raise InvalidArgumentError(f"The chunks of transfer {transfer} have not all come.")
        return incoming.buffer

    def clear(self) -> None:
        self._unfinished.clear()
        self._complete.clear()
        self._peer_ring = None

    def _store(self, transfer: int, incoming: _Incoming) -> None:
        if incoming.filled == incoming.size:
            self._complete[transfer] = incoming
        elif len(self._unfinished) < MAX_UNFINISHED_TRANSFERS:
            self._unfinished[transfer] = incoming
        else:
            raise ResourceExhaustedError(
                f"A link may have {MAX_UNFINISHED_TRANSFERS:,} unfinished transfers at most. "
                "Finish or abandon each one."
            )

    def _lend(self, chunk: worker_pb2.Chunk, rest: memoryview) -> int:
        """Has the other end read the next part where it lies, and returns its size, or else 0.

        That saves a copy. It is only for more than the ring holds, whose sender must wait anyway.
        """
        if len(rest) <= _SLOTS * SLOT_BYTES or not self._peer_reads or self._offer is None:
            return 0
        self._offer[1].wait()
        if self._offer[1].error is not None:
            return 0
        part = rest[: _LENT_BYTES if len(rest) > 2 * _LENT_BYTES else None]
        address = np.frombuffer(part, np.uint8).ctypes.data
        lent = worker_pb2.Chunk(transfer=chunk.transfer, size=chunk.size)
        lent.shared.size, lent.shared.address = len(part), address
        read = self._request(worker_pb2.Item(chunk=lent))
        read.wait()
        if isinstance(read.error, UnavailableError):
            self._peer_reads = False
            return 0
        self._outbox.count_bytes(len(part))
        return len(part)

    def _share(self, chunk: worker_pb2.Chunk, rest: memoryview, unread: deque[Promise[Any]]) -> int:
        """Sends the next part through a slot, and returns its size. 0 if that is not possible."""
        if self._offer is None or self._offer[1].value is None or len(rest) < _SHARED_FROM:
            return 0
        own = self._offer[0]
        while (part := own.fill(rest[:SLOT_BYTES])) is None:
            if not unread:
                return 0  # Other transfers have the slots, and their receivers may be frozen.
            unread.popleft().wait()
        chunk.shared.CopyFrom(part)
        self._outbox.count_bytes(part.size)
        unread.append(read := self._request(worker_pb2.Item(chunk=chunk)))
        read.on_done(lambda _: own.free(part))
        return part.size

    def _send(self, chunk: worker_pb2.Chunk, rest: memoryview, lent: deque[BulkChunk]) -> int:
        """Sends the next part in the stream, and returns its size.

        A value's last parts are copied, so that its sender can be one window ahead of the receiver.
        """
        part = rest[:_CHUNK_BYTES]
        raw.keep_freed_memory()
        self._outbox.wait_for_room()
        more = True if len(rest) >= _CHUNK_BYTES else None  # Else it leaves with the item.
        if len(part) <= INLINE_BYTES:
            self._outbox.put_framed(framed_chunk(chunk, part), more)
        elif part.readonly or len(rest) <= WINDOW_BYTES:
            # A short end may go unacknowledged for long, and would keep all the rest alive.
            in_place = part.readonly and len(part) in (_CHUNK_BYTES, chunk.size)
            self._outbox.put_framed(BulkChunk(chunk, part if in_place else bytes(part)), more)
        else:
            lent.append(bulk := BulkChunk(chunk, part))
            self._outbox.put_framed(bulk, more)
        return len(part)


def discard(size: int, read_into: Callable[[memoryview], None]) -> None:
    scratch = memoryview(bytearray(min(size, _CHUNK_BYTES)))
    for start in range(0, size, _CHUNK_BYTES):
        read_into(scratch[: size - start])


def _no_room(incoming: _Incoming) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"There is no room for a value of {incoming.size} bytes.")


def _buffer(size: int, early: bytearray) -> torch.Tensor | None:
    try:
        buffer = raw.huge_page_empty([size], torch.uint8, "cpu")
    except (RuntimeError, TypeError, ValueError):
        return None
    if early:
        ctypes.memmove(buffer.data_ptr(), bytes(early), len(early))
    return buffer


def _window(buffer: torch.Tensor, start: int, size: int) -> np.ndarray:
    # By address, because .numpy() would bar the storage from resizing.
    memory = (ctypes.c_char * size).from_address(buffer.data_ptr() + start)
    return np.frombuffer(memoryview(memory), np.uint8)


class Ring:
    """The slots of shared memory through which this process sends to others on its host.

    One serves all links, so that its pages are always warm. Any thread may use it.
    """

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._free = deque(range(_SLOTS))
        self._stamps = itertools.count(1)

    def fill(self, data: memoryview) -> SharedPart | None:
        """Copies the data into a slot, which is taken until `free`. None if all are."""
        try:
            slot = self._free.pop()
        except IndexError:
            return None
        try:
            part = SharedPart(slot=slot, size=len(data), stamp=next(self._stamps))
            _STAMP.pack_into(self.segment.memory, slot * _STAMP.size, part.stamp)
            np.copyto(_slot_view(self.segment, part), np.frombuffer(data, np.uint8))
        except BaseException:
            self._free.append(slot)
            raise
        return part

    def free(self, part: SharedPart) -> None:
        self._free.append(part.slot)


def _read_slot(segment: Segment, part: SharedPart, target: np.ndarray) -> bool:
    """False if the sender has given up on this link and used the slot for something else."""
    np.copyto(target, _slot_view(segment, part))
    return bool(_STAMP.unpack_from(segment.memory, part.slot * _STAMP.size)[0] == part.stamp)


def _slot_view(segment: Segment, part: SharedPart) -> np.ndarray:
    start = _HEADER_BYTES + part.slot * SLOT_BYTES
    if start + part.size > len(segment.memory):
        raise InvalidArgumentError("A chunk lies outside the shared memory that was offered.")
    return np.frombuffer(segment.memory, np.uint8, part.size, start)


_lock = threading.Lock()  # Guards `_own`.
_own: Ring | None = None


def own_ring() -> Ring | None:
    """Made at first need. None while sharing is off, or there is no room."""
    global _own
    with _lock:
        if _own is None and (segment := Segment.create(_HEADER_BYTES + _SLOTS * SLOT_BYTES)):
            _own = Ring(segment)
        return _own


def _forget_ring() -> None:
    global _own, _lock
    _own, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_ring)
