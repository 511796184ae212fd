"""The back end of groups whose members are all in one process, so that nothing has to move."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.backend import CollectiveWork, FinishedWork
from opmesh_runtime.collectives.control.loan import BorrowedBuffer
from opmesh_runtime.collectives.control.reduction import Reduction


class InProcessBackend:
    fast_path = None

    def __init__(self) -> None:
        self.ready: Promise[None] = Promise()
        self.ready.resolve(None)

    def all_reduce(
        self,
        buffer: torch.Tensor,
        reduction: Reduction,
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        if borrowed is not None:
            borrowed.copy_to(buffer)
        return FinishedWork(buffer)

    def broadcast(self, buffer: torch.Tensor, root: int, timeout: float) -> CollectiveWork:
        return FinishedWork(buffer)

    def all_gather(self, buffer: torch.Tensor, timeout: float) -> CollectiveWork:
        return FinishedWork(buffer.unsqueeze(0))

    def all_to_all(
        self, buffer: torch.Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        return FinishedWork(buffer)

    def close(self) -> None:
        pass
