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
from opmesh_runtime.collectives.backends.fast_path import SharedMemoryFastPath
from opmesh_runtime.collectives.backends.nccl import NcclBackend, SupervisedBackend
from opmesh_runtime.collectives.backends.process_group import (
    CommunicatorStore,
    GlooBackend,
    reachable_ip,
)
from opmesh_runtime.collectives.backends.shared_memory import MAX_PROCESSES, SharedMemoryBackend
from opmesh_runtime.collectives.control.backend import (
    Backend,
    BorrowedBuffer,
    CollectiveWork,
    ConnectRequest,
    TransportError,
)
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.tensors.shared_memory import Segment


def make_backend(request: ConnectRequest) -> Backend:
    """The engine's `BackendFactory`: shared memory or Gloo between hosts, and NCCL between GPUs."""
    coordinator, rank, size = request.coordinator, request.rank, len(request.processes)
    peers = [process.address for process in request.processes]
    store = functools.partial(
        CommunicatorStore, coordinator, request.namespace, request.communicator
    )
    find_ip = functools.partial(reachable_ip, peers[rank], coordinator.address, peers)
    hosts = (GlooBackend if request.ring else AutoBackend)(store(), rank, size, find_ip)
    if request.hub is None:
        return hosts
    nccl = NcclBackend(store("nccl/"), rank, size)
    return SupervisedBackend(nccl, hosts, request.hub.device.torch_device)


class AutoBackend:
    """A back end that connects as shared memory if all processes can use it, and else as Gloo."""

    chosen: Backend

    def __init__(
        self, store: CommunicatorStore, rank: int, size: int, find_ip: Callable[[], str]
    ) -> None:
        self.ready: Promise[None] = Promise()
        self.fast_path: SharedMemoryFastPath | None = None
        self._store, self._rank, self._size, self._find_ip = store, rank, size, find_ip
        self._closed: Promise[None] = Promise()
        threads.spawn(self._choose, "opmesh-connect")

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        return self.chosen.all_reduce(buffer, reduction, timeout, borrowed)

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
            shared = self._try_sharing() if self._size <= MAX_PROCESSES else None
        except (OpmeshError, TransportError) as error:
            self.ready.fail(UnavailableError(str(error)))
            return
        chosen = shared or GlooBackend(self._store, self._rank, self._size, self._find_ip)
        self.chosen, self.fast_path = chosen, chosen.fast_path
        self._closed.on_done(lambda _: chosen.close())
        chosen.ready.on_done(
            lambda ready: self.ready.fail(ready.error) if ready.error else self.ready.resolve(None)
        )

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
