"""The worker's one port, which leads to gRPC and to the contexts' processes.

The first byte tells a link's socket from a gRPC connection. A link's socket is handed over whole,
and the supervisor sees no more of it.
"""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Iterator

from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.listening import BACKLOG
from opmesh_runtime.rpc.port import Caller, GrpcPort, socket_name
from opmesh_runtime.transport.frame_socket import ACCEPTED, MAGIC, TICKET_BYTES

#: How long a socket has to show a ticket that has been given out, in seconds.
GREETING_SECONDS = 10.0


class Port(GrpcPort):
    """A port that also takes tickets.

    Attributes:
        local_socket: The name of the abstract Unix socket that takes tickets from this host.
    """

    def __init__(self, listen: Address) -> None:
        super().__init__(listen)
        self.local_socket = socket_name()
        local = f"\0{self.local_socket}"
        self._listeners.append(socket.create_server(local, family=socket.AF_UNIX, backlog=BACKLOG))
        self._expected: dict[bytes, Promise[socket.socket]] = {}  # Each access is atomic.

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

    async def _route(self, caller: Caller, first: bytes) -> None:
        connection = caller.connection
        if first == MAGIC[:1]:
            greeting = first + await self._read(connection, len(MAGIC) - 1 + TICKET_BYTES)
            self._hand_over(connection, greeting.removeprefix(MAGIC))
        elif connection.family != socket.AF_UNIX:
            await super()._route(caller, first)

    def _hand_over(self, connection: socket.socket, ticket: bytes) -> None:
        if (arrived := self._expected.pop(ticket, None)) is not None:
            connection.send(ACCEPTED)
            if not arrived.resolve(kept := connection.dup()):
                kept.close()
