"""The sockets between one communicator's processes, and sends and receives over them."""

from __future__ import annotations

import contextlib
import functools
import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_protos.v1.worker_pb2 import PeerSocket
from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.collectives.control.backend import CLOSED, BorrowedBuffer, TransportError
from opmesh_runtime.tensors.raw import memory_of
from opmesh_runtime.transport.peer_sockets import CONNECT_SECONDS, PeerSockets
from opmesh_runtime.transport.rank_sockets import hang_up

#: What a socket raises if it would have to wait.
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


#: Told now and then which ranks a wait is for. It raises to end the wait.
Check = Callable[[Collection[int]], None]


class Peers(Protocol):
    """What a mesh needs of a `Connector`."""

    closed: Promise[None]

    def connect(
        self, ranks: Iterable[int], uses: Sequence[bool]
    ) -> list[dict[int, socket.socket]]: ...

    def name(self, rank: int) -> str: ...

    def close(self) -> None: ...


class Connector:
    """Gets one process its sockets to the others: it dials some, and the rest dial it."""

    def __init__(
        self, sockets: PeerSockets, communicator: int, processes: Sequence[Endpoint], rank: int
    ) -> None:
        self.processes, self.rank = processes, rank
        self.closed: Promise[None] = Promise()
        self._sockets, self._communicator = sockets, communicator
        self._lock = threading.Lock()  # Guards `_arrivals`.
        # By the other's rank, and whether it is for the fast path.
        self._arrivals: dict[tuple[int, bool], Promise[socket.socket]] = {}
        sockets.listen(communicator, lambda use, new: self._add(use.rank, use, new), self.closed)

    def connect(self, ranks: Iterable[int], uses: Sequence[bool]) -> list[dict[int, socket.socket]]:
        """For each use, a socket to each rank, which never blocks. The caller must close them."""
        ranks, deadline = list(ranks), time.monotonic() + CONNECT_SECONDS
        for rank in filter(self._dials, ranks):
            threads.spawn(functools.partial(self._dial, rank, uses), "opmesh-connect")
        wanted = {(rank, use): self._arrival(rank, use) for rank in ranks for use in uses}
        for (rank, _), arrival in wanted.items():
            while not arrival.wait(WAIT_SLICE):
                if self.closed.done or time.monotonic() > deadline:
                    raise TransportError(f"{self.name(rank)} has not connected")
            if arrival.error is not None:
                raise TransportError(arrival.error.message)
        with self._lock:
            if self.closed.done:
                raise TransportError(CLOSED)
            return [
                {rank: self._arrivals.pop((rank, use)).result() for rank in ranks} for use in uses
            ]

    def name(self, rank: int) -> str:
        return short_task(self.processes[rank].task)

    def close(self) -> None:
        with self._lock:
            self.closed.resolve(None)
            unclaimed, self._arrivals = self._arrivals, {}
        for arrival in unclaimed.values():
            if not arrival.fail(UnavailableError(CLOSED)) and arrival.value is not None:
                arrival.value.close()

    def _dials(self, other: int) -> bool:
        """A client has no address, and a group has one client at most."""
        own, theirs = self.processes[self.rank].address, self.processes[other].address
        return not own or (bool(theirs) and self.rank > other)

    def _dial(self, rank: int, uses: Sequence[bool]) -> None:
        asked = [
            PeerSocket(communicator=self._communicator, rank=self.rank, fast_path=use)
            for use in uses
        ]
        try:
            dialled = self._sockets.dial(self.processes[rank], asked, self.closed)
            for use, connection in zip(asked, dialled, strict=True):
                self._add(rank, use, connection)
        except OSError as problem:
            error = UnavailableError(f"no socket leads to {self.name(rank)}: {problem}".rstrip("."))
            for use in asked:
                self._arrival(rank, use.fast_path).fail(error)

    def _add(self, rank: int, use: PeerSocket, connection: socket.socket) -> None:
        connection.setblocking(False)
        if not self._arrival(rank, use.fast_path).resolve(connection):
            connection.close()

    def _arrival(self, rank: int, use: bool) -> Promise[socket.socket]:
        with self._lock:
            arrival = self._arrivals.setdefault((rank, use), Promise())
            if self.closed.done:
                arrival.fail(UnavailableError(CLOSED))
            return arrival


class Lent(NamedTuple):
    """A range of bytes of a borrowed input, which may move while it waits to be sent."""

    source: BorrowedBuffer
    start: int
    end: int


class Mesh:
    """Sends and receives between one process and the others. One thread uses it.

    A send only joins a queue. All queues move while that thread waits for anything, so no order of
    sends and receives can block on a full socket. Both ends must know the size of what they pass.
    """

    def __init__(self, connector: Peers, check: Check | None = None) -> None:
        self._connector, self._check = connector, check
        self._lock = threading.Lock()  # Guards changes of `_sockets`, against `abort`.
        self._sockets: dict[int, socket.socket] = {}
        self._queues: dict[int, deque[memoryview | Lent]] = {}

    def add(self, sockets: Mapping[int, socket.socket]) -> None:
        with self._lock:
            self._sockets.update(sockets)

    def reach(self, ranks: Iterable[int]) -> None:
        """Connects to those that it has no socket to. Each of them must do the same."""
        if missing := [rank for rank in ranks if rank not in self._sockets]:
            self.add(*self._connector.connect(missing, [False]))

    def send(self, rank: int, data: memoryview | Lent) -> None:
        """The data must stay as it is until it has been sent, which `flush` makes sure of."""
        if data.start < data.end if isinstance(data, Lent) else len(data):
            self._queues.setdefault(rank, deque()).append(data)

    def receive(self, targets: Mapping[int, memoryview]) -> None:
        """Fills each target with the next bytes from its rank."""
        self._move({rank: target for rank, target in targets.items() if len(target)}, flush=False)

    def flush(self) -> None:
        self._move({}, flush=True)

    def abort(self) -> None:
        """Any thread may call it. Its wait ends at once, as does any other's for its data."""
        self._connector.close()
        with self._lock:
            for connection in self._sockets.values():
                hang_up(connection)

    def close(self) -> None:
        self._connector.close()
        self._queues.clear()
        with self._lock:
            while self._sockets:
                self._sockets.popitem()[1].close()

    def _move(self, unfilled: dict[int, memoryview], flush: bool) -> None:
        queues, sockets, closed = self._queues, self._sockets, self._connector.closed
        while not closed.done:
            try:
                for rank in list(queues):
                    if self._write(sockets[rank], queues[rank]):
                        del queues[rank]
                for rank, target in list(unfilled.items()):
                    if rest := _read(sockets[rank], target):
                        unfilled[rank] = rest
                    else:
                        del unfilled[rank]
            except OSError as problem:
                name, cause = self._connector.name(rank), problem.strerror or problem
                raise TransportError(f"the connection to {name} broke: {cause}") from None
            if not (unfilled or (flush and queues)):
                return
            ready = select.poll()
            for rank in queues.keys() | unfilled.keys():
                events = select.POLLOUT * (rank in queues) | select.POLLIN * (rank in unfilled)
                ready.register(sockets[rank], events)
            if self._check is None:
                ready.poll(1000)
            elif not ready.poll(WAIT_SLICE * 1000):
                self._check(unfilled.keys() or queues.keys())
        raise TransportError(CLOSED)

    def _write(self, connection: socket.socket, queue: deque[memoryview | Lent]) -> bool:
        """Says whether the queue is empty."""
        while queue:
            if isinstance(data := queue[0], Lent):
                with data.source.reading() as values:
                    left = len(_write(connection, memory_of(values)[data.start : data.end]))
                queue[0] = data._replace(start=data.end - left)
            else:
                queue[0] = rest = _write(connection, data)
                left = len(rest)
            if left:
                return False
            queue.popleft()
        return True


def _write(connection: socket.socket, data: memoryview) -> memoryview:
    """Returns what there is no room for yet."""
    with contextlib.suppress(*WOULD_BLOCK):
        while data:
            data = data[connection.send(data) :]
    return data


def _read(connection: socket.socket, target: memoryview) -> memoryview:
    """Returns the part that is still to be filled."""
    with contextlib.suppress(*WOULD_BLOCK):
        while target:
            if not (count := connection.recv_into(target)):
                raise ConnectionError("it was closed")
            target = target[count:]
    return target
