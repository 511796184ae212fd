"""Whole messages over a socket, with or without TLS. `OpenLink` in worker.proto has the format."""

from __future__ import annotations

import contextlib
import io
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.limits import MAX_MESSAGE_BYTES

#: What a link's socket begins with. Neither HTTP/2 nor TLS begins with its first byte.
MAGIC = b"\0opmesh1"
#: The size of a ticket, and of its secret.
TICKET_BYTES = 16
#: The worker's answer to a good ticket.
ACCEPTED = b"\1"

_HEADER = struct.Struct("!I")
_LAST = 1 << 31
_BUFFER_BYTES = 64 << 10
_TLS_PIECE_BYTES = 256 << 10


class Finished(Exception):
    """The other end has sent its last message, with the error that ends the link if it has one."""

    def __init__(self, error: OpmeshError | None) -> None:
        self.error = error


class FrameSocket:
    """One end of a stream of messages. One thread receives and closes it, and any may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self._socket = connection
        self._reader: Any = connection.makefile("rb", _BUFFER_BYTES)
        self._send: Callable[[bytes], None] = connection.sendall
        # `close` takes both, so that no other thread uses the descriptor once it may be reused.
        self._sending, self._shutting = threading.Lock(), threading.Lock()

    def __enter__(self) -> FrameSocket:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Shakes hands before the first message, or raises OSError. A server gives no name."""
        stream = _TlsStream(self._socket, context, server_name)
        self._reader.close()
        self._reader, self._send = io.BufferedReader(stream, _BUFFER_BYTES), stream.send

    def send(self, message: bytes, flags: int = 0) -> None:
        """Returns once the system has taken it, or the socket has broken."""
        header = _HEADER.pack(len(message) | flags)
        with self._sending:
            try:
                if len(message) <= _BUFFER_BYTES:
                    self._send(header + message)
                else:
                    self._send(header)
                    self._send(message)
            except BaseException as error:
                self.shutdown()  # Nothing can follow half a message.
                if not isinstance(error, OSError):
                    raise

    def send_each(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            self.send(message)
            del message  # It may be large, and the next may be long in coming.

    def finish(self, error: OpmeshError | None) -> None:
        """Sends the last message."""
        self.send(b"" if error is None else error_codec.to_proto(error).SerializeToString(), _LAST)

    def receive(self, limit: int = MAX_MESSAGE_BYTES) -> bytes:
        """Raises `Finished` for the last message, and OSError if the socket breaks."""
        (header,) = _HEADER.unpack(self._read(_HEADER.size))
        if (size := header & ~_LAST) > limit:
            raise ConnectionError(f"a message of {size:,} bytes is too large")
        message = self._read(size)
        if header & _LAST:
            error = error_codec.from_proto(common_pb2.Error.FromString(message)) if size else None
            raise Finished(error)
        return message

    def shutdown(self, _: object = None) -> None:
        """Ends every wait at both ends. What has arrived can still be received."""
        with self._shutting, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shutdown()
        with self._sending, self._shutting:
            self._reader.close()
            self._socket.close()

    def _read(self, size: int) -> bytes:
        data: bytes = self._reader.read(size)
        if len(data) < size:
            raise ConnectionError("the connection closed")
        return data


class _TlsStream(io.RawIOBase):
    """TLS for one thread that reads while another writes, which an `SSLSocket` does not allow."""

    def __init__(
        self, connection: socket.socket, context: ssl.SSLContext, server_name: str | None
    ) -> None:
        self._socket = connection
        self._lock = threading.Lock()  # Guards the three fields below. It is never held for I/O.
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                connection.sendall(self._outgoing.read())
                self._fill()
        connection.sendall(self._outgoing.read())

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer), 0
        while True:
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                while count < len(view):
                    more: Any = self._tls.read(len(view) - count, view[count:])
                    if not more:
                        return count
                    count += more
            if count:
                return count
            self._fill()

    def send(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _TLS_PIECE_BYTES):
            with self._lock:
                self._tls.write(view[start : start + _TLS_PIECE_BYTES])
                encrypted = self._outgoing.read()
            self._socket.sendall(encrypted)

    def _fill(self) -> None:
        if not (data := self._socket.recv(_TLS_PIECE_BYTES)):
            raise ConnectionError("the connection closed")
        with self._lock:
            self._incoming.write(data)
