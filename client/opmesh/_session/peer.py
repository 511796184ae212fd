"""What a client knows of one engine: its devices, and the handles to what they keep.

The record of each handle's uses keeps reads and writes in program order.
"""

from __future__ import annotations

import enum
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from opmesh_protos.v1 import tensor_pb2, worker_pb2
from opmesh_runtime.base import error_codec, use_marker
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.transport.link import Link

if TYPE_CHECKING:
    from opmesh._session.client import Client
    from opmesh._session.lane import Lane

_MAX_SIGNATURES = 8192


class PeerDevice:
    """One device of one incarnation. It compares by identity."""

    __slots__ = ("name", "peer")

    def __init__(self, peer: Peer, name: str) -> None:
        self.peer = peer
        self.name = name


class Peer:
    """One engine as a client knows it. It lasts as long as its link, whose `lock` guards it."""

    def __init__(self, client: Client, link: Link) -> None:
        self.client = client
        self.link = link
        self.outbox = link.outbox
        self.lock = link.outbox.lock
        self.next_id = random_id()
        self.signatures: dict[Hashable, int] = {}
        self._last_signature = 0
        #: The names and sizes of the functions that it has, least recently called first.
        self.functions: OrderedDict[bytes, tuple[str, int]] = OrderedDict()
        # Finalizers append to these two without the lock.
        self.dropped: deque[tuple[int, Storage]] = deque()
        self.dropped_lanes: deque[Lane] = deque()
        #: The requests of cancellations and reports that it has not confirmed, and of the calls
        #: that those cancel. No lock: each access is atomic.
        self.unwanted: set[int] = set()
        self._devices: dict[str, PeerDevice] = {}
        #: Whether it is a worker that has yet to be given any work.
        self.unused = bool(link.peer.address)

    def note_use(self) -> None:
        self.unused = False
        use_marker.touch()

    def device(self, name: str) -> PeerDevice:
        return self._devices.get(name) or self._devices.setdefault(name, PeerDevice(self, name))

    @property
    def leaving(self) -> bool:
        """Whether it has said that it is about to go. It may have gone since."""
        return self.link.drain.announced.done

    @property
    def unavailable(self) -> OpmeshError | None:
        """Why it is gone or is about to go, if it is."""
        return self.link.error or self.link.drain.announced.error

    @property
    def repr_suffix(self) -> str:
        """For the end of a `repr`: why what it held is gone, or nothing."""
        return ", closed" if self.client.closed else ", lost" if self.link.error else ""

    def check(self) -> None:
        if self.link.error is not None:
            raise error_codec.fresh(self.link.error)

    def new_id(self) -> int:
        with self.lock:
            self.next_id += 1
            return self.next_id - 1

    def define(self, key: Hashable, signature: worker_pb2.Signature) -> int:
        """Interns a signature. The caller holds `lock`."""
        item = worker_pb2.Item(signature=signature)
        # An interrupt may leave ids unrecorded, so they are counted apart from the dict.
        number = self._last_signature = self._last_signature % _MAX_SIGNATURES + 1
        if number == 1:
            self.signatures = {}
        item.signature.id, item.signature.reset = number, not self.signatures
        self.link.send(item)
        self.signatures[key] = number
        return number

    def release_dropped(self) -> None:
        """Queues the release of each dropped handle, behind the last uses of its memory."""
        outbox, dropped = self.outbox, self.dropped
        later: dict[tuple[tuple[int, int], ...], list[int]] = {}
        with self.lock:
            while dropped:
                id, storage = dropped.popleft()
                lane = storage.lane
                if lane is not None and lane.id == outbox.run_lane and storage.others is None:
                    outbox.words += (0, id)
                else:
                    # A function on another engine keeps its handles alive for itself.
                    after = tuple((m.id, at) for m, at in storage.marks() if m.peer is self)
                    later.setdefault(after, []).append(id)
            for after, ids in later.items():
                places = [worker_pb2.LanePosition(lane=lane, position=at) for lane, at in after]
                self.link.send(worker_pb2.Item(release=worker_pb2.Release(ids=ids, after=places)))

    def sweep(self) -> None:
        with self.lock:
            self.release_dropped()
            while self.dropped_lanes:
                self.dropped_lanes.popleft().close(cancel=False)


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
