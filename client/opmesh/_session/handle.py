"""Handles, and the record of their use that keeps reads and writes in program order."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from opmesh_protos.v1 import tensor_pb2
from opmesh_runtime.tensors.meta import Meta

if TYPE_CHECKING:
    from opmesh._session.lane import Lane
    from opmesh._session.peer import PeerDevice

#: A place in a lane: it is reached when that many items are done.
Mark = tuple["Lane", int]


class Use(enum.Enum):
    """What an item does with a handle."""

    READ = enum.auto()
    WRITE = enum.auto()
    #: By a function on another device, which may do either.
    LEND = enum.auto()


class Storage:
    """The queued uses of memory that any number of handles share.

    The lock of its device's link guards it. While one lane has been its only user, `others` is
    None and the hot path just moves `used` and `written` on.
    """

    __slots__ = ("contested", "id", "lane", "others", "shared", "used", "written")

    def __init__(self, id: int, lane: Lane | None = None, position: int = 0) -> None:
        self.id = id
        #: The lane of the last write, that write's position, and that of the lane's last use.
        self.lane = lane
        self.written = self.used = position
        #: The last use in each other lane: a read if it is on this device, and else a loan.
        self.others: dict[Lane, int] | None = None
        #: `others` may hold writes too, because threads wrote at the same moment.
        self.contested = False
        #: State that functions use side by side, such as a variable. Its loans are not recorded.
        self.shared = False

    def marks(self) -> list[Mark]:
        """Every use that may not be done yet."""
        marks = list(self.others.items()) if self.others else []
        if self.lane is not None:
            marks.append((self.lane, self.used))
        return [(lane, position) for lane, position in marks if position > lane.done]

    def note(self, lane: Lane, position: int, use: Use) -> None:
        if use is Use.WRITE:
            earlier = [mark for mark in self.marks() if not lane.follows(*mark)]
            self.lane, self.written, self.used = lane, position, position
            self.others, self.contested = dict(earlier) or None, bool(earlier)
        elif lane is self.lane:
            self.used = position
        elif use is Use.READ or not self.shared:
            others = self.others or {}
            if lane not in others:
                others = {other: at for other, at in others.items() if at > other.done}
            self.others = {**others, lane: position}


class Handle:
    """One reference to a tensor or an object that an engine keeps."""

    __slots__ = ("__weakref__", "_on_drop", "born", "device", "id", "meta", "storage")

    def __init__(self, device: PeerDevice, id: int, meta: Meta, storage: Storage) -> None:
        self.device = device
        self.id = id
        self.meta = meta
        self.storage = storage
        #: Where a view is made. Any other handle is made by a write to its storage.
        self.born: Mark | None = None
        self._on_drop: Callable[[], object] = partial(device.peer.dropped.append, (id, storage))

    # It appends to a deque, on any thread and inside any lock. It runs no Python code, in which a
    # Ctrl-C would be swallowed.
    __del__ = property(attrgetter("_on_drop"))

    def borrow(self) -> None:
        """Makes it stand for someone else's reference, which dropping it does not release."""
        self._on_drop = object

    def own(self) -> None:
        """Undoes `borrow`, once the engine has been asked for one more reference."""
        self._on_drop = partial(self.device.peer.dropped.append, (self.id, self.storage))

    def __deepcopy__(self, memo: Any) -> Handle:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"This refers to state on {self.device.name}, so it cannot be pickled. Pass it to an "
            "om.function, or use om.fetch."
        )

    def waits(self, use: Use) -> list[Mark]:
        """What must be done before such a use."""
        storage = self.storage
        with self.device.peer.lock:
            written = [(storage.lane, storage.written)] if storage.lane else []
            if use is Use.WRITE or storage.contested or (use is Use.LEND and not storage.shared):
                marks = storage.marks()
            else:
                marks = written + [m for m in storage.marks() if m[0].device is not self.device]
        return [*marks, self.born] if self.born else marks

    def describe(self) -> tensor_pb2.Handle:
        return tensor_pb2.Handle(
            id=self.id,
            meta=None if self.meta is OBJECT else self.meta.proto,
            device=self.device.name,
            owner=self.device.peer.link.peer,
            storage=self.storage.id,
            shared=self.storage.shared,
        )


#: Stands in for the layout of what is not a tensor.
OBJECT = Meta()
