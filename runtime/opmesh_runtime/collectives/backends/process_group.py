"""The back end over a process group of `torch.distributed`, with one rank for each process.

Gloo and NCCL differ only in what their subclasses say. Waits are made in slices, an operation that
nobody waits for is kept with its buffers until it ends, and a group is destroyed on a thread of its
own, since that waits for its operations.
"""

from __future__ import annotations

import abc
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from opmesh_protos.v1.groups_pb2 import StoreKey
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import CancelledError, UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.control.backend import (
    BorrowedBuffer,
    CollectiveWork,
    TransportError,
    no_bytes,
)
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.collectives.control.rendezvous import GroupsClient
from opmesh_runtime.compat.backends import gloo_group
from opmesh_runtime.rpc.address import Address, local_ip

_COMBINERS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Members keep their own deadlines. Gloo's comes later, and only frees what they have left behind.
_TIMEOUT_MARGIN = 60.0
# Gloo counts milliseconds in 32 bits.
_MAX_TIMEOUT = 20 * 86400.0

T = TypeVar("T")

#: All processes have agreed on an instance before they connect, so none should take long.
CONNECT_TIMEOUT = timedelta(seconds=60)
# Gloo waits this many times its timeout for a peer to dial it, and nothing can end that wait. So
# a peer that dies after it has given its address holds the others' threads and sockets that long.
_GLOO_ACCEPT_FACTOR = 5


@dataclass(eq=False)
class _ProcessGroupWork:
    backend: ProcessGroupBackend
    work: dist.Work
    result: Callable[[], Tensor]

    def wait(self, seconds: float) -> Tensor | None:
        with exit_guard:
            try:
                if not self.backend.ends_within(self.work, seconds):
                    return None
            except RuntimeError as error:
                raise TransportError(_first_sentence(error)) from None
        self.backend._pending.discard(self)
        return self.result()


class ProcessGroupBackend(abc.ABC):
    """What Gloo and NCCL share. `Reduction` brings every dtype down to those that both have."""

    name: ClassVar[str]
    #: Whether the group's `abort` ends its operations. Their results are then undefined.
    can_abort: ClassVar[bool]
    fast_path = None

    def __init__(self, store: CommunicatorStore, rank: int, size: int) -> None:
        self.ready: Promise[None] = Promise()
        self._store = store
        self._size = size
        self._closed: Promise[None] = Promise()
        self._lock = threading.Lock()  # Guards the fields below, but for discarding from the set.
        self._group: Any = None
        self._pending: set[_ProcessGroupWork] = set()
        exit_guard.owners.add(self)
        threads.spawn(lambda: self._connect(rank), f"opmesh-{self.name}-connect")

    @abc.abstractmethod
    def form(self, store: CommunicatorStore, rank: int, size: int) -> Any:
        """Makes the library's group. It runs on a thread of its own, and may block."""

    @abc.abstractmethod
    def ends_within(self, work: dist.Work, seconds: float) -> bool:
        """Says whether the work ends in time, or leaves it running. A failure is a RuntimeError."""

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        if borrowed is not None:
            borrowed.copy_to(buffer)
        if buffer.is_complex() and reduction.combiner == "prod":
            # Neither has complex numbers, and their product does not split into two real ones.
            parts = [torch.empty_like(buffer) for _ in range(self._size)]
            arguments = (list(map(_real, parts)), _real(buffer), _limit(timeout))
            return self._launch("allgather", arguments, lambda: reduction.fold(parts))
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = _COMBINERS[reduction.combiner], _limit(timeout)
        return self._launch("allreduce", ([_real(buffer)], options), lambda: buffer)

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, _limit(timeout)
        return self._launch("broadcast", ([buffer], options), lambda: buffer)

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        rows = buffer.new_empty((self._size, len(buffer)))
        return self._launch("allgather", (list(rows), buffer, _limit(timeout)), lambda: rows)

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        result = buffer.new_empty(sum(received))
        options = dist.AllToAllOptions()
        options.timeout = _limit(timeout)
        arguments = (result, buffer, received, sent, options)
        return self._launch("alltoall_base", arguments, lambda: result)

    def barrier(self, timeout: float) -> CollectiveWork:
        options = dist.BarrierOptions()
        options.timeout = _limit(timeout)
        return self._launch("barrier", (options,), no_bytes)

    def close(self) -> None:
        if not self._closed.resolve(None):
            return
        self._store.abandon()
        if not exit_guard.exiting:
            # Python 3.12 may refuse new threads at exit, and then the group is leaked.
            with contextlib.suppress(RuntimeError):
                threads.spawn(self._destroy, f"opmesh-{self.name}-close")

    def _launch(
        self, method: str, arguments: Sequence[object], result: Callable[[], Tensor]
    ) -> CollectiveWork:
        with self._lock, exit_guard:
            self._check_open()
            self._forget_finished()
            launched = _ProcessGroupWork(self, getattr(self._group, method)(*arguments), result)
            self._pending.add(launched)
        return launched

    def _check_open(self) -> None:
        if self._closed.done:
            raise TransportError("the communicator was closed")

    def _connect(self, rank: int) -> None:
        try:
            self._group = self.form(self._store, rank, self._size)
        except Exception as error:
            self.ready.fail(UnavailableError(_first_sentence(error)))
        else:
            self.ready.resolve(None)

    def _destroy(self) -> None:
        self.ready.wait()
        with contextlib.suppress(TransportError):
            # After any launch that is under way, which might otherwise connect past the abort.
            with self._lock, exit_guard:
                if self.can_abort and self._group is not None:
                    self._group.abort()
                    self._pending.clear()
            while True:
                with exit_guard:
                    self._forget_finished()
                    if not self._pending:
                        self._group = None
                        exit_guard.owners.discard(self)
                        return
                time.sleep(WAIT_SLICE)

    def _forget_finished(self) -> None:
        for launched in list(self._pending):
            if launched.work.is_completed():
                self._pending.discard(launched)


class GlooBackend(ProcessGroupBackend):
    """The process group between hosts. Its operations cannot be aborted."""

    name = "gloo"
    can_abort = False

    def __init__(
        self, store: CommunicatorStore, rank: int, size: int, find_ip: Callable[[], str]
    ) -> None:
        self._find_ip = find_ip
        super().__init__(store, rank, size)

    def form(self, store: CommunicatorStore, rank: int, size: int) -> Any:
        ip = self._find_ip()
        with exit_guard:
            return gloo_group(store, rank, size, ip, CONNECT_TIMEOUT / _GLOO_ACCEPT_FACTOR)

    def ends_within(self, work: dist.Work, seconds: float) -> bool:
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            # The end of the slice and a failure raise alike.
            if not work.is_completed():
                return False
            work.wait()
        return True


def reachable_ip(own: str, coordinator: str, peers: Sequence[str]) -> str:
    """Takes HOST:PORT addresses, of which a client's is empty. May block on DNS.

    It is the advertised host if that is one of this machine's, and otherwise the address that
    routes to the coordinator.
    """
    # Gloo refuses to mix families, and a name such as "localhost" may have both.
    uses_ipv6 = any(address.startswith("[") for address in (own, *peers))
    problem = None
    for address, is_own in ((own, True), (coordinator, False)):
        try:
            if address:
                return local_ip(Address.parse(address), own=is_own, prefer_ipv6=uses_ipv6)
        except (OSError, ValueError) as error:
            problem = error
    raise TransportError(f"no local address leads to the coordinator at {coordinator}: {problem}")


def _limit(timeout: float) -> timedelta:
    return timedelta(seconds=min(timeout + _TIMEOUT_MARGIN, _MAX_TIMEOUT))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _first_sentence(error: Exception) -> str:
    """Its first sentence, without the source location before it or the advice after."""
    text = str(error).partition("\n")[0]
    if text.startswith("["):
        text = text.partition("] ")[2].partition(". ")[0] or text
    return text.rstrip(". ")


class CommunicatorStore(dist.Store):  # type: ignore[name-defined, misc]
    """One communicator's keys. Only the thread that connects uses it, but any may `abandon` it."""

    def __init__(
        self, coordinator: GroupsClient, namespace: str, communicator: int, prefix: str = ""
    ) -> None:
        super().__init__()
        self._prefix = prefix
        self._coordinator = coordinator
        self._namespace = namespace
        self._communicator = communicator
        self._known: dict[str, bytes] = {}  # Each key is set once.
        self._abandoned = False

    def abandon(self) -> None:
        self._abandoned = True

    def set(self, key: str, value: str | bytes) -> None:
        data = self._known[key] = value.encode() if isinstance(value, str) else value
        self._await(self._coordinator.store_set(self._key(key), data))

    def get(self, key: str) -> bytes:
        if key not in self._known:
            seconds = CONNECT_TIMEOUT.total_seconds()
            read = self._coordinator.store_get(self._key(key), seconds, self._set_again)
            self._known[key] = self._await(read)
        return self._known[key]

    def wait(self, keys: list[str], timeout: timedelta = CONNECT_TIMEOUT) -> None:
        for key in keys:
            self.get(key)

    def _set_again(self) -> None:
        for key, data in list(self._known.items()):
            self._coordinator.store_set(self._key(key), data)

    def _key(self, name: str) -> StoreKey:
        name = self._prefix + name
        return StoreKey(namespace=self._namespace, communicator=self._communicator, name=name)

    def _await(self, call: Promise[T]) -> T:
        while not call.wait(WAIT_SLICE):
            if self._abandoned or exit_guard.exiting:
                call.fail(CancelledError("the communicator was closed while it was connecting"))
        return call.result()
