"""Places the calls of an accelerator's body whose inputs, or whose scope, are on several devices.

It works above autograd, unlike the placement of other ops, because a hook cannot give a gradient
another type of device. Also, an op on tensors of two XLA devices ends the process, and XLA's
tensors unwrap themselves before the dispatch of remote tensors sees them.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opmesh._execution.body import NOTHING, Body
from opmesh._tensor import dispatch, moving, scope
from opmesh._tensor.remote import RemoteTensor
from opmesh_runtime.tensors.schema import leaves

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


def call(body: Body, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    active = scope.current_scope()
    tensors = tensors_in([args, list(kwargs.values())])
    if not tensors:
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    anchors = tensors_in(kwargs.get("out")) or (tensors_in(args[:1]) if _anchored(func) else [])
    # Another device, or None for plain tensors on `place`.
    target = moving.location(anchors[0]) if anchors else active.device() if active else None
    place = anchors[0].device if anchors else (body.core or body.device).torch_device

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if target is not None:
            return tensor if moving.location(tensor) else moving.move(tensor, target)
        on_host = tensor.is_cpu and not isinstance(tensor, RemoteTensor)
        return tensor if on_host else moving.bring(tensor, None).to(place)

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
