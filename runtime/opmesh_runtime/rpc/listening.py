"""Binds a service's address, and says why that fails."""

from __future__ import annotations

import errno
import socket

from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError
from opmesh_runtime.rpc.address import Address

BACKLOG = 4096


def listen_on(address: Address) -> list[socket.socket]:
    """On both families for a wildcard, and on each of a name's addresses that this machine has."""
    check_bindable(address)
    try:
        return _listen(address)
    except OSError as cause:
        raise cannot_listen(address, cause, "--listen") from None


def cannot_listen(address: Address, cause: OSError, flag: str) -> OpmeshError:
    if cause.errno == errno.EADDRINUSE:
        problem = "the port is already in use. Stop the program that has it, or choose another"
    elif cause.errno == errno.EADDRNOTAVAIL or isinstance(cause, socket.gaierror):
        problem = f"{address.host} is not an address of this machine. Choose one that is"
    else:
        problem = f"{cause.strerror or cause}. Choose another address"
    return FailedPreconditionError(f"Cannot listen on {address}: {problem} with {flag}.")


def check_bindable(address: Address) -> None:
    """Binds the address for a moment. It is taken if another program has any that it names."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError as cause:
        raise cannot_listen(address, cause, "--listen") from None
    failures = []
    for family, kind, protocol, _, target in found:
        try:
            with socket.socket(family, kind, protocol) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(target)
        except OSError as cause:
            failures.append(cause)
    taken = [cause for cause in failures if cause.errno == errno.EADDRINUSE]
    if taken or len(failures) == len(found):
        raise cannot_listen(address, (taken or failures)[0], "--listen")


def _listen(address: Address) -> list[socket.socket]:
    if address.is_wildcard and socket.has_dualstack_ipv6():
        both = {"family": socket.AF_INET6, "dualstack_ipv6": True, "backlog": BACKLOG}
        return [socket.create_server(("", address.port), **both)]  # type: ignore[arg-type]
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    listeners, port, failure = list[socket.socket](), address.port, OSError("it has no address")
    for family, (host, _, *rest) in dict.fromkeys((entry[0], entry[4]) for entry in found):
        try:
            target = (host, port, *rest)
            listeners.append(socket.create_server(target, family=family, backlog=BACKLOG))
            port = listeners[0].getsockname()[1]
        except OSError as cause:
            failure = cause
    if not listeners:
        raise failure
    return listeners
