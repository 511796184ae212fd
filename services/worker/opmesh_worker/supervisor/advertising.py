"""Picks the address that a worker publishes, which must lead to it from other hosts too."""

from __future__ import annotations

from opmesh_runtime.base.errors import FailedPreconditionError, InvalidArgumentError
from opmesh_runtime.rpc.address import Address, is_loopback, local_ip
from opmesh_runtime.rpc.interfaces import outward_ip


def advertised_address(bound: Address, given: Address | None, coordinator: Address) -> Address:
    """Raises if the coordinator is on another host, and only this host could use the address."""
    if given is not None:
        address = Address(given.host, given.port or bound.port)
    else:
        address = Address(_own_ip(bound, coordinator), bound.port) if bound.is_wildcard else bound
    # Other hosts look a name up for themselves, so it does not matter that Debian takes its own
    # for 127.0.1.1. But a worker that has bound that name listens nowhere else. One that names
    # another host or port has something in front of it.
    unreachable = is_loopback(address.host) or (address == bound and bound.resolves_to_loopback())
    if unreachable and _is_elsewhere(coordinator):
        raise InvalidArgumentError(
            f"This worker's address, {address}, is on loopback, but its coordinator is on another "
            f"host, {coordinator.host}. Pass --listen 0.0.0.0:7471, and give any --advertise the "
            "name or address by which other hosts know this one."
        )
    return address


def _own_ip(bound: Address, coordinator: Address) -> str:
    """That of the interface which leads to the coordinator, unless that is loopback."""
    ipv6 = ":" in bound.host
    try:
        ip = local_ip(coordinator, own=False, prefer_ipv6=ipv6)
    except OSError:
        raise FailedPreconditionError(
            f"Cannot tell which of this machine's addresses leads to {coordinator}. "
            f"Say how others reach this worker with --advertise HOST:PORT."
        ) from None
    return outward_ip(allow_ipv6=ipv6) if is_loopback(ip) else ip


def _is_elsewhere(address: Address) -> bool:
    try:
        local_ip(address, own=True, prefer_ipv6=False)
    except OSError:
        return not address.is_wildcard
    return False
