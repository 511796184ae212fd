"""Has a body's ops run on its accelerator, where PyTorch alone would not put them."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only

from opmesh._execution.body import NOTHING, BodyContext
from opmesh._session.ambient import ambient, current_body
from opmesh._tensor import dispatch, moves, scope
from opmesh._tensor.remote import RemoteTensor
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.invocation import passed_on, users_code
from opmesh_runtime.tensors.schema import leaves

_FACTORIES = frozenset(_device_constructors())
# TorchDynamo cannot look into a set that holds the others.
_TRACEABLE = frozenset(factory for factory in _FACTORIES if "sparse" not in factory.__name__)
# These count on their own tensors, such as an optimizer's step counter, being on the CPU.
_HOST_CODE = ("opmesh.", "opmesh_", "torch.optim", "torch.random", "torch._")
# These take a tensor's values to the host.
_READS = frozenset(
    {"allclose", "cpu", "equal", "is_nonzero", "item", "numpy", "tolist"}
    | {f"__{name}__" for name in ("bool", "complex", "float", "format", "index", "int", "repr")}
)


def body_scope(body: BodyContext) -> contextlib.AbstractContextManager[Any]:
    """The scope in which a body's own code runs."""
    return body.randomness() if body.device.plain else _accelerated(body)


@contextlib.contextmanager
def _accelerated(body: BodyContext) -> Iterator[None]:
    # Autograd's own threads would not see the body, and each serves all the replicas on one GPU,
    # whose hooks wait for each other.
    with (
        torch.autograd.set_multithreading_enabled(False),
        body.randomness(),
        _DefaultDeviceMode(body),
    ):
        yield


@contextlib.contextmanager
def on_core(body: BodyContext, core: Device) -> Iterator[None]:
    """A scope whose ops run on plain tensors of another XLA device of the body's task."""
    outer, body.core = body.core, core
    body.cores.add(core)
    try:
        yield
    finally:
        body.core = outer


class _DefaultDeviceMode(TorchFunctionMode):
    def __init__(self, body: BodyContext) -> None:
        super().__init__()
        self._body = body

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        body, kwargs = self._body, kwargs or {}
        device = body.core or body.device
        if torch.compiler.is_dynamo_compiling():
            # All that follows would break the graph at every op.
            if func in _TRACEABLE and _is_unplaced(kwargs):
                kwargs = {**kwargs, "device": device.torch_device}
            return func(*args, **kwargs)
        if current_body.get() is None:  # A forked child, which cannot use the device.
            return func(*args, **kwargs)
        if _is_factory(func, args, kwargs) and _is_unplaced(kwargs) and _lands(sys._getframe(1)):
            kwargs = {**kwargs, "device": device.torch_device}
        if func is torch.zeros_like and device.lazy and _is_optimizer(sys._getframe(1)):
            func = _uploaded_zeros_like
        if device.lazy and _reads_values(func, args, kwargs):
            args = tree_map_only(torch.Tensor, device.readable, args)
        if ambient.scope or body.cores or has_remote(args) or has_remote(kwargs.values()):
            with device.tracing():
                result = _call_across_devices(body, func, args, kwargs)
        elif device.lazy:
            with device.tracing():
                result = passed_on(func, args, kwargs)
        else:
            result = passed_on(func, args, kwargs)
        if device.lazy or device.part.memory_limit is not None:
            # A graph's results also include the first argument, which may have been written.
            for tensor in tensors_in([result, args[:1]] if device.lazy else result):
                device.hold(tensor)
        return result


def _reads_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is not torch.Tensor.to:
        return getattr(func, "__name__", "") in _READS
    places = [getattr(given, "device", given) for given in (*args[1:], *kwargs.values())]
    return any(
        isinstance(place, str | torch.device) and torch.device(place) != args[0].device
        for place in places
    )


def _is_optimizer(caller: FrameType) -> bool:
    return _module_of(caller).startswith("torch.optim")


def _uploaded_zeros_like(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """New state is then an input, so an optimizer's first step has the graph of later ones."""
    if tensor.device.type != "xla" or kwargs.keys() - {"memory_format"}:
        return torch.zeros_like(tensor, **kwargs)
    return torch.zeros(tensor.shape, dtype=tensor.dtype).to(tensor.device)


def _is_factory(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return func in _FACTORIES or (func is torch.normal and (len(args) > 2 or "size" in kwargs))


def _is_unplaced(kwargs: dict[str, Any]) -> bool:
    """Whether a factory's arguments leave open where its result goes."""
    generator = kwargs.get("generator")
    return (
        kwargs.get("device") is None
        and kwargs.get("out") is None
        and not kwargs.get("pin_memory")
        and (generator is None or generator.device.type != "cpu")
    )


def _lands(caller: FrameType) -> bool:
    """Whether a factory that this frame calls belongs on the device."""
    if scope.current_scope() is not None:
        return False
    # A factory that `users_code` calls is itself the body.
    if caller.f_code is not users_code.__code__ and _module_of(caller).startswith(_HOST_CODE):
        return False
    # A dataset's code makes CPU tensors in a loader's processes, and so it must without them.
    frame: FrameType | None = caller
    while frame is not None and frame.f_code is not users_code.__code__:
        if _module_of(frame).startswith("torch.utils.data"):
            return False
        frame = frame.f_back
    return True


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


_ARITHMETIC = re.compile(r"__r?(add|sub|mul|(true|floor)?div|mod|pow|matmul|and|x?or|[lr]shift)__")
_METHODS = frozenset(name for cls in torch.Tensor.__mro__ for name in vars(cls))
# These are about their arguments as they are, wherever those live.
_LITERAL = frozenset({"to", "type_as", "backward", "grad", "__set__"})


def has_remote(values: Any) -> bool:
    """It runs for every call of PyTorch in a body, so it is written flat."""
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            if has_remote(value):
                return True
        elif issubclass(kind, RemoteTensor):
            return True
    return False


def _call_across_devices(body: BodyContext, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    active = scope.current_scope()
    tensors = tensors_in([args, list(kwargs.values())])
    if not tensors:
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    anchors = tensors_in(kwargs.get("out")) or (tensors_in(args[:1]) if _anchored(func) else [])
    # Another device, or None for plain tensors on `place`.
    target = moves.location(anchors[0]) if anchors else active.device() if active else None
    place = anchors[0].device if anchors else (body.core or body.device).torch_device

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if target is not None:
            return tensor if moves.location(tensor) else moves.move(tensor, target)
        on_host = tensor.is_cpu and not isinstance(tensor, RemoteTensor)
        return tensor if on_host else moves.bring(tensor, None).to(place)

    if name not in _LITERAL:
        with scope.entered(None):
            args, kwargs = tree_map_only(torch.Tensor, bring, (args, kwargs))
    if target is not None:
        return func(*args, **kwargs)
    with scope.entered(None), NOTHING if name in _LITERAL else torch._C._DisableTorchDispatch():
        return func(*args, **kwargs)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _anchored(func: Any) -> bool:
    """Whether a call writes, views or only asks about its first argument, and so runs there."""
    if isinstance(func, torch._ops.OpOverload):
        return func.namespace == "opmesh" or dispatch.op_of(func)[0].anchored
    return _anchored_by_name(getattr(func, "__name__", ""))


@functools.cache
def _anchored_by_name(name: str) -> bool:
    if name.endswith("_"):
        return not _ARITHMETIC.fullmatch(name)
    packet = getattr(torch.ops.aten, name, None) if name else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return name in _METHODS
    ops = [dispatch.op_of(getattr(packet, overload))[0] for overload in packet.overloads()]
    return all(op.query for op in ops) or any(op.schema.view for op in ops)
