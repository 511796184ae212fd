"""Works out the address at which others reach this worker."""

from __future__ import annotations

from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.routes import local_ip


def advertised_address(bound: Address, given: Address | None, coordinator: Address) -> Address:
    """A worker that listens on every interface names the one that leads to the coordinator."""
    if given is not None:
        return Address(given.host, given.port or bound.port)
    if not bound.is_wildcard:
        return bound
    try:
        return Address(local_ip(coordinator, own=False, prefer_ipv6=":" in bound.host), bound.port)
    except OSError:
        raise FailedPreconditionError(
            f"Cannot tell which of this machine's addresses leads to {coordinator}. "
            f"Say how others reach this worker with --advertise HOST:PORT."
        ) from None
