"""The back end between GPUs: a process group of NCCL's, with one rank for each process.

Waits are made in slices, an operation that nobody waits for is kept with its buffers until it ends,
and the group is destroyed on a thread of its own. `supervised.py` makes it a safe `Backend`.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.backends.store import CONNECT_TIMEOUT, CommunicatorStore
from opmesh_runtime.collectives.control.backend import (
    CLOSED,
    BorrowedBuffer,
    CollectiveWork,
    TransportError,
)
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.compat.backends import set_timeout
from opmesh_runtime.tensors.raw import as_bytes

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
_COMBINERS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Members keep their own deadlines. NCCL's comes later, and only frees what they have left behind.
_TIMEOUT_MARGIN = 60.0
# About as many milliseconds as 32 bits can count.
_MAX_TIMEOUT = 20 * 86400.0


@dataclass(eq=False)
class _NcclWork:
    backend: NcclBackend
    work: dist.Work
    result: Callable[[], Tensor]

    def wait(self, seconds: float) -> Tensor | None:
        with exit_guard:
            try:
                if not self.backend.ends_within(self.work, seconds):
                    return None
            except RuntimeError as error:
                raise TransportError(_first_sentence(error)) from None
        self.backend._pending.discard(self)
        return self.result()


class NcclBackend:
    """`Reduction` brings every dtype down to those that NCCL has.

    The first launch of each kind connects, so it waits for the others, up to CONNECT_TIMEOUT.
    """

    def __init__(self, store: CommunicatorStore, rank: int, size: int) -> None:
        self.ready: Promise[None] = Promise()
        self._store = store
        self._rank, self._size = rank, size
        self._closed: Promise[None] = Promise()
        self._lock = threading.Lock()  # Guards the fields below, but for discarding from the set.
        self._group: Any = None
        self._pending: set[_NcclWork] = set()
        exit_guard.owners.add(self)
        threads.spawn(self._connect, "opmesh-nccl-connect")

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        if borrowed is not None:
            borrowed.copy_to(buffer)
        if buffer.is_complex() and reduction.combiner == "prod":
            # NCCL has no complex numbers, and their product does not split into two real ones.
            parts = [torch.empty_like(buffer) for _ in range(self._size)]
            arguments = (list(map(_real, parts)), _real(buffer), _limit(timeout))
            return self._launch("allgather", arguments, lambda: reduction.fold(parts))
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = _COMBINERS[reduction.combiner], _limit(timeout)
        return self._launch("allreduce", ([_real(buffer)], options), lambda: buffer)

    def reduce_scatter(
        self,
        buffer: Tensor,
        reduction: Reduction,
        lengths: Sequence[int],
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        """NCCL's own needs equal parts. Sending each process its part moves as few bytes."""
        if borrowed is not None:
            borrowed.copy_to(buffer)
        terms = buffer.new_empty((self._size, lengths[self._rank]))
        options = dist.AllToAllOptions()
        options.timeout = _limit(timeout)
        sent = [length * buffer.element_size() for length in lengths]
        arguments = (
            as_bytes(terms),
            as_bytes(buffer),
            [sent[self._rank]] * self._size,
            sent,
            options,
        )
        return self._launch("alltoall_base", arguments, lambda: reduction.fold(terms.unbind()))

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, _limit(timeout)
        return self._launch("broadcast", ([buffer], options), lambda: buffer)

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        rows = buffer.new_empty((self._size, len(buffer)))
        return self._launch("allgather", (list(rows), buffer, _limit(timeout)), lambda: rows)

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        result = buffer.new_empty(sum(received))
        options = dist.AllToAllOptions()
        options.timeout = _limit(timeout)
        arguments = (result, buffer, received, sent, options)
        return self._launch("alltoall_base", arguments, lambda: result)

    def ends_within(self, work: dist.Work, seconds: float) -> bool:
        """Says whether the work ends in time, or leaves it running. A failure is a RuntimeError."""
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

    def close(self) -> None:
        if not self._closed.resolve(None):
            return
        self._store.abandon()
        if not exit_guard.exiting:
            # Python 3.12 may refuse new threads at exit, and then the group is leaked.
            with contextlib.suppress(RuntimeError):
                threads.spawn(self._destroy, "opmesh-nccl-close")

    def _launch(
        self, method: str, arguments: Sequence[object], result: Callable[[], Tensor]
    ) -> CollectiveWork:
        with self._lock, exit_guard:
            self._check_open()
            self._forget_finished()
            launched = _NcclWork(self, getattr(self._group, method)(*arguments), result)
            self._pending.add(launched)
        return launched

    def _check_open(self) -> None:
        if self._closed.done:
            raise TransportError(CLOSED)

    def _form(self) -> Any:
        nccl: Any = vars(dist)["ProcessGroupNCCL"]  # Only CUDA builds have it.
        options = nccl.Options()
        set_timeout(options, CONNECT_TIMEOUT)
        # If it blocks, a peer that dies while the group connects holds a thread for ever.
        options.config.blocking = int(_is_asked_to_block())
        seconds = str(round(CONNECT_TIMEOUT.total_seconds()))
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", seconds)
        with _settings(), exit_guard:
            return nccl(self._store, self._rank, self._size, options)

    def _connect(self) -> None:
        try:
            self._group = self._form()
        except Exception as error:
            self.ready.fail(UnavailableError(_first_sentence(error)))
        else:
            self.ready.resolve(None)

    def _destroy(self) -> None:
        self.ready.wait()
        # After any launch that is under way, which might otherwise connect past the abort.
        with contextlib.suppress(TransportError), self._lock, exit_guard:
            if self._group is not None:
                self._group.abort()
            self._pending.clear()
            self._group = None
            exit_guard.owners.discard(self)

    def _forget_finished(self) -> None:
        for launched in list(self._pending):
            if launched.work.is_completed():
                self._pending.discard(launched)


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


def _limit(timeout: float) -> timedelta:
    return timedelta(seconds=min(timeout + _TIMEOUT_MARGIN, _MAX_TIMEOUT))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _first_sentence(error: Exception) -> str:
    """Its first sentence, without the source location before it or the advice after."""
    text = str(error).partition("\n")[0]
    if text.startswith("["):
        text = text.partition("] ")[2].partition(". ")[0] or text
    return text.rstrip(". ")
