"""Whole messages over a socket, with or without TLS. `OpenLink` in worker.proto has the format."""

from __future__ import annotations

import contextlib
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.limits import MAX_MESSAGE_BYTES

#: What a direct socket begins with. Neither HTTP/2 nor TLS begins with its first byte.
MAGIC = b"\0opmesh1"
#: The size of a ticket, and of its secret.
TICKET_BYTES = 16
#: The worker's answer to a good ticket.
ACCEPTED = b"\1"

_HEADER = struct.Struct("!I")
_LAST = 1 << 31
_HEADER_BYTES = _HEADER.size
# Small, since the bare bytes that it happens to take in have to be copied out again.
_BUFFER_BYTES = 32 << 10
_PIECE_BYTES = 256 << 10
_NOW = int(socket.MSG_DONTWAIT)
_ALL = int(socket.MSG_WAITALL)

Buffer = bytes | memoryview


class Finished(Exception):
    """The other end has sent its last message, with the error that ends the link if it has one."""

    def __init__(self, error: OpmeshError | None) -> None:
        self.error = error


class Bulk(NamedTuple):
    """A message, and bytes that follow it bare, so that neither end has to copy them."""

    message: bytes
    data: Buffer


class FrameSocket:
    """One end of a stream of messages. One thread at a time receives, and any may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self._socket = connection
        self.fileno = connection.fileno
        self._tls: _Tls | None = None
        self._receive_into: Callable[[memoryview, int, int], int] = connection.recv_into
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0  # What has been read and not yet received is between them.
        # `close` takes both, so that no other thread uses the descriptor once it may be reused.
        self._sending, self._shutting = threading.Lock(), threading.Lock()
        self._unsent = b""  # What `send_now` had no room for. `_sending` guards it.

    def __enter__(self) -> FrameSocket:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Shakes hands before the first message, or raises OSError. A server gives no name."""
        self._tls = _Tls(self._socket, context, server_name)
        self._receive_into = self._tls.receive_into

    def send(self, message: bytes | Bulk, flags: int = 0) -> None:
        """Returns once the system has taken it, or the socket has broken."""
        message, data = message if isinstance(message, Bulk) else (message, b"")
        header = _HEADER.pack(len(message) | flags)
        if len(message) <= _BUFFER_BYTES:
            self._send_all(header + message, data)
        else:
            self._send_all(header, message, data)

    def send_each(self, messages: Iterable[bytes | Bulk | None]) -> None:
        """None stands for what `send_now` has left."""
        for message in messages:
            if message is None:
                self._send_all()
            else:
                self.send(message)
            del message  # It may be large, and the next may be long in coming.

    def send_now(self, messages: Iterable[bytes | Bulk]) -> bool:
        """Never waits. If it says False, a send that may wait must come next, for the rest."""
        parts: list[Buffer] = []
        for each in messages:
            if isinstance(each, Bulk):
                parts += (_HEADER.pack(len(each.message)), *each)
            else:
                parts += (_HEADER.pack(len(each)), each)
        with self._sending:
            if self._tls is not None:
                parts = [self._tls.encrypt(b"".join(parts))]
            try:
                sent = self._socket.sendmsg(parts, (), _NOW)
            except OSError:  # If it has broken, the next send finds that too.
                sent = 0
            if sent < sum(map(len, parts)):
                self._unsent = b"".join(parts)[sent:]
            return not self._unsent

    def finish(self, error: OpmeshError | None) -> None:
        """Sends the last message."""
        self.send(b"" if error is None else error_codec.to_proto(error).SerializeToString(), _LAST)

    def receive(self, limit: int = MAX_MESSAGE_BYTES) -> bytes:
        """Raises `Finished` for the last message, and OSError if the socket breaks."""
        (header,) = _HEADER.unpack(self._read(_HEADER_BYTES))
        if (size := header & ~_LAST) > limit:
            raise ConnectionError(f"a message of {size:,} bytes is too large")
        message = self._read(size)
        if not header & _LAST:
            return message
        try:
            error = error_codec.from_proto(common_pb2.Error.FromString(message)) if size else None
        except DecodeError:
            raise ConnectionError("its last message is malformed") from None
        raise Finished(error)

    def receive_bulk(self, target: memoryview) -> None:
        """Fills the target with the bare bytes that come next."""
        filled = min(len(target), self._end - self._start)
        target[:filled] = self._buffer[self._start : self._start + filled]
        self._start += filled
        while filled < len(target):
            filled += self._must_receive(target[filled:], _ALL)

    @property
    def holds_more(self) -> bool:
        """Whether it has read bytes that are yet to be received. A poll does not show those."""
        return self._start < self._end or (self._tls is not None and self._tls.holds_more)

    def has_begun(self) -> bool:
        """Whether any of the next message has come. It never waits, but may raise OSError."""
        if self._start == self._end:
            try:
                count = self._must_receive(self._buffer, _NOW)
            except BlockingIOError:
                return False
            self._start, self._end = 0, count
        return True

    def peek(self) -> bytes | None:
        """The next message, if it is small and not the last, and all of it has been read."""
        start = self._start + _HEADER_BYTES
        if start > self._end:
            return None
        end = start + _HEADER.unpack_from(self._buffer, self._start)[0]
        return bytes(self._buffer[start:end]) if end <= self._end else None

    def skip(self, peeked: bytes) -> None:
        self._start += _HEADER_BYTES + len(peeked)

    def shutdown(self, _: object = None) -> None:
        """Ends every wait at both ends. What has arrived can still be received."""
        with self._shutting, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shutdown()
        with self._sending, self._shutting:
            self._socket.close()

    def _send_all(self, *parts: Buffer) -> None:
        with self._sending:
            try:
                if self._unsent:
                    self._socket.sendall(self._unsent)
                    self._unsent = b""
                for part in filter(None, parts):
                    (self._socket if self._tls is None else self._tls).sendall(part)
            except BaseException as error:
                self.shutdown()  # Nothing can follow half a message.
                if not isinstance(error, OSError):
                    raise

    def _read(self, size: int) -> bytes:
        pieces: list[bytes | bytearray] = []
        while size > self._end - self._start:
            pieces.append(bytes(self._buffer[self._start : self._end]))
            size -= len(pieces[-1])
            self._start = self._end = 0
            while size > _BUFFER_BYTES:  # In pieces, since only what has come may take memory.
                self.receive_bulk(memoryview(piece := bytearray(min(size, _PIECE_BYTES))))
                pieces.append(piece)
                size -= len(piece)
            if size:
                self._end = self._must_receive(self._buffer, 0)
        self._start += size
        return b"".join((*pieces, self._buffer[self._start - size : self._start]))

    def _must_receive(self, target: memoryview, flags: int) -> int:
        if not (count := self._receive_into(target, 0, flags)):
            raise ConnectionError("the connection closed")
        return count


class _Tls:
    """TLS for one thread that reads while another writes, which an `SSLSocket` does not allow."""

    def __init__(
        self, connection: socket.socket, context: ssl.SSLContext, server_name: str | None
    ) -> None:
        self._socket = connection
        self._encrypted = memoryview(bytearray(_PIECE_BYTES))  # The receiver's.
        self._lock = threading.Lock()  # Guards the three fields below. It is never held for I/O.
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                connection.sendall(self._outgoing.read())
                if not self._fill(0):
                    raise ConnectionError("the connection closed") from None
        connection.sendall(self._outgoing.read())

    @property
    def holds_more(self) -> bool:
        with self._lock:
            return bool(self._incoming.pending or self._tls.pending())

    def receive_into(self, target: memoryview, _: int, flags: int) -> int:
        """Like `socket.recv_into`."""
        count, size = 0, len(target)
        read: Any = self._tls.read
        while True:
            with self._lock:
                try:
                    while count < size and (self._incoming.pending or self._tls.pending()):
                        if not (more := read(size - count, target[count:])):
                            return count
                        count += more
                except ssl.SSLWantReadError:
                    pass
            if count or not self._fill(flags & _NOW):
                return count

    def encrypt(self, data: Buffer) -> bytes:
        with self._lock:
            self._tls.write(data)
            return self._outgoing.read()

    def sendall(self, data: Buffer) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            self._socket.sendall(self.encrypt(view[start : start + _PIECE_BYTES]))

    def _fill(self, flags: int) -> int:
        count = self._socket.recv_into(self._encrypted, 0, flags)
        with self._lock:
            return self._incoming.write(self._encrypted[:count])
