"""The slots of shared memory through which this process sends large values to its neighbours."""

from __future__ import annotations

import itertools
import os
import struct
import threading
from collections import deque

import numpy as np

from opmesh_protos.v1.worker_pb2 import SharedPart
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.tensors.segment import Segment

#: Each slot costs a message and its answer, and the receiver waits for the first to be filled.
SLOT_BYTES = 8 << 20
_SLOTS = 4
# The segment begins with each slot's stamp, which changes whenever the slot is taken.
_STAMP = struct.Struct("Q")
_HEADER_BYTES = 4096


class Ring:
    """One serves all links, so that its pages are always warm. Any thread may use it."""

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
