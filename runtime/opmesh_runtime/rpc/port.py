"""A service's port, which stands in front of gRPC.

gRPC cannot take TLS and plain text on one port, nor limit or close a connection that has not shown
the token. So it listens on Unix sockets, and this forwards each connection to one, byte for byte.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import resource
import secrets
import socket
import threading
from dataclasses import dataclass

from opmesh_runtime.base import limits
from opmesh_runtime.rpc.address import Address, is_loopback
from opmesh_runtime.rpc.listening import listen_on
from opmesh_runtime.rpc.options import REFUSAL
from opmesh_runtime.rpc.strangers import Strangers

_log = logging.getLogger(__name__)

_WARNING_PAUSE = 60.0
_TLS_HANDSHAKE = b"\x16"
_PIECE_BYTES = 256 << 10
_ACCEPT_PAUSE = 0.1
# A stranger takes three descriptors, and most must be left for the others.
_FILES_PER_STRANGER = 8

_NO_TLS = "This opmesh service does not use TLS. Connect in plain text."
_ONLY_TLS = "This opmesh service takes only TLS. Trust the authority that signed its certificate."
_ONLY_LOOPBACK = (
    "This opmesh service takes plain text only on loopback. Use TLS, with the authority that "
    "`opmesh certificate` prints and the server name opmesh."
)


def socket_name() -> str:
    """A new one, for an abstract Unix socket."""
    return f"opmesh-{secrets.token_hex(16)}"


@dataclass(frozen=True)
class Entry:
    """Where a port leads, and for whom."""

    #: The names of gRPC's sockets. Where it has both, plain text is only for loopback.
    encrypted: str | None
    plain: str | None
    #: Whether a connection has to show a token.
    guarded: bool
    liveness_timeout: float


class GrpcPort:
    """It binds when it is made, and accepts from `start` on, on a thread of its own.

    A connection is a stranger until it is admitted. Strangers are limited in number, in time and
    in what they may send, and only they are ever closed to make room.

    Attributes:
        address: What it bound, with the port that was picked for port 0.
    """

    _entry: Entry

    def __init__(self, listen: Address) -> None:
        self._listeners = listen_on(listen)
        self.address = Address(listen.host, self._listeners[0].getsockname()[1])
        self._loop = asyncio.new_event_loop()
        self._closing = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="opmesh-port", daemon=True)
        # The loop owns the rest. Any thread may look a caller up.
        self._tasks: set[asyncio.Task[None]] = set()  # The loop keeps no task alive itself.
        self._callers: dict[str, Caller] = {}  # By the name under which gRPC knows each.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._strangers = Strangers[Caller](min(limits.MAX_STRANGERS, files // _FILES_PER_STRANGER))
        self._buffer = memoryview(bytearray(_PIECE_BYTES))
        self._next_warning = -math.inf

    def start(self, entry: Entry) -> None:
        self._entry = entry
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set_result, None)
            self._thread.join()
        self._loop.close()
        for listener in self._listeners:
            listener.close()

    def host_of(self, peer: str) -> str:
        """Where a connection comes from. Here and below, `peer` is what an RPC's `peer()` gives."""
        return caller.host if (caller := self._callers.get(peer)) else ""

    def allow(self, peer: str, size: float) -> None:
        """Lets a stranger send that many bytes more. An infinite number admits it."""
        caller = self._callers.get(peer)
        if caller is not None and caller.allowance != math.inf:
            with contextlib.suppress(RuntimeError):  # The port has closed.
                self._loop.call_soon_threadsafe(self._allow, caller, size)

    def _allow(self, caller: Caller, size: float) -> None:
        caller.allowance += size
        if caller.allowance == math.inf:
            caller.deadline.cancel()
            self._strangers.discard(caller)
        if caller.inward is not None:
            caller.inward.resume()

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
            await _readable(listener)
            try:
                # A few at a time, or a flood would keep the connections that are in waiting.
                for _ in range(16):
                    self._take(*listener.accept())
            except BlockingIOError:
                pass
            except OSError:  # Such as no more descriptors, until others have closed.
                await asyncio.sleep(_ACCEPT_PAUSE)

    def _take(self, connection: socket.socket, source: tuple[str, int] | str) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._strangers.discard(caller)
            caller.deadline.cancel()
            connection.close()

        async def serve() -> None:
            with contextlib.suppress(OSError):
                connection.setblocking(False)
                if connection.family != socket.AF_UNIX:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._route(caller, await self._read(connection, 1))

        self._tasks.add(task := asyncio.create_task(serve()))
        task.add_done_callback(ended)
        deadline = self._loop.call_later(limits.MAX_STRANGER_SECONDS, task.cancel)
        host = source[0] if isinstance(source, tuple) else ""
        caller = Caller(connection, host, task, deadline, limits.MAX_STRANGER_BYTES)
        if (displaced := self._strangers.add(caller, host)) is not None:
            displaced.task.cancel()

    async def _read(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(connection, size - len(data))):
                raise ConnectionError("the connection closed")
            data += more
        return data

    async def _route(self, caller: Caller, first: bytes) -> None:
        """Serves a connection to its end, given its first byte."""
        entry = self._entry
        if first == _TLS_HANDSHAKE:
            target, refusal = entry.encrypted, _NO_TLS
        elif entry.plain is None or entry.encrypted is None or is_loopback(caller.host):
            target, refusal = entry.plain, _ONLY_TLS
        else:
            target, refusal = None, _ONLY_LOOPBACK
        if target is None:
            await self._refuse(caller, refusal)
        else:
            await self._forward(caller, first, target)

    async def _refuse(self, caller: Caller, reason: str) -> None:
        """Not in HTTP/2, whose greeting would have a caller in plain text send its token."""
        if (now := self._loop.time()) >= self._next_warning:
            self._next_warning = now + _WARNING_PAUSE
            _log.warning("Refused a connection from %s. %s", caller.host, reason)
        answer = REFUSAL + f" Upgrade Required\r\nConnection: close\r\n\r\n{reason}\n".encode()
        await self._loop.sock_sendall(caller.connection, answer)
        caller.connection.shutdown(socket.SHUT_WR)
        # To close with bytes unread would reset the connection, and lose the reason.
        await self._read(caller.connection, limits.MAX_STRANGER_BYTES)

    async def _forward(self, caller: Caller, first: bytes, target: str) -> None:
        # gRPC gives up a silent caller, but that goes unseen here while bytes wait to be sent.
        patience = round(self._entry.liveness_timeout * 1000)
        caller.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
        with socket.socket(socket.AF_UNIX) as server, contextlib.ExitStack() as cleanup:
            server.setblocking(False)
            server.bind(f"\0{(name := socket_name())}")
            self._callers[peer := f"unix-abstract:{name}"] = caller
            cleanup.callback(self._callers.pop, peer)
            await self._loop.sock_connect(server, f"\0{target}")
            await self._loop.sock_sendall(server, first)
            ended = asyncio.Event()
            caller.inward = _Pipe(caller.connection, server, self._buffer, ended, caller)
            for pipe in (caller.inward, _Pipe(server, caller.connection, self._buffer, ended)):
                cleanup.callback(pipe.close)
                pipe.resume()
            if not self._entry.guarded:
                self._allow(caller, math.inf)
            await ended.wait()


@dataclass(eq=False)
class Caller:
    """One connection. The port's loop owns it."""

    connection: socket.socket
    #: Its IP address, or "" for a Unix socket.
    host: str
    #: It serves the connection, which closes with it.
    task: asyncio.Task[None]
    deadline: asyncio.TimerHandle
    #: How many more of its bytes gRPC may have. It is infinite once it has been admitted.
    allowance: float
    inward: _Pipe | None = None


class _Pipe:
    """Copies one way, and reads no more until what it has read has gone on.

    Every message and keepalive ping of every member passes here. So it works in the loop's
    callbacks, where a piece takes two system calls and no allocation.
    """

    def __init__(
        self,
        source: socket.socket,
        target: socket.socket,
        buffer: memoryview,
        ended: asyncio.Event,
        sender: Caller | None = None,
    ) -> None:
        self._source, self._target, self._buffer = source, target, buffer
        self._ended, self._sender = ended, sender
        self._loop = asyncio.get_running_loop()
        self._unsent = b""
        self._closed = False

    def resume(self) -> None:
        if not self._unsent and not self._closed:
            self._loop.add_reader(self._source.fileno(), self._receive)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._source.fileno())
            self._loop.remove_writer(self._target.fileno())
            self._ended.set()

    def _receive(self) -> None:
        sender = self._sender
        most = _PIECE_BYTES if sender is None else int(min(_PIECE_BYTES, sender.allowance))
        if not most:
            self._loop.remove_reader(self._source.fileno())
            return
        try:
            size = self._source.recv_into(self._buffer, most)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if sender is not None:
            sender.allowance -= size
        if not size:
            self.close()
        elif self._send(self._buffer[:size]):
            self._loop.remove_reader(self._source.fileno())
            self._loop.add_writer(self._target.fileno(), self._flush)

    def _flush(self) -> None:
        if not self._send(self._unsent):
            self._loop.remove_writer(self._target.fileno())
            self.resume()

    def _send(self, data: memoryview | bytes) -> bool:
        """Says whether some is left to send."""
        try:
            sent = self._target.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:  # The other pipe ends both, once it has passed on the target's last bytes.
            sent = len(data)
        self._unsent = bytes(data[sent:])
        return bool(self._unsent)


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
