"""Finds the local IP address at which a communicator's other processes can reach this one."""

from __future__ import annotations

from collections.abc import Sequence

from opmesh_runtime.collectives.control.backend import TransportError
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.routes import local_ip


def reachable_ip(own: str, coordinator: str, peers: Sequence[str]) -> str:
    """Takes HOST:PORT addresses, of which a client's is empty. May block on DNS.

    It is the advertised host if that is one of this machine's, and otherwise the address that
    routes to the coordinator.
    """
    # Gloo refuses to mix families, and a name such as "localhost" may have both.
    uses_ipv6 = any(address.startswith("[") for address in (own, *peers))
    problem = None
    for address, is_own in ((own, True), (coordinator, False)):
        try:
            if address:
                return local_ip(Address.parse(address), own=is_own, prefer_ipv6=uses_ipv6)
        except (OSError, ValueError) as error:
            problem = error
    raise TransportError(f"no local address leads to the coordinator at {coordinator}: {problem}")
