"""An input that a back end reads where it lies, which saves copying a large one first."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from opmesh_runtime.base.cancellation import current_token


class BorrowedBuffer:
    """A transfer goes on after its member has given up, who may then change the input."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._lock = threading.Lock()  # Guards the fields below, and is held during a read.
        self._values = tensor.detach().view(-1)
        self._borrowed = True

    @contextlib.contextmanager
    def reading(self) -> Iterator[torch.Tensor]:
        """The input as a vector. The block must not wait for anything."""
        with self._lock:
            yield self._values

    def copy_to(self, buffer: torch.Tensor) -> None:
        """Ends the borrowed."""
        with self.reading() as values:
            buffer.view(-1).copy_(values)
            self._borrowed = False

    def release(self, _: object = None) -> None:
        """Leaves a copy in its place. Any thread may call it, also inside a device scope."""
        with self._lock, torch._C._DisableTorchDispatch():
            if self._borrowed:
                self._values, self._borrowed = self._values.clone(), False

    @contextlib.contextmanager
    def released_on_cancel(self) -> Iterator[None]:
        """By the canceller, since a cancelled call's lane goes on before the member has noticed."""
        token = current_token.get()
        try:
            if token is not None:
                token.add(self.release)
            yield
        finally:
            if token is not None:
                token.remove(self.release)
