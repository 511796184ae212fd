"""The socket over which a supervisor and a child make requests of each other.

It carries only descriptors. Each request gets a new pair of sockets, so requests never wait for
each other, and hanging up cancels one.
"""

from __future__ import annotations

import array
import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Sequence
from typing import Any

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import CancelledError, InternalError, OpmeshError
from opmesh_runtime.base.promise import WAIT_SLICE, CancelToken, current_token, on_cancel
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.transport.frame_socket import Finished, FrameSocket

_LARGEST_PICKLE = (1 << 31) - 1
_LARGEST_DATAGRAM = 64 << 10
_MOST_DESCRIPTORS = 8


def datagram_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


# `socket.send_fds` and `recv_fds` would do, but they drop their flags.


def send_datagram(channel: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    """Waits, in a way that can be cancelled, while the other end is too far behind."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
    for _ in Backoff(WAIT_SLICE):
        with contextlib.suppress(BlockingIOError):
            channel.sendmsg([pickle.dumps(message)], rights, socket.MSG_DONTWAIT)
            return


def receive_datagram(channel: socket.socket) -> tuple[Any, list[int]]:
    """Raises OSError once the other end has closed."""
    data, fds = _receive_bytes(channel)
    return pickle.loads(data), fds


def _receive_bytes(channel: socket.socket) -> tuple[bytes, list[int]]:
    fds = array.array("i")
    room = socket.CMSG_SPACE(_MOST_DESCRIPTORS * fds.itemsize)
    data, rights, _, _ = channel.recvmsg(_LARGEST_DATAGRAM, room, socket.MSG_CMSG_CLOEXEC)
    if not data:
        raise ConnectionError("the other process has ended")
    for _, _, packed in rights:
        fds.frombytes(packed)
    return data, list(fds)


class Request:
    """One request, at the end that is to answer it."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._line = FrameSocket(socket.socket(fileno=fds[0]))
        #: The socket that came with it, if any. Its handler must close it.
        self.attached = socket.socket(fileno=fds[1]) if fds[1:] else None
        for surplus in fds[2:]:
            os.close(surplus)

    def __enter__(self) -> Any:
        """Gives the message, or raises OSError if the caller has hung up before it was sent."""
        try:
            return pickle.loads(self._line.receive(_LARGEST_PICKLE))
        except BaseException as error:
            self._line.close()
            if self.attached is not None:
                self.attached.close()
            if isinstance(error, Finished):
                raise ConnectionError("the caller has hung up") from None
            raise

    def __exit__(self, *failure: object) -> None:
        self._line.close()

    def answer(self, work: Callable[[], object]) -> None:
        try:
            self._line.send(pickle.dumps(work()))
        except OpmeshError as error:
            self._line.finish(error)
        except Exception as error:
            self._line.finish(InternalError(f"The worker failed with {error!r}."))

    def answer_unless_cancelled(self, work: Callable[[], object]) -> None:
        """Works on another thread, under a token that the caller cancels by hanging up."""
        token = CancelToken()

        def run() -> None:
            current_token.set(token)
            self.answer(work)

        threads.spawn(run, "opmesh-call", may_wait=True)
        with contextlib.suppress(OSError):
            self._line.receive()
        token.cancel(CancelledError("The RPC was cancelled, or its deadline passed."))


class ControlSocket:
    """One end. Any thread may make requests, and one accepts them.

    A request raises OSError if the other process ends, and whatever opmesh error it answers with.
    """

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel

    def tell(self, message: object) -> None:
        self._open(message, None).close()

    def ask(self, message: object, attached: socket.socket | None = None) -> Any:
        """Waits for the answer, under the current cancel token."""
        token = current_token.get()
        with self._open(message, attached) as line, on_cancel(token, line.shutdown):
            try:
                return pickle.loads(line.receive(_LARGEST_PICKLE))
            except Finished as end:
                raise end.error or ConnectionError("the other process has hung up") from None
            except OSError:
                if token is not None:
                    token.check()
                raise

    def accept(self) -> Request | None:
        """None if its descriptors were lost, because this process has too many open.

        It reads no bytes, since a function may have written to a descriptor that is not its own.
        """
        _, fds = _receive_bytes(self.channel)
        return Request(fds) if fds else None

    def _open(self, message: object, attached: socket.socket | None) -> FrameSocket:
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as undo:
            line = undo.enter_context(FrameSocket(ours))
            with theirs:
                fds = [theirs.fileno()] + ([attached.fileno()] if attached else [])
                send_datagram(self.channel, None, fds)
            with on_cancel(current_token.get(), line.shutdown):
                line.send(pickle.dumps(message))
            undo.pop_all()
        return line
