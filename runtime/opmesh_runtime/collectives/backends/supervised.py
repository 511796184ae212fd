"""The supervision that makes NCCL a safe `Backend`.

An NCCL launch may wait for other processes, so a thread of its own makes them. An operation that
nobody waits for would hold the GPU for ever, so that thread has a deadline. And an operation that
one process aborts may end on the others as if it had worked, with wrong data. So a result counts
only once every process has said, through the hosts, that its own part has ended well.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise, after_all
from opmesh_runtime.collectives.backends.nccl import NcclBackend
from opmesh_runtime.collectives.control.backend import (
    CLOSED,
    Backend,
    BorrowedBuffer,
    CollectiveWork,
    PromisedWork,
    TransportError,
    default_stream,
)
from opmesh_runtime.collectives.control.reduction import Reduction

#: Members keep their own deadlines, and explain them better. The thread's is this much later.
TIMEOUT_MARGIN = 10.0


class _QueuedLaunch(NamedTuple):
    launch: Callable[[], CollectiveWork]
    timeout: float
    done: Promise[Tensor]


class SupervisedBackend:
    """A back end that runs NCCL on a thread of its own, and confirms results through the hosts.

    Buffers are on `device`. Its default stream orders their contents, and those of results.
    """

    fast_path = None

    def __init__(self, gpus: NcclBackend, hosts: Backend, device: torch.device) -> None:
        self.ready: Promise[None] = Promise()
        self.gpus, self._hosts, self._device = gpus, hosts, device
        self._jobs: queue.SimpleQueue[_QueuedLaunch | None] = queue.SimpleQueue()
        self._failure: Promise[None] = Promise()
        after_all([gpus.ready, hosts.ready], self._connected)

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        return self._add(
            lambda: self.gpus.all_reduce(buffer, reduction, timeout, borrowed), timeout
        )

    def reduce_scatter(
        self,
        buffer: Tensor,
        reduction: Reduction,
        lengths: Sequence[int],
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        return self._add(
            lambda: self.gpus.reduce_scatter(buffer, reduction, lengths, timeout, borrowed), timeout
        )

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork:
        return self._add(lambda: self.gpus.broadcast(buffer, root, timeout), timeout)

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        return self._add(lambda: self.gpus.all_gather(buffer, timeout), timeout)

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        return self._add(lambda: self.gpus.all_to_all(buffer, sent, received, timeout), timeout)

    def barrier(self, timeout: float) -> CollectiveWork:
        return self._add(lambda: self._barrier(timeout), timeout)

    def close(self) -> None:
        self._stop(CLOSED)

    def _barrier(self, timeout: float) -> CollectiveWork:
        return self._hosts.all_gather(torch.zeros(1, dtype=torch.uint8, device="cpu"), timeout)

    def _stop(self, reason: str) -> None:
        if self._failure.fail(UnavailableError(reason)):
            self._jobs.put(None)
            self.gpus.close()
            self._hosts.close()

    def _connected(self) -> None:
        if (error := self.gpus.ready.error or self._hosts.ready.error) is not None:
            self.ready.fail(error)
        else:
            threads.spawn(self._serve, "opmesh-nccl", may_wait=True)
            self.ready.resolve(None)

    def _add(self, launch: Callable[[], CollectiveWork], timeout: float) -> CollectiveWork:
        done: Promise[Tensor] = Promise()

        def fail(failure: Promise[None]) -> None:
            assert failure.error is not None
            done.fail(failure.error)

        self._failure.on_done(fail)
        done.on_done(lambda _: self._failure.discard(fail))
        self._jobs.put(_QueuedLaunch(launch, timeout, done))
        return PromisedWork(done)

    def _serve(self) -> None:
        try:
            with default_stream(self._device):
                while self._run(self._jobs.get()):
                    pass
        except Exception as error:
            self._stop(str(error).partition("\n")[0])

    def _run(self, job: _QueuedLaunch | None) -> bool:
        if job is None:
            return False
        deadline = time.monotonic() + job.timeout + TIMEOUT_MARGIN
        result = self._await(job.launch(), deadline)
        self._await(self._barrier(job.timeout), deadline)
        job.done.resolve(result)
        return True

    def _await(self, work: CollectiveWork, deadline: float) -> Tensor:
        while True:
            result = work.wait(WAIT_SLICE)
            # It comes before any abort here, so a result that has passed this is not an abort's.
            if self._failure.done:
                raise TransportError(CLOSED)
            if result is not None:
                return result
            if time.monotonic() >= deadline:
                raise TransportError("an NCCL operation outlasted its timeout, and was aborted")
