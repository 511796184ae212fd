"""Pickles the subclasses of tensors that users and libraries define."""

from __future__ import annotations

import pickle
from typing import Any, NoReturn

import torch

from opmesh._tensor import moving, remote
from opmesh._tensor.transfer import map_structure
from opmesh_runtime.base.errors import UnimplementedError

_USUAL = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def is_foreign(kind: type) -> bool:
    ours = kind in (torch.Tensor, torch.nn.Parameter) or kind.__module__.startswith("opmesh.")
    return issubclass(kind, torch.Tensor) and not (ours or hasattr(kind, "_opmesh_reduce"))


def is_simple(tensor: torch.Tensor) -> bool:
    """Whether it is no more than a plain tensor with a class and attributes."""
    return not moving.is_wrapper(tensor) and type(tensor).__reduce_ex__ in _USUAL


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Gradients flow back through it."""
    with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
        return tensor.as_subclass(torch.Tensor)


def become(tensor: torch.Tensor, kind: type[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    """A remote tensor cannot have another class, so its value is brought here."""
    tensor = moving.bring(tensor, None)
    if tensor.is_leaf:
        return torch.Tensor._make_subclass(kind, tensor, requires_grad)
    return tensor.as_subclass(kind)


def reduce_whole(tensor: torch.Tensor) -> Any:
    """One that is not simple travels by its own pickle, as a copy."""
    name = type(tensor).__name__
    modules = [cls.__module__ for cls in type(tensor).__mro__]
    if any(module.startswith("torch.distributed.") for module in modules):
        raise UnimplementedError(
            f"A {name} cannot be sent, because it belongs to its process's groups. Send a plain "
            "tensor instead, such as a DTensor's full_tensor() or to_local()."
        )
    if any(module.startswith("torch._subclasses.") for module in modules):
        raise UnimplementedError(f"A {name} has no data to send. Send a real tensor instead.")
    reduction: Any = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return _rebuild, (reduction[0], reduction[1], not tensor.is_leaf), *reduction[2:]


def no_gradient(name: str) -> UnimplementedError:
    return UnimplementedError(
        f"Gradients cannot flow through a call to or from a {name}, which travels as a copy. Pass "
        "the plain tensors inside it, or call backward() inside the function."
    )


def _rebuild(make: Any, args: Any, had_history: bool) -> Any:
    def here(value: Any) -> Any:
        return moving.copy_value(value, None) if type(value) is remote.RemoteTensor else value

    tensor = make(*map_structure(args, here))
    if had_history and tensor.requires_grad:
        name = type(tensor).__name__

        def refuse(gradient: torch.Tensor) -> NoReturn:
            raise no_gradient(name)

        tensor.register_hook(torch.utils.hooks.unserializable_hook(refuse))
    return tensor
