"""The Gloo back end, which joins hosts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.backends.process_group import (
    CONNECT_TIMEOUT,
    CommunicatorStore,
    ProcessGroupBackend,
)
from opmesh_runtime.collectives.control.backend import TransportError
from opmesh_runtime.compat.backends import gloo_group
from opmesh_runtime.rpc.address import Address, local_ip


class GlooBackend(ProcessGroupBackend):
    """The process group between hosts. Its operations cannot be aborted."""

    name = "gloo"
    can_abort = False

    def __init__(
        self, store: CommunicatorStore, rank: int, size: int, find_ip: Callable[[], str]
    ) -> None:
        self._find_ip = find_ip
        super().__init__(store, rank, size)

    def form(self, store: CommunicatorStore, rank: int, size: int) -> Any:
        ip = self._find_ip()
        with exit_guard:
            return gloo_group(store, rank, size, ip, CONNECT_TIMEOUT)

    def ends_within(self, work: dist.Work, seconds: float) -> bool:
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            # The end of the slice and a failure raise alike.
            if not work.is_completed():
                return False
            work.wait()
        return True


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
