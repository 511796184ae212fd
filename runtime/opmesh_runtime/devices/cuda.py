"""NVIDIA GPUs.

Each lane has a stream for its eager ops. Bodies and collectives use the GPU's default stream, as
ordinary PyTorch code expects, so an object that several lanes call is only ever on one stream.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import FailedPreconditionError, InternalError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.compat.backends import use_expandable_segments
from opmesh_runtime.compat.dispatch import ignore_lazy_bits
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.devices.device import Accelerator, GeneratorLike, Queue, Scope
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.tensors.raw import EXPORTERS, dense_parts

#: Fails once a kernel has ruined this process's CUDA context, which nothing but a restart mends.
ruined: Promise[None] = Promise()

# CUDA's codes for a call that the capture of a graph forbids. They leave the context sound.
_CAPTURE_ERRORS = range(900, 909)


class _StreamQueue(Queue):
    """The CUDA stream of one lane."""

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
    """One GPU, or a part of one."""

    def __init__(self, name: str, part: DevicePart, whole: bool) -> None:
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

    def default_generator(self) -> GeneratorLike:
        # Without a context, or a checkpoint would make one on each GPU that its client can see.
        with _starting(self.part):
            torch.cuda.init()
        return torch.cuda.default_generators[self.part.index]


EXPORTERS["cuda"] = lambda tensor: _staged(tensor, torch.device("cpu"), tensor.device)


@functools.cache
def start(part: DevicePart) -> None:
    """Makes the GPU's context, which takes seconds."""
    with _starting(part):
        torch.cuda.init()
        if part.growth:
            use_expandable_segments()
        torch.cuda.synchronize(part.index)


@contextlib.contextmanager
def _starting(part: DevicePart) -> Iterator[None]:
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
    # `record_stream` counts as a write. For a tensor with a lazy bit, PyTorch would record a copy,
    # and then look for a result that the op does not have.
    with ignore_lazy_bits():
        for part in dense_parts(tensor):
            part.record_stream(stream)


def _staged(tensor: torch.Tensor, target: torch.device, gpu: torch.device) -> torch.Tensor:
    stream = torch.cuda.current_stream(gpu)
    # The copy waits for it anyway. Were a fault to show only then, freeing the pinned memory would
    # abort the process.
    _wait(stream)
    return staged_copy(tensor, target, lambda: functools.partial(_wait, stream.record_event()))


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
                "so it must be restarted, which a worker does by itself. An index or a label out "
                "of range is the usual cause: run the same work on a CPU, or with "
                "CUDA_LAUNCH_BLOCKING=1, to find it."
            )
        )
        assert ruined.error is not None
        raise error_codec.fresh(ruined.error) from None


_PIECE_BYTES = 8 << 20
# Below this, the driver's own staging does as well.
_SMALL_BYTES = 256 << 10
_SLOTS = 2

#: Marks this thread's work on the GPU so far, and returns a function that waits for it.
Fence = Callable[[], Callable[[], object]]


def staged_copy(
    source: torch.Tensor, device: torch.device, fence: Fence, pin: bool = True
) -> torch.Tensor:
    """A finished copy between the host and a GPU, without gaps, through a little pinned memory.

    The host works on one piece while the GPU moves the next. Pinning a whole tensor would double
    what the host holds, and PyTorch never gives pinned memory back.
    """
    if source.is_sparse:
        return source.to(device)
    meta = Meta.of(source)
    compact = meta.compact()
    target = torch.empty_strided(compact.shape, compact.strides, dtype=meta.dtype, device=device)
    if meta.nbytes < _SMALL_BYTES or meta.special or compact.strides != meta.strides:
        return target.copy_(source)
    sources, targets = _pieces(source), _pieces(target)
    slots = [
        torch.empty(len(piece), dtype=torch.uint8, device="cpu", pin_memory=pin)
        for piece in sources[:_SLOTS]
    ]
    filled: dict[int, Callable[[], object]] = {}
    emptied: dict[int, Callable[[], object]] = {}
    for turn in range(len(sources) + 1):
        if turn < len(sources):
            if turn >= _SLOTS:
                emptied.pop(turn - _SLOTS)()
            slots[turn % _SLOTS][: len(sources[turn])].copy_(sources[turn], non_blocking=True)
            filled[turn] = _done if source.is_cpu else fence()
        if (last := turn - 1) >= 0:
            filled.pop(last)()
            targets[last].copy_(slots[last % _SLOTS][: len(targets[last])], non_blocking=True)
            emptied[last] = fence() if source.is_cpu else _done
    for wait in emptied.values():
        wait()
    return target


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The pieces of its bytes, in the order of memory."""
    flat = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
    return tuple(flat.split(_PIECE_BYTES))


def _done() -> None:
    pass
