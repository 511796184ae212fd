"""The options of `torch.distributed`'s process groups, for those that are made directly."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Sets how long a Gloo or NCCL group that is made with these options waits for its peers."""
    options._timeout = timeout


def gloo_group(store: Any, rank: int, size: int, ip: str, timeout: timedelta) -> Any:
    """Makes a Gloo group that listens on that address, and waits until its peers have connected."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=ip, lazy_init=False)]
    set_timeout(options, timeout)
    try:
        return gloo(store, rank, size, options)
    finally:
        del options  # It holds the listening socket.
