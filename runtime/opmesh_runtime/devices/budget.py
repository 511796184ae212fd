"""The memory limit of a logical device. Hardware can be capped only as a whole."""

from __future__ import annotations

import threading
import weakref

import torch

from opmesh_runtime.base.errors import ResourceExhaustedError
from opmesh_runtime.tensors.raw import dense_parts


class Budget:
    """Counts the live storages that it has been shown, so it misses a kernel's temporaries."""

    def __init__(self, device: str, limit: int) -> None:
        self._device, self._limit = device, limit
        self._lock = threading.Lock()  # Guards the two fields below.
        self._used = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        # A storage may be freed under the lock, so its callback only appends here.
        self._freed: list[weakref.ref[torch.UntypedStorage]] = []

    def charge(self, tensor: torch.Tensor) -> None:
        """Raises ResourceExhaustedError, and counts nothing, if the tensor does not fit."""
        # Some in a body have none to show, such as a compressed one, or a row under `vmap`.
        storages = [p.untyped_storage() for p in dense_parts(tensor) if torch._C._has_storage(p)]
        sizes = {weakref.ref(storage, self._freed.append): storage.nbytes() for storage in storages}
        with self._lock:
            while self._freed:
                self._used -= self._sizes.pop(self._freed.pop(), 0)
            more = sum(size - self._sizes.get(key, 0) for key, size in sizes.items())
            if more > 0 and self._used + more > self._limit:
                raise ResourceExhaustedError(
                    f"{self._device} is out of memory: {_mib(more)} more would pass its memory "
                    f"limit of {_mib(self._limit)}, of which {_mib(self._used)} is in use. Free "
                    "tensors, or raise the limit."
                )
            self._sizes.update(sizes)
            self._used += more


def _mib(size: int) -> str:
    return f"{size / (1 << 20):.4g} MiB"
