"""NVIDIA GPUs.

Each lane has a stream for its eager ops. Bodies and collectives use the GPU's default stream, as
ordinary PyTorch code expects, so an object that several lanes call is only ever on one stream.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator

import torch

from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import FailedPreconditionError, InternalError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.devices import staging
from opmesh_runtime.devices.accelerator import Accelerator
from opmesh_runtime.devices.device import Generator, Queue, Scope
from opmesh_runtime.devices.parts import Part
from opmesh_runtime.tensors.raw import dense_parts

#: Fails once a kernel has ruined this process's CUDA context, which nothing but a restart mends.
ruined: Promise[None] = Promise()

# `record_stream` counts as a write. For a tensor with a lazy bit, PyTorch would record a copy, and
# then look for a result that the op does not have.
_KEYS = torch._C.DispatchKey
_LAZY_BITS = functools.reduce(
    operator.or_, map(torch._C.DispatchKeySet, (_KEYS.Conjugate, _KEYS.Negative, _KEYS.ZeroTensor))
)
# CUDA's codes for a call that the capture of a graph forbids. They leave the context sound.
_CAPTURE_ERRORS = range(900, 909)


class _StreamQueue(Queue):
    def __init__(self, device: torch.device) -> None:
        # PyTorch deals streams in turn from one pool per priority. NCCL's come from the ordinary
        # one, and a lane that shared one would wait for another's collective.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def bound(self) -> Scope:
        return _on(self._stream)

    def drain(self) -> None:
        _wait(self._stream)

    def when_drained(self, callback: Callable[[], object]) -> None:
        def wait(event: torch.cuda.Event | None) -> None:
            # A thread that has chosen no device would make a context on GPU 0.
            with contextlib.suppress(RuntimeError), torch.cuda.device(self._stream.device):
                _wait(event or self._stream)
            callback()

        try:
            event = None if self._stream.query() else self._stream.record_event()
        except RuntimeError:
            wait(None)
            return
        if event is None:
            callback()
        else:
            threads.spawn(functools.partial(wait, event), "opmesh-cuda-wait", may_wait=True)


class CudaDevice(Accelerator):
    def __init__(self, name: str, part: Part, whole: bool) -> None:
        super().__init__(name, part, whole)
        self.torch_device = torch.device("cuda", part.index)

    def new_queue(self) -> Queue:
        start(self.part)
        return _StreamQueue(self.torch_device)

    @contextlib.contextmanager
    def visit(self, queue: Queue | None) -> Iterator[None]:
        start(self.part)
        if queue is not None:
            queue.drain()
        stream = torch.cuda.default_stream(self.torch_device)
        with _on(stream):
            try:
                yield
            finally:
                _wait(stream)

    def launch(self, wait: bool = False) -> None:
        _wait(torch.cuda.current_stream(self.torch_device))

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            tensor = _staged(tensor, self.torch_device, self.torch_device)
        elif tensor.device != self.torch_device:
            tensor = tensor.to(self.torch_device)
        else:
            # Or the allocator could reuse it on the stream that made it, while this one reads it.
            _note_use(tensor, torch.cuda.current_stream(self.torch_device))
        self.hold(tensor)
        return tensor

    @staticmethod
    def export(tensor: torch.Tensor) -> torch.Tensor:
        return _staged(tensor, torch.device("cpu"), tensor.device)

    def default_generator(self) -> Generator:
        # Without a context, or a checkpoint would make one on each GPU that its client can see.
        with _starting(self.part):
            torch.cuda.init()
        return torch.cuda.default_generators[self.part.index]


@functools.cache
def start(part: Part) -> None:
    """Makes the GPU's context, which takes seconds."""
    with _starting(part):
        torch.cuda.init()
        if part.growth:
            _grow_in_place()
        torch.cuda.synchronize(part.index)


@contextlib.contextmanager
def _starting(part: Part) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        raise FailedPreconditionError(f"CUDA cannot start on GPU {part.index}: {error}") from None


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    # The device comes first, or leaving the stream's scope would make a context on GPU 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _note_use(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    with torch._C._ExcludeDispatchKeyGuard(_LAZY_BITS):
        for part in dense_parts(tensor):
            part.record_stream(stream)


def _staged(tensor: torch.Tensor, target: torch.device, gpu: torch.device) -> torch.Tensor:
    stream = torch.cuda.current_stream(gpu)
    # The copy waits for it anyway. Were a fault to show only then, freeing the pinned memory would
    # abort the process.
    _wait(stream)
    return staging.copy(tensor, target, lambda: functools.partial(_wait, stream.record_event()))


def _wait(work: torch.cuda.Stream | torch.cuda.Event) -> None:
    """A kernel's own fault, such as an assert, shows here. All of those are for good."""
    try:
        work.synchronize()
    except RuntimeError as error:
        if getattr(error, "error_code", None) in _CAPTURE_ERRORS:
            raise FailedPreconditionError(
                "This GPU cannot be waited for while a CUDA graph is being captured. Capture with "
                'capture_error_mode="thread_local", and use no other device meanwhile.'
            ) from None
        ruined.fail(
            InternalError(
                f"A kernel has ruined this process's CUDA context ({str(error).splitlines()[0]}), "
                "so it must be restarted. An index or a label out of range is the usual cause: run "
                "the same work on a CPU, or with CUDA_LAUNCH_BLOCKING=1, to find it."
            )
        )
        assert ruined.error is not None
        raise error_codec.fresh(ruined.error) from None


def _grow_in_place() -> None:
    """Has the allocator extend its segments as they are needed, instead of reserving new ones."""
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")
