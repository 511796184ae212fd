"""What a client knows of one engine that it issues work to."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import TYPE_CHECKING

from opmesh._session.handle import Storage
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.ids import random_id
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
        self._devices: dict[str, PeerDevice] = {}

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
