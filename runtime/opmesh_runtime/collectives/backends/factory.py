"""Chooses and makes the back end of each communicator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from opmesh_protos.v1.common_pb2 import SharedSegment
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.backends.mesh import Connector
from opmesh_runtime.collectives.backends.nccl import NcclBackend
from opmesh_runtime.collectives.backends.shared_memory import MAX_PROCESSES, SharedMemoryBackend
from opmesh_runtime.collectives.backends.sockets import SocketBackend
from opmesh_runtime.collectives.backends.store import CommunicatorStore
from opmesh_runtime.collectives.backends.supervised import SupervisedBackend
from opmesh_runtime.collectives.control.backend import (
    Backend,
    BorrowedBuffer,
    CollectiveWork,
    ConnectRequest,
    FastPath,
    TransportError,
)
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.tensors.shared_memory import Segment
from opmesh_runtime.transport.peer_sockets import PeerSockets


def make_backend(sockets: PeerSockets | None, request: ConnectRequest) -> Backend:
    """The engine's `BackendFactory`: shared memory or sockets, and NCCL between GPUs."""
    rank, size = request.rank, len(request.processes)
    store = functools.partial(
        CommunicatorStore, request.coordinator, request.namespace, request.communicator
    )

    def over_sockets() -> SocketBackend:
        assert sockets is not None
        return SocketBackend(Connector(sockets, request.communicator, request.processes, rank))

    may_share = not request.ring and size <= MAX_PROCESSES
    hosts = AutoBackend(store(), rank, size, over_sockets) if may_share else over_sockets()
    if request.hub is None:
        return hosts
    nccl = NcclBackend(store("nccl/"), rank, size)
    return SupervisedBackend(nccl, hosts, request.hub.device.torch_device)


class AutoBackend:
    """A back end that is shared memory if all processes can use it, and else sockets."""

    chosen: Backend

    def __init__(
        self, store: CommunicatorStore, rank: int, size: int, over_sockets: Callable[[], Backend]
    ) -> None:
        self.ready: Promise[None] = Promise()
        self._store, self._rank, self._size, self._over_sockets = store, rank, size, over_sockets
        self._closed: Promise[None] = Promise()
        threads.spawn(self._choose, "opmesh-connect")

    @property
    def fast_path(self) -> FastPath | None:
        return self.chosen.fast_path

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        return self.chosen.all_reduce(buffer, reduction, timeout, borrowed)

    def reduce_scatter(
        self,
        buffer: Tensor,
        reduction: Reduction,
        lengths: Sequence[int],
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        return self.chosen.reduce_scatter(buffer, reduction, lengths, timeout, borrowed)

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork:
        return self.chosen.broadcast(buffer, root, timeout)

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        return self.chosen.all_gather(buffer, timeout)

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        return self.chosen.all_to_all(buffer, sent, received, timeout)

    def barrier(self, timeout: float) -> CollectiveWork:
        return self.chosen.barrier(timeout)

    def close(self) -> None:
        self._store.abandon()
        self._closed.resolve(None)

    def _choose(self) -> None:
        try:
            shared = self._try_sharing()
        except (OpmeshError, TransportError) as error:
            self.ready.fail(UnavailableError(str(error)))
            return
        chosen = self.chosen = shared or self._over_sockets()
        self._closed.on_done(lambda _: chosen.close())
        self.ready.follow(chosen.ready, lambda _: None)

    def _try_sharing(self) -> SharedMemoryBackend | None:
        store, rank, size = self._store, self._rank, self._size
        if rank == 0:
            segment = Segment.create(SharedMemoryBackend.bytes_for(size))
        else:
            offer = SharedSegment.FromString(store.get("shared memory"))
            if not offer.size:
                return None
            segment = Segment.open(offer)
        with exit_guard:
            backend = None if segment is None else SharedMemoryBackend(segment, rank, size)
        if rank == 0:
            if segment is None or backend is None:
                store.set("shared memory", b"")
                return None
            backend.initialize()
            store.set("shared memory", segment.description.SerializeToString())
        else:
            store.set(f"shared memory/{rank}", b"yes" if backend else b"")
        return backend if all(store.get(f"shared memory/{n}") for n in range(1, size)) else None
