"""Opens a socket that leads straight to a context's process, with a ticket from `OpenLink`."""

from __future__ import annotations

import contextlib
import socket
import sys

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.tensors.shared_memory import sharing_is_on
from opmesh_runtime.transport.frame_socket import ACCEPTED, MAGIC

#: How long a worker whose gRPC has just answered gets to accept a socket.
SOCKET_SECONDS = 5.0
# A Unix socket's buffer does not grow by itself. The system may allow less.
_LOCAL_BUFFER_BYTES = 2 << 20
# Pings on RPCs find a cut. TCP's own keep a NAT from forgetting an idle socket.
_IDLE_SECONDS = 30
if sys.platform == "darwin":
    _IDLE_OPTION = socket.TCP_KEEPALIVE
else:
    _IDLE_OPTION = socket.TCP_KEEPIDLE


def connect(address: Address, offer: worker_pb2.OpenLinkResponse) -> socket.socket:
    """A Unix socket if the worker is on this host, and else TCP to its port. Raises OSError."""
    with contextlib.ExitStack() as undo:
        connection = _connect_locally(offer.local_socket) or socket.create_connection(
            (address.host, address.port), SOCKET_SECONDS
        )
        undo.enter_context(connection)
        tune(connection)
        connection.sendall(MAGIC + offer.ticket)
        if connection.recv(1) != ACCEPTED:
            raise ConnectionError("its ticket was not accepted")
        undo.pop_all()
    return connection


def is_local(connection: socket.socket) -> bool:
    """Whether it cannot leave this host, and so needs no encryption."""
    return connection.family == socket.AF_UNIX


def tune(connection: socket.socket) -> None:
    if is_local(connection):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER_BYTES)
    else:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, _IDLE_OPTION, _IDLE_SECONDS)


def _connect_locally(name: str) -> socket.socket | None:
    """The name is random, so finding it proves that the worker is in this network namespace."""
    if not name or not sharing_is_on():
        return None
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(SOCKET_SECONDS)
    if not connection.connect_ex(f"\0{name}"):
        return connection
    connection.close()
    return None
