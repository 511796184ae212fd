"""Differentiable copies, and the hook that brings each gradient to its tensor's device."""

from __future__ import annotations

from typing import Any

import torch

from opmesh._session import copies
from opmesh._session.ambient import current_body
from opmesh._session.peer import Device
from opmesh._tensor import remote
from opmesh_runtime.base.errors import UnimplementedError

#: The attributes in which a tensor keeps its hooks.
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def location(tensor: torch.Tensor) -> Device | None:
    """None for a plain tensor, which is what None means as a destination too."""
    return tensor._handle.device if isinstance(tensor, remote.RemoteTensor) else None


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class carries out its ops. Below dispatch, any op on it ends the process."""
    kind = type(tensor)
    return (
        kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def copy_value(tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
    """A copy that autograd knows nothing of."""
    if isinstance(tensor, remote.RemoteTensor):
        if device is not None:
            return remote.wrap(copies.copy(tensor._handle, device))
        tensor = copies.fetch(tensor._handle)
    elif is_wrapper(tensor):
        if device is not None:
            raise UnimplementedError(
                f"A {type(tensor).__name__} has no data of its own to put on a device. Send the "
                "plain tensors inside it, or pass it to a function."
            )
        return tensor.detach().clone()
    elif device is not None:
        return remote.wrap(copies.put(tensor, device))
    else:
        with torch._C._DisableTorchDispatch():
            tensor = tensor.detach().clone()
    body = current_body.get()
    if body is None or body.device.plain:
        return tensor
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return body.device.adopt(tensor)


def move(tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
    """A copy through which gradients flow."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, device)  # type: ignore[no-any-return,no-untyped-call]
    return copy_value(tensor, device)


def bring(tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
    """The tensor itself if it is there already, and else a differentiable copy."""
    return tensor if location(tensor) is device else move(tensor, device)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, device: Device | None) -> torch.Tensor:
        ctx.source, ctx.hardware = location(tensor), tensor.device
        return copy_value(tensor, device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        back = bring(gradient, ctx.source)
        return back if back.device == ctx.hardware else back.to(ctx.hardware), None


class _Home:
    """Ops copy their inputs below autograd, which therefore would not copy gradients back."""

    __torch_unserializable__ = True  # Or saving the tensor would warn of this hook.

    def __init__(self, device: Device | None) -> None:
        self.device = device

    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or location(gradient) is self.device:
            return None
        return move(gradient, self.device)

    def _opmesh_reduce(self, packer: Any) -> Any:
        return _nothing_to_do, ()


def no_hook(gradient: torch.Tensor) -> None:
    pass


def _nothing_to_do() -> Any:
    return no_hook


def is_own_hook(hook: Any) -> bool:
    return hook is no_hook or isinstance(hook, _Home)


def keep_gradient_home(tensor: torch.Tensor) -> None:
    """For a tensor that requires grad."""
    if not _homes(tensor):
        tensor.register_hook(_Home(location(tensor)))
    if isinstance(tensor, remote.RemoteTensor):
        tensor._homed = True


def rehome(tensor: torch.Tensor) -> None:
    """For a tensor that has been given data on another device."""
    for home in _homes(tensor):
        home.device = location(tensor)


def _homes(tensor: torch.Tensor) -> list[_Home]:
    return [hook for hook in (tensor._backward_hooks or {}).values() if isinstance(hook, _Home)]
