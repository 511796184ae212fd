"""Bare sockets between two contexts' processes, over which collectives move their data.

They are opened as a link's socket is, so they use the worker's one port, its token and its TLS.
"""

from __future__ import annotations

import contextlib
import hmac
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import grpc

from opmesh_protos.v1 import common_pb2, worker_pb2, worker_pb2_grpc
from opmesh_protos.v1.worker_pb2 import PeerSocket
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.transport import direct
from opmesh_runtime.transport.route import Route, StreamTarget

#: All processes have agreed on an instance before they connect, so none should take long.
CONNECT_SECONDS = 60.0

#: Takes a socket that another process has dialled, and must close it in the end. It cannot block.
Listener = Callable[[PeerSocket, socket.socket], object]


class PeerSockets:
    """Where one process dials such sockets, and where those that others dial arrive."""

    def __init__(self, hello: Callable[[], worker_pb2.Hello], directory: Directory) -> None:
        """`hello` introduces this process."""
        self._hello, self._directory = hello, directory
        self._changed = threading.Condition()  # Guards `_listeners`.
        self._listeners: dict[int, Listener] = {}

    def dial(
        self, peer: common_pb2.Endpoint, uses: Sequence[PeerSocket], closed: Promise[None]
    ) -> Iterator[socket.socket]:
        """Gives one for each use, or raises OSError. Settling `closed` ends the wait."""
        hello = self._hello()
        hello.incarnation = peer.supervisor
        hello.target.CopyFrom(peer)
        with contextlib.ExitStack() as cleanup:
            route = Route(peer, closed, self._directory, not hello.sender.address, cleanup)
            target = cleanup.enter_context(_direct_target(route))
            for use in uses:
                request = worker_pb2.OpenLinkRequest(hello=hello, peer_socket=use)
                yield self._dial_one(Address.parse(peer.address), target, request, closed)

    def listen(self, communicator: int, listener: Listener, closed: Promise[None]) -> None:
        with self._changed:
            self._listeners[communicator] = listener
            self._changed.notify_all()
        closed.on_done(lambda _: self._listeners.pop(communicator, None))

    def serve(
        self, connection: socket.socket, use: PeerSocket, secret: bytes, tls: ssl.SSLContext | None
    ) -> None:
        """Checks a socket that the supervisor has handed over, and passes it on."""
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
            undo.enter_context(connection)
            connection.settimeout(CONNECT_SECONDS)
            direct.tune(connection)
            if tls is not None and not direct.is_local(connection):
                connection = undo.enter_context(tls.wrap_socket(connection, server_side=True))
            if hmac.compare_digest(connection.recv(len(secret)), secret):
                self.hand_over(connection, use)
                undo.pop_all()

    def hand_over(self, connection: socket.socket, use: PeerSocket) -> None:
        """Waits until this process has heard of the communicator, or else raises OSError."""
        deadline, hang_up = time.monotonic() + CONNECT_SECONDS, select.poll()
        hang_up.register(connection, select.POLLRDHUP)
        with self._changed:
            while (listener := self._listeners.get(use.communicator)) is None:
                if hang_up.poll(0) or time.monotonic() > deadline:
                    raise ConnectionError("nobody has taken the socket")
                self._changed.wait(WAIT_SLICE)
        listener(use, connection)

    def _dial_one(
        self,
        address: Address,
        target: StreamTarget,
        request: worker_pb2.OpenLinkRequest,
        closed: Promise[None],
    ) -> socket.socket:
        stub = worker_pb2_grpc.WorkerStub(target.channel)
        call = stub.OpenLink(request, metadata=target.metadata, timeout=CONNECT_SECONDS)
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:

            def when_closed(action: Callable[[], object]) -> None:
                def act(_: object) -> None:
                    with contextlib.suppress(OSError):
                        action()

                closed.on_done(act)
                cleanup.callback(closed.discard, act)

            when_closed(call.cancel)
            cleanup.callback(call.cancel)
            try:
                offer = next(call)
                connection = undo.enter_context(direct.connect(address, offer))
                next(call, None)  # It ends once the process has the socket.
            except grpc.RpcError as failure:
                raise ConnectionError(failure.details() or failure.code().name) from None
            connection.settimeout(CONNECT_SECONDS)
            secure = self._directory.credentials.dialling(address.host)
            if secure is not None and not direct.is_local(connection):
                twin = cleanup.enter_context(connection.dup())
                when_closed(lambda: twin.shutdown(socket.SHUT_RDWR))
                wrapped = secure[0].wrap_socket(connection, server_hostname=secure[1])
                connection = undo.enter_context(wrapped)
            connection.sendall(offer.secret)
            undo.pop_all()
            return connection


@contextlib.contextmanager
def _direct_target(route: Route) -> Iterator[StreamTarget]:
    """The relay carries no bare socket, but a worker that is only slow to answer gets more time."""
    while True:
        with route.target() as target:
            if not target.relayed:
                yield target
                return
            if not target.superseded.wait(direct.SOCKET_SECONDS):
                raise ConnectionError(route.explain("it relays no collectives"))
