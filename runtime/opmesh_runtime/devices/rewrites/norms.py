"""Layer, group and batch norm, for devices whose kernels do not mean what the CPU's do.

Only the CPU takes 16-bit inputs with float32 parameters, as autocast on a client leaves them. Other
devices compute those in float32. XLA's batch norm is made to be called by its own autograd layer,
so there it is arithmetic. CUDA's agrees with the CPU's, and is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_Results = tuple[Tensor | None, ...]


def layer(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> _Results:
    wide = input.to(_dtype(weight, bias, input))
    return _narrow(aten.native_layer_norm.default(wide, shape, weight, bias, eps), input)


def layer_backward(
    grad: Tensor,
    input: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> _Results:
    dtype = _dtype(weight, bias, input)
    if grad.is_cuda:  # Its statistics are at least float32, and these may be a CPU's.
        mean, rstd = (t.to(torch.promote_types(dtype, torch.float32)) for t in (mean, rstd))
    results = aten.native_layer_norm_backward.default(
        grad.to(dtype), input.to(dtype), shape, mean, rstd, weight, bias, wanted
    )
    return _narrow(results, input)


def group(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> _Results:
    # Only the CPU takes channels last, too.
    wide = input.to(_dtype(weight, bias, input)).contiguous()
    return _narrow(aten.native_group_norm.default(wide, weight, bias, *rest), input)


def group_backward(
    grad: Tensor, input: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any
) -> _Results:
    dtype = _dtype(weight, mean)
    wide = [tensor.to(dtype).contiguous() for tensor in (grad, input, mean, rstd)]
    return _narrow(aten.native_group_norm_backward.default(*wide, weight, *rest), input)


def _dtype(*tensors: Tensor | None) -> torch.dtype:
    return next(tensor.dtype for tensor in tensors if tensor is not None)


def _narrow(results: _Results, input: Tensor) -> _Results:
    first, *others = results
    return None if first is None else first.to(input.dtype), *others


def batch(input: Tensor, *rest: Any) -> Any:
    return (aten.native_batch_norm.default if input.is_cuda else _batch)(input, *rest)


def batch_backward(grad: Tensor, *rest: Any) -> Any:
    return (aten.native_batch_norm_backward.default if grad.is_cuda else _batch_backward)(
        grad, *rest
    )


def _batch(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    x = _wide(input)
    if training:
        mean = x.mean(_other_axes(x))
        var = (x - _along(mean, x)).square().mean(_other_axes(x))
        count = x.numel() // x.shape[1]
        for running, now in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.copy_(_wide(running) * (1 - momentum) + now * momentum)
    else:
        mean, var = _running(running_mean, running_var)
    invstd = (var + eps).rsqrt()
    y = (x - _along(mean, x)) * _along(invstd if weight is None else invstd * weight, x)
    y = y if bias is None else y + _along(bias, x)
    saved = (mean, invstd) if training else (x.new_empty(0), x.new_empty(0))
    return y.to(input.dtype), *saved


def _batch_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    x, grad = _wide(input), _wide(grad)
    if training:
        assert save_mean is not None and save_invstd is not None
        mean, invstd = _wide(save_mean), _wide(save_invstd)
    else:
        mean, var = _running(running_mean, running_var)
        invstd = (var + eps).rsqrt()
    normal = (x - _along(mean, x)) * _along(invstd, x)
    grad_weight, grad_bias = (grad * normal).sum(_other_axes(x)), grad.sum(_other_axes(x))
    if training:  # The statistics depend on the input too.
        count = x.numel() // x.shape[1]
        grad = grad - (_along(grad_bias, x) + normal * _along(grad_weight, x)) / count
    grad = grad * _along(invstd if weight is None else invstd * weight, x)
    dtype = (input if weight is None else weight).dtype
    results = grad.to(input.dtype), grad_weight.to(dtype), grad_bias.to(dtype)
    return tuple(result if want else None for result, want in zip(results, wanted, strict=True))


def _running(mean: Tensor | None, var: Tensor | None) -> tuple[Tensor, Tensor]:
    if mean is None or var is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    return _wide(mean), _wide(var)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _along(channels: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast against `x`."""
    return channels.view(-1, *[1] * (x.dim() - 2))
