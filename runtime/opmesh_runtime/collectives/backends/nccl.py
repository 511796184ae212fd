"""What is NCCL's own in a process group. It joins GPUs."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.backends.process_group import ProcessGroupBackend
from opmesh_runtime.collectives.backends.store import CONNECT_TIMEOUT, CommunicatorStore

# PyTorch reads these as it makes a group. The first leaves out its watchdog, which would end the
# process on a fault, or stall the group for a minute. The others disarm one that runs after all.
_SETTINGS = {
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_NAN_CHECK": "0",
}
_environment = threading.Lock()  # Held while the settings are in place.
_LONGEST_PAUSE = 0.001


class NcclBackend(ProcessGroupBackend):
    """The first launch of each kind connects, so it waits for the others, up to CONNECT_TIMEOUT."""

    name = "nccl"
    can_abort = True

    def form(self, store: CommunicatorStore, rank: int, size: int) -> Any:
        nccl: Any = vars(dist)["ProcessGroupNCCL"]  # Only CUDA builds have it.
        options = nccl.Options()
        options._timeout = CONNECT_TIMEOUT
        # If it blocks, a peer that dies while the group connects holds a thread for ever.
        options.config.blocking = int(_is_asked_to_block())
        seconds = str(round(CONNECT_TIMEOUT.total_seconds()))
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", seconds)
        with _settings(), exit_guard:
            return nccl(store, rank, size, options)

    def ends_within(self, work: dist.Work, seconds: float) -> bool:
        # `wait` will not do for a slice: at its timeout it aborts the group.
        started = time.monotonic()
        while not self._has_ended(work):
            if (waited := time.monotonic() - started) >= seconds:
                return False
            time.sleep(min(waited / 8, _LONGEST_PAUSE))
        return True

    def _has_ended(self, work: dist.Work) -> bool:
        # Never beside an abort: `is_completed` would wait for that with the GIL held, and an abort
        # waits for the whole GPU, where another group's operation may need Python to end it.
        with self._lock:
            self._check_open()
            if ended := work.is_completed():
                work.wait()
            return ended


def _is_asked_to_block() -> bool:
    """By NCCL's own switch, which overrides the option anyway, or else by PyTorch's."""
    if (own := os.environ.get("NCCL_COMM_BLOCKING")) in ("0", "1"):
        return own == "1"
    nonblocking = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
    return nonblocking.lower() in ("0", "n", "no", "f", "false")


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    """They are taken back, so that the user's own groups keep their watchdog."""
    with _environment:
        before = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
        os.environ.update(_SETTINGS)
        try:
            yield
        finally:
            for name in _SETTINGS.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
