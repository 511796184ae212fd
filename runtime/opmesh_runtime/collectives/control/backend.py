"""The interface between collectives and the back ends that move their data."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.promise import Promise, resolved
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.collectives.control.rendezvous import GroupsClient
from opmesh_runtime.compat.dispatch import no_dispatch
from opmesh_runtime.devices.device import Device

#: The most that one member can bring to a fast path.
FAST_PATH_BYTES = (1 << 20) + 4096
#: How long a process waits on a fast path for the others, in seconds.
PEER_TIMEOUT = 0.05
CLOSED = "the communicator was closed"


class TransportError(Exception):
    """Data could not be moved. A back end rarely knows whose fault that is."""


class CollectiveWork(Protocol):
    """One instance that has been launched. It goes on even if nobody waits for it."""

    def wait(self, seconds: float) -> Tensor | None:
        """The result, or None if it is not there in time. Raises `TransportError`."""


class FinishedWork(NamedTuple):
    """An instance that has nothing to wait for."""

    result: Tensor

    def wait(self, seconds: float) -> Tensor:
        return self.result


class PromisedWork(NamedTuple):
    """An instance that another thread carries out."""

    done: Promise[Tensor]

    def wait(self, seconds: float) -> Tensor | None:
        self.done.wait(seconds)
        if self.done.error is not None:
            raise TransportError(self.done.error.message)
        return self.done.value


class Mover(Protocol):
    """The collectives of a `Backend`."""

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        """If `borrowed` is given, it holds the input, and `buffer` is only for the result."""

    def reduce_scatter(
        self,
        buffer: Tensor,
        reduction: Reduction,
        lengths: Sequence[int],
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        """`lengths` counts the elements that each process gets. The result is a vector."""

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork: ...

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        """The result has a row for each process."""

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        """`sent` and `received` count the bytes for and from each process."""


class Backend(Mover, Protocol):
    """One process's end of a communicator. It knows processes, and nothing of their members.

    Every process launches the same instances in the same order, one at a time, and all members
    have agreed on each. Nothing here waits for another process, but `CollectiveWork.wait`. A buffer
    is row-major and may be overwritten. Those that do not reduce take a vector of bytes.
    """

    @property
    def ready(self) -> Promise[None]:
        """Resolves once it has connected, or fails. Nothing is launched before."""

    @property
    def fast_path(self) -> FastPath | None:
        """How its processes can do without their leader, if they can."""

    def barrier(self, timeout: float) -> CollectiveWork:
        """It ends once every process has finished all that was launched before it."""

    def close(self) -> None:
        """May be called at any time, from any thread, and again."""


class FastPathMember(Protocol):
    """What a fast path needs of the member that uses it."""

    def combine(self, buffers: list[Tensor], source: int) -> Tensor:
        """Takes all buffers in rank order, which it must not keep, and the source's rank."""

    def check(self, absent: Sequence[int]) -> None:
        """Raises to end a long wait for processes that do not answer: these, if that is known."""

    def withdrawing(self, settled: Promise[None]) -> None:
        """It has given up, but others may yet use what it has sent, until this resolves."""


class FastPath(Protocol):
    """A way for processes to agree on a small instance and swap its data, without the leader."""

    def exchange(
        self, signature: bytes, buffer: Tensor, is_source: bool | None, member: FastPathMember
    ) -> Tensor | None:
        """Returns what the member combines, or None if nothing happened and the leader must decide.

        Args:
            signature: Describes the instance. It must be the same in every process.
            buffer: This process's input.
            is_source: None, unless exactly one process must say True.
            member: Whose instance it is.

        Raises:
            TransportError: It has failed here, and may have worked in other processes.
        """

    def bypass(self, change: int) -> None:
        """Counts this process's instances that wait for the leader, so that others go there too."""


class ConnectRequest(NamedTuple):
    """Describes one process's end of a new communicator between several processes."""

    namespace: str
    communicator: int
    #: In rank order.
    processes: Sequence[common_pb2.Endpoint]
    rank: int
    #: Whether the leader has ruled out shared memory.
    ring: bool
    #: The GPU on which this process's members are combined, if the data stays on GPUs.
    hub: Gpu | None
    #: Has the key-value store through which the processes find each other.
    coordinator: GroupsClient


#: Makes a back end without blocking. The engine supplies it, so that control knows no back end.
BackendFactory = Callable[[ConnectRequest], Backend]


class BorrowedBuffer:
    """An input that a back end reads where it lies, which saves copying a large one first.

    An instance goes on after its member has given up, who may then change the input. So a member
    that gives up must `release` it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._lock = threading.Lock()  # Guards the fields below, and is held during a read.
        self._values = tensor.detach().view(-1)
        self._borrowed = True

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tensor]:
        """The input as a vector. The block must not wait for anything."""
        with self._lock:
            yield self._values

    def copy_to(self, buffer: Tensor) -> None:
        """Copies the input into the buffer, after which it is no longer borrowed."""
        with self.reading() as values:
            buffer.view(-1).copy_(values)
            self._borrowed = False

    def release(self, _: object = None) -> None:
        """Leaves a copy in its place. Any thread may call it, also inside a device scope."""
        with self._lock, no_dispatch():
            if self._borrowed:
                self._values, self._borrowed = self._values.clone(), False


class Gpu(NamedTuple):
    """A logical device that NCCL can use."""

    device: Device
    #: That of its hardware, which other logical devices and other processes may share.
    uuid: str

    def bring(self, tensor: Tensor) -> Tensor:
        """The tensor if it is on this hardware, and else a copy."""
        here = self.device.torch_device
        if tensor.device == here:
            return tensor
        with default_stream(tensor.device), default_stream(here):
            return self.device.adopt(tensor) if tensor.is_cpu else tensor.to(here)


def identify_gpu(device: Device) -> Gpu | None:
    """Describes the device's GPU, or returns None if NCCL cannot use it."""
    if device.torch_device.type != "cuda" or not dist.is_nccl_available():
        return None
    return Gpu(device, str(torch.cuda.get_device_properties(device.torch_device).uuid))


@contextlib.contextmanager
def default_stream(device: torch.device) -> Iterator[None]:
    """A scope on the device's default stream, in order with the thread's work before and after.

    All of a collective's work on a GPU is on that stream, whichever thread issues it. So the
    staging, the launch and the finish, which may be three threads', need no other order.
    """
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
    """The back end of a group whose members are all in one process, so that nothing moves."""

    fast_path = None

    def __init__(self) -> None:
        self.ready = resolved(None)

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        if borrowed is not None:
            borrowed.copy_to(buffer)
        return FinishedWork(buffer)

    def reduce_scatter(
        self,
        buffer: Tensor,
        reduction: Reduction,
        lengths: Sequence[int],
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        return self.all_reduce(buffer.view(-1), reduction, timeout, borrowed)

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork:
        return FinishedWork(buffer)

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        return FinishedWork(buffer.unsqueeze(0))

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        return FinishedWork(buffer)

    def barrier(self, timeout: float) -> CollectiveWork:
        return FinishedWork(no_bytes())

    def close(self) -> None:
        pass


def no_bytes() -> Tensor:
    """The result of a barrier."""
    return torch.empty(0, dtype=torch.uint8, device="cpu")
