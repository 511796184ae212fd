"""Reads a link's socket, on whichever thread is waiting for what comes next.

Waking another thread costs more than reading a small frame. So a caller that waits for its reply,
and a lane that waits for its work, read for themselves for a moment. Meanwhile they mute the
socket for the link's own reader, which takes everything else.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from opmesh_protos.v1.worker_pb2 import Frame
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import thread_state
from opmesh_runtime.rpc import validation
from opmesh_runtime.transport.frame_socket import FrameSocket

if TYPE_CHECKING:
    from opmesh_runtime.transport.link import Link, PendingReply

# How long a thread reads for itself. Nothing but the socket can wake it meanwhile.
_MILLISECONDS = 5


def read_stream(link: Link, connection: FrameSocket) -> None:
    """Runs as the link's reader, until it raises `Finished` or OSError."""
    if not hasattr(select, "epoll"):  # Only Linux can mute a socket that a thread is waiting on.
        while True:
            _take_next(link, connection)
    with contextlib.closing(SharedReader(link, connection)) as reader:
        reader.run()


def _take_next(link: Link, connection: FrameSocket) -> None:
    data = connection.receive()
    try:
        frame = _parse(data)
    except OpmeshError as error:
        link.end(error)
        return
    if frame.bulk_bytes:
        link.receive_bulk(frame, connection.receive_bulk)
    else:
        link.receive_frame(frame, len(data))


def _parse(data: bytes) -> Frame:
    validation.check_fields(data, Frame)
    try:
        return Frame.FromString(data)
    except DecodeError:
        raise validation.malformed(Frame) from None


class SharedReader:
    """The reading side of one stream. Whoever holds `_turn` reads."""

    def __init__(self, link: Link, connection: FrameSocket) -> None:
        self._link, self._connection, self._fd = link, connection, connection.fileno()
        # It is reentrant only so that a thread can try to release it without knowing if it has it.
        self._turn = threading.RLock()
        self._closed = False
        # Whether a thread is in `_wait`, and what else it gives up if it blocks there.
        self._waiting, self._outer = False, thread_state.scope
        self._events = select.epoll()  # What the link's reader waits for.
        self._events.register(self._fd, select.EPOLLIN)
        self._leftover = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._events.register(self._leftover, select.EPOLLIN | select.EPOLLET)
        self._readable = select.poll()
        self._readable.register(self._fd, select.POLLIN)

    def run(self) -> None:
        link, connection = self._link, self._connection
        link.reader = self
        while True:
            with self._turn:
                while connection.has_begun():
                    _take_next(link, connection)
            self._events.poll(-1, 2)

    def close(self) -> None:
        with self._turn:
            self._closed = True
            if self._link.reader is self:
                self._link.reader = None
            self._events.close()
            os.close(self._leftover)

    def read_until(self, done: Callable[[], object]) -> None:
        """For a thread of opmesh's own, which takes any item. It gives up after a moment."""
        deadline = time.monotonic() + _MILLISECONDS / 1000

        def read() -> None:
            while not done() and time.monotonic() < deadline and (data := self._next()):
                if (frame := _parse(data)).bulk_bytes:
                    return
                self._connection.skip(data)
                self._link.receive_frame(frame, len(data))

        self._in_turn(read)

    def read_reply(self, request: PendingReply) -> bool:
        """Writes what is queued, and takes the next frame if that has the reply and no more.

        It is for a user's thread, where Ctrl-C can come at any point, and must tear nothing that
        is another thread's. False if it has not had the turn, and so has written nothing.
        """

        def read() -> None:
            self._link.outbox.write_now()
            if request.done or not (data := self._next()):
                return
            frame = _parse(data)
            items = frame.items
            if len(items) == 1 and items[0].request == request.id and items[0].HasField("reply"):
                self._link.receive_own_reply(frame, len(data), request)
                self._connection.skip(data)  # Last, since a frame that is read again is dropped.

        return self._in_turn(read)

    def pause(self) -> None:
        """A signal's handler has come in `_wait`, and blocks. It may need what this link brings."""
        if not self._closed:
            self._events.modify(self._fd, select.EPOLLIN)
        self._turn.release()
        if self._outer is not None:
            self._outer.pause()

    def resume(self) -> None:
        self._turn.acquire()
        if self._outer is not None:
            self._outer.resume()

    def _wait(self) -> object:
        self._outer = thread_state.scope
        try:
            self._waiting, thread_state.scope = True, self
            return self._readable.poll(_MILLISECONDS)
        finally:
            self._waiting, thread_state.scope, self._outer = False, self._outer, None

    def _next(self) -> bytes | None:
        """Waits a moment for the next frame, and shows it if it is small and whole."""
        connection = self._connection
        if not connection.holds_more and not self._wait():
            return None
        try:
            return connection.peek() if connection.has_begun() else None
        except BaseException:
            connection.shutdown()  # It may have lost bytes. The link goes on over a new stream.
            raise

    def _in_turn(self, read: Callable[[], None]) -> bool:
        # Each `finally` begins with a call into C, before which Python raises no signal's error.
        try:
            if not self._turn.acquire(blocking=False) or self._closed or self._waiting:
                return False
            leftover = True
            try:
                self._events.modify(self._fd, 0)
                read()
                leftover = self._connection.holds_more
            except (OSError, OpmeshError):  # The link's reader meets that too, and deals with it.
                pass
            finally:
                try:
                    if not self._closed:  # It can be, after a pause.
                        self._events.modify(self._fd, select.EPOLLIN)
                finally:
                    if leftover and not self._closed:
                        os.eventfd_write(self._leftover, 1)
            return True
        finally:
            try:  # noqa: SIM105
                self._turn.release()
            except RuntimeError:
                pass
