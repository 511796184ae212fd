"""The worker's one port, which leads to gRPC and to the contexts' processes.

gRPC cannot give up a connection that it has accepted, so this accepts them all. The first byte
tells them apart. A link's socket is handed over whole, and the supervisor sees no more of it. Any
other connection is forwarded, byte for byte, to the gRPC server.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator

from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.server import cannot_listen, check_bindable
from opmesh_runtime.transport.frame_socket import ACCEPTED, MAGIC, TICKET_BYTES

#: How long a new connection has to say what it is, in seconds.
GREETING_SECONDS = 10.0
_BACKLOG = 4096
_PIECE_BYTES = 256 << 10
_ACCEPT_PAUSE = 0.1


class Port:
    """It binds when it is made, and accepts from `start` on, on a thread of its own.

    Attributes:
        address: What it bound, with the port that was picked for port 0.
        grpc_socket: The name of the abstract Unix socket on which gRPC is to listen.
        local_socket: The name of the abstract Unix socket that takes tickets from this host.
    """

    def __init__(self, listen: Address) -> None:
        check_bindable(listen)
        try:
            self._listeners = _listen(listen)
        except OSError as cause:
            raise cannot_listen(listen, cause, "--listen") from None
        self.address = Address(listen.host, self._listeners[0].getsockname()[1])
        self.grpc_socket = f"opmesh-{secrets.token_hex(16)}"
        self.local_socket = f"opmesh-{secrets.token_hex(16)}"
        local = f"\0{self.local_socket}"
        self._listeners.append(socket.create_server(local, family=socket.AF_UNIX, backlog=_BACKLOG))
        self._expected: dict[bytes, Promise[socket.socket]] = {}  # Each access is atomic.
        self._loop = asyncio.new_event_loop()
        self._closing = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop's. It keeps no task alive itself.
        self._thread = threading.Thread(target=self._run, name="opmesh-port", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @contextlib.contextmanager
    def expect(self) -> Iterator[tuple[bytes, Promise[socket.socket]]]:
        """Gives a ticket, and the socket that shows it. That is shut down with the block."""
        ticket, arrived = secrets.token_bytes(TICKET_BYTES), Promise[socket.socket]()
        self._expected[ticket] = arrived
        try:
            yield ticket, arrived
        finally:
            self._expected.pop(ticket, None)
            arrived.fail(CancelledError("The ticket has expired."))
            if arrived.value is not None:
                with arrived.value, contextlib.suppress(OSError):
                    arrived.value.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set_result, None)
            self._thread.join()
        self._loop.close()
        for listener in self._listeners:
            listener.close()

    def _run(self) -> None:
        async def serve() -> None:
            self._tasks |= {asyncio.create_task(self._accept(each)) for each in self._listeners}
            await self._closing
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

        self._loop.run_until_complete(serve())

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError:  # Such as no more descriptors, until others have closed.
                await asyncio.sleep(_ACCEPT_PAUSE)
                continue
            self._tasks.add(task := asyncio.create_task(self._serve(connection)))
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # A timeout is one.
            if not (local := connection.family == socket.AF_UNIX):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(GREETING_SECONDS):
                first = await self._read(connection, 1)
                if first == MAGIC[:1]:
                    greeting = first + await self._read(connection, len(MAGIC) - 1 + TICKET_BYTES)
                    self._hand_over(connection, greeting.removeprefix(MAGIC))
                    return
            if not local:
                await self._forward(connection, first)

    async def _read(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(connection, size - len(data))):
                raise ConnectionError("the connection closed")
            data += more
        return data

    def _hand_over(self, connection: socket.socket, ticket: bytes) -> None:
        if (arrived := self._expected.pop(ticket, None)) is not None:
            connection.send(ACCEPTED)
            if not arrived.resolve(kept := connection.dup()):
                kept.close()

    async def _forward(self, connection: socket.socket, first: bytes) -> None:
        with socket.socket(socket.AF_UNIX) as server:
            server.setblocking(False)
            await self._loop.sock_connect(server, f"\0{self.grpc_socket}")
            await self._loop.sock_sendall(server, first)
            ways = [
                asyncio.create_task(self._copy(connection, server)),
                asyncio.create_task(self._copy(server, connection)),
            ]
            try:
                await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for way in ways:
                    way.cancel()
                await asyncio.wait(ways)

    async def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, _PIECE_BYTES):
                await self._loop.sock_sendall(target, data)
                await asyncio.sleep(0)  # Or a busy connection would keep the others waiting.


def _listen(address: Address) -> list[socket.socket]:
    """On both families for a wildcard, and on each of a name's addresses that this machine has."""
    if address.is_wildcard and socket.has_dualstack_ipv6():
        both = {"family": socket.AF_INET6, "dualstack_ipv6": True, "backlog": _BACKLOG}
        return [socket.create_server(("", address.port), **both)]  # type: ignore[arg-type]
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    listeners, port, failure = list[socket.socket](), address.port, OSError("it has no address")
    for family, (host, _, *rest) in dict.fromkeys((entry[0], entry[4]) for entry in found):
        try:
            target = (host, port, *rest)
            listeners.append(socket.create_server(target, family=family, backlog=_BACKLOG))
            port = listeners[0].getsockname()[1]
        except OSError as cause:
            failure = cause
    if not listeners:
        raise failure
    return listeners
