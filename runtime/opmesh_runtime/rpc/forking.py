"""Keeps a forked child, such as a DataLoader's, from holding this process's connections.

It would hold them past this process's death, so that peers noticed only by their keepalive. gRPC
does not say which sockets are its own, so we go by port.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat

# Each change is one set operation, and a child reads its own copy.
dialled_ports: set[int] = set()


def _release_sockets() -> None:
    if not dialled_ports:
        return
    # With a default timeout, wrapping a socket would make it non-blocking, for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            for fd in map(int, os.listdir("/dev/fd")):
                if _is_ours(fd):
                    # Not closed, or its owner might later close whatever took its number.
                    os.dup2(nothing.fileno(), fd, inheritable=False)
    finally:
        socket.setdefaulttimeout(timeout)
        dialled_ports.clear()


def _is_ours(fd: int) -> bool:
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            return False
        with socket.socket(fileno=os.dup(fd)) as found:
            internet = found.family in (socket.AF_INET, socket.AF_INET6)
            if not internet or found.type != socket.SOCK_STREAM:
                return False
            return found.getpeername()[1] in dialled_ports and _has_keepalive(found)
    except OSError:
        return False


def _has_keepalive(connection: socket.socket) -> bool:
    """gRPC's mark on Linux. The user's own connections may go to the same port of another host."""
    option = getattr(socket, "TCP_USER_TIMEOUT", None)
    return option is not None and connection.getsockopt(socket.IPPROTO_TCP, option) > 0


os.register_at_fork(after_in_child=_release_sockets)
