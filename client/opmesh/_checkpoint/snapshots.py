"""Takes the state of real objects, wherever they are."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from opmesh._checkpoint import gradients, trees
from opmesh._checkpoint.protocol import Snapshot
from opmesh._state.packed import PackedTensor
from opmesh._state.variable import Variable
from opmesh._tensor import remote


class UninitializedTensor:
    """Stands for a lazy module's parameter, which has no shape yet."""


def take(obj: Any, copy: bool) -> Snapshot:
    """With `copy`, later changes to the object leave it as it is. Tied tensors stay tied."""
    kept: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(key: trees.Key, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, PackedTensor):
            return leaf
        if torch.nn.parameter.is_lazy(leaf):
            return UninitializedTensor()
        if not copy:
            return leaf if isinstance(leaf, Variable) else leaf.detach()
        if (same := identity(leaf)) not in kept:
            own = leaf._snapshot() if isinstance(leaf, Variable) else leaf.detach().clone()
            kept[same] = (leaf, own)
        return kept[same][1]

    def one(key: trees.Key, leaf: Any) -> Any:
        if isinstance(leaf, PackedTensor):
            parts = [keep(key, part) for part in leaf.components]
            return Snapshot("tensor", parts, components=parts)
        if isinstance(leaf, torch.Tensor):
            return Snapshot("tensor", keep(key, leaf))
        if isinstance(leaf, torch.Generator):
            return Snapshot("tensor", leaf.get_state())
        if not trees.is_live(leaf) or not hasattr(leaf, "state_dict"):
            return leaf
        state = trees.walk(leaf.state_dict(), keep, key)
        if isinstance(leaf, torch.optim.Optimizer):
            return Snapshot("optimizer", state, [list(p.shape) for p in parameters_of(leaf)])
        return Snapshot("module" if isinstance(leaf, torch.nn.Module) else "object", state)

    result = trees.walk(obj, one)
    snapshot = result if isinstance(result, Snapshot) else Snapshot("value", result)
    return snapshot._replace(gradients=trees.walk(gradients.take(obj), keep))


def versions(obj: Any) -> list[int]:
    """They change when one of its tensors is written in place."""
    tensors = _tensors(take(obj, copy=False))
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    for _, leaf in trees.leaves(value):
        if isinstance(leaf, Snapshot):
            yield from _tensors([leaf.value, leaf.gradients])
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for live tensors that are the same view of the same memory."""
    if (handle := remote.find_handle(tensor)) is not None:
        return handle.device, handle.storage.id, handle.meta
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return id(tensor)
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return tensor.untyped_storage()._cdata, view, tensor.is_conj(), tensor.is_neg()
