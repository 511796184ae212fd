"""The `.grad` of an object's tensors, which no `state_dict` has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opmesh._checkpoint import stored, trees
from opmesh._checkpoint.protocol import Gradients
from opmesh._state.packed import PackedTensor
from opmesh._tensor import moving


def take(obj: Any) -> Gradients:
    """The tensors themselves, and no copies."""
    return {key: tensor.grad for key, tensor in holders(obj) if tensor.grad is not None}


def load(obj: Any, saved: Gradients) -> None:
    """A tensor that had no gradient loses the one that it has. So does a frozen parameter."""
    with torch.inference_mode(False), torch.no_grad():
        for key, tensor in holders(obj):
            frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
            gradient = None if frozen else saved.get(key)
            if stored.fits(gradient, tensor.grad):
                stored.fill([(gradient, tensor.grad)])
                continue
            tensor.grad = None
            if stored.fits(gradient, tensor.detach()):
                tensor.grad = torch.empty_like(tensor.detach())
                stored.fill([(gradient, tensor.grad)])
            elif gradient is not None:
                tensor.grad = _beside(tensor, gradient)


def _beside(tensor: torch.Tensor, gradient: Any) -> Any:
    home = moving.location(tensor)
    value = stored.read_onto(gradient, lambda *_: home)
    return value if home else value.to(tensor.device)


def holders(obj: Any) -> Iterator[tuple[trees.Key, torch.Tensor]]:
    """Its tensors that can have a gradient."""
    for key, leaf in trees.leaves(obj):
        if trees.is_live(leaf) and not isinstance(leaf, torch.Tensor | torch.nn.Module):
            for name, attribute in getattr(leaf, "__dict__", {}).items():
                yield from _own(attribute, (*key, name))
        else:
            yield from _own(leaf, key)


def _own(value: Any, key: trees.Key) -> Iterator[tuple[trees.Key, torch.Tensor]]:
    if isinstance(value, torch.nn.Module):
        for name, parameter in value.named_parameters():
            yield from _own(parameter, (*key, name))
    elif isinstance(value, PackedTensor):
        for place, component in enumerate(value.components):
            yield from _own(component, (*key, place))
    elif isinstance(value, torch.Tensor) and value.is_leaf:
        yield key, value
