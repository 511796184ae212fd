"""The interface between collectives and the back ends that move their data."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from opmesh_runtime.base.cancellation import current_token
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.fast_path import SharedMemoryFastPath
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.devices.device import Device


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
    have agreed on each. Nothing here waits for another process, but `CollectiveWork.wait`. A buffer
    is row-major and may be overwritten. All but `all_reduce` take a vector of bytes.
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


class Gpu(NamedTuple):
    device: Device
    #: That of its hardware, which other logical devices and other processes may share.
    uuid: str

    def bring(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor if it is on this hardware, and else a copy."""
        here = self.device.torch_device
        if tensor.device == here:
            return tensor
        with default_stream(tensor.device), default_stream(here):
            return self.device.adopt(tensor) if tensor.is_cpu else tensor.to(here)


def identify_gpu(device: Device) -> Gpu | None:
    """None unless NCCL can use it."""
    if device.torch_device.type != "cuda" or not dist.is_nccl_available():
        return None
    return Gpu(device, str(torch.cuda.get_device_properties(device.torch_device).uuid))


@contextlib.contextmanager
def default_stream(device: torch.device) -> Iterator[None]:
    """Work in it comes after what this thread has issued, and before what it issues next."""
    if device.type != "cuda":
        yield
        return
    own, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if own != default:
        default.wait_stream(own)
    try:
        with torch.cuda.device(device), torch.cuda.stream(default):
            yield
    finally:
        if own != default:
            own.wait_stream(default)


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
