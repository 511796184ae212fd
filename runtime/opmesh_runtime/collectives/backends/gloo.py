"""What is Gloo's own in a process group. It joins hosts."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.backends.process_group import ProcessGroupBackend
from opmesh_runtime.collectives.backends.store import CONNECT_TIMEOUT, CommunicatorStore


class GlooBackend(ProcessGroupBackend):
    name = "gloo"
    can_abort = False

    def __init__(
        self, store: CommunicatorStore, rank: int, size: int, find_ip: Callable[[], str]
    ) -> None:
        self._find_ip = find_ip
        super().__init__(store, rank, size)

    def form(self, store: CommunicatorStore, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        ip = self._find_ip()
        with exit_guard:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=ip, lazy_init=False)]
            options._timeout = CONNECT_TIMEOUT
            try:
                return gloo(store, rank, size, options)
            finally:
                del options  # It holds the listening socket.

    def ends_within(self, work: dist.Work, seconds: float) -> bool:
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            # The end of the slice and a failure raise alike.
            if not work.is_completed():
                return False
            work.wait()
        return True
