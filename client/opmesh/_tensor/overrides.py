"""The few ops that the client handles itself. Each may return NotImplemented to decline."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from opmesh._session.ambient import ambient
from opmesh._tensor import dispatch, moving, remote, scope
from opmesh._tensor.ops import Op

Override = Callable[[Op, Any, dict[str, Any]], Any]


def find(op: Op) -> Override | None:
    return _BY_NAME.get(op.schema.name, _decompose if op.composite else None)


def _decompose(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under `inference_mode`. Run whole, `reshape` or `to` would alias without our knowing."""
    with scope.entered(ambient.scope):
        return op.func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _detach(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Devices know nothing of autograd, so a new wrapper is all that it takes."""
    tensor = args[0]
    if not isinstance(tensor, remote.RemoteTensor) or tensor._handle.meta.sparse:
        return NotImplemented
    return dispatch.wrap_view(tensor._handle, tensor)


def _lift(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """How `torch.tensor` and its kin show a scope the tensor that they have made."""
    active = scope.current_scope()
    if active is None or isinstance(args[0], remote.RemoteTensor) or args[0].is_meta:
        return args[0]
    return moving.copy_value(args[0], active.device())


def _set(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    target, source = args
    if not any(isinstance(tensor, remote.RemoteTensor) for tensor in args):
        return NotImplemented
    if moving.location(target) is not moving.location(source):
        source = moving.copy_value(source, moving.location(target))
    if not isinstance(target, remote.RemoteTensor):
        return op.func(target, source)
    remote.adopt(target, source._handle)
    return target


def _empty(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Keeps plain the placeholders to which unpickling and `deepcopy` then give local memory."""
    if ambient.scope is None or isinstance(args[0], remote.RemoteTensor):
        return NotImplemented
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    rebuilding = frame is not None and frame.f_globals.get("__name__") in _REBUILDERS
    return op.func(*args, **kwargs) if rebuilding else NotImplemented


def _pack(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """The batch sizes come here, as they do from a GPU, because RNNs read their memory directly."""
    data, sizes = dispatch.issue(op, args, kwargs, None)
    return data, moving.copy_value(sizes, None) if isinstance(sizes, remote.RemoteTensor) else sizes


_REBUILDERS = ("torch._tensor", "torch._utils", "torch.serialization", "torch.storage")

_BY_NAME: dict[str, Override] = {
    "aten::_pack_padded_sequence": _pack,
    "aten::detach": _detach,
    "aten::detach_": lambda op, args, kwargs: args[0],
    "aten::empty.memory_format": _empty,
    "aten::new_empty": _empty,
    "aten::lift_fresh": _lift,
    "aten::set_.source_Tensor": _set,
}
