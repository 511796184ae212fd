"""The interface between collectives and whatever moves their data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.board import SharedMemoryFastPath
from opmesh_runtime.collectives.control.loan import BorrowedBuffer
from opmesh_runtime.collectives.control.reduction import Reduction


class TransportError(Exception):
    """Data could not be moved. A back end rarely knows whose fault that is."""


class CollectiveWork(Protocol):
    """One instance that has been launched. It goes on even if nobody waits for it."""

    def wait(self, seconds: float) -> torch.Tensor | None:
        """The result, or None if it is not there in time. Raises `TransportError`."""


class FinishedWork(NamedTuple):
    """A transfer with nothing to wait for."""

    result: torch.Tensor

    def wait(self, seconds: float) -> torch.Tensor:
        return self.result


class PromisedWork(NamedTuple):
    """A transfer that another thread carries out."""

    done: Promise[torch.Tensor]

    def wait(self, seconds: float) -> torch.Tensor | None:
        self.done.wait(seconds)
        if self.done.error is not None:
            raise TransportError(self.done.error.message)
        return self.done.value


class Backend(Protocol):
    """One process's end of a communicator. It knows processes, and nothing of their members.

    Every process launches the same instances in the same order, one at a time, and all members
    have agreed on each. Nothing here waits for another process, but `CollectiveWork.wait`. A buffer is
    row-major and may be overwritten. All but `all_reduce` take a vector of bytes.
    """

    @property
    def ready(self) -> Promise[None]:
        """Resolves once it has connected, or fails. Nothing is launched before."""

    @property
    def fast_path(self) -> SharedMemoryFastPath | None:
        """Where its processes can meet without their leader, if they share memory."""

    def all_reduce(
        self,
        buffer: torch.Tensor,
        reduction: Reduction,
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        """With a `borrowed`, that has the input, and `buffer` is only for the result."""

    def broadcast(self, buffer: torch.Tensor, root: int, timeout: float) -> CollectiveWork: ...

    def all_gather(self, buffer: torch.Tensor, timeout: float) -> CollectiveWork:
        """The result has a row for each process."""

    def all_to_all(
        self, buffer: torch.Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        """`sent` and `received` count the bytes for and from each process."""

    def close(self) -> None:
        """May be called at any time, from any thread, and again."""
