"""PyTorch's functions that look at all the rows of a batch, computed over all the replicas'."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmesh._training.replica import collectives

if TYPE_CHECKING:
    from opmesh._training.replica.run_context import RunContext


def needs_all_rows(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of one of `LAYERS` mixes rows. PyTorch passes its options by keyword."""
    if func is F.batch_norm:
        return bool(kwargs.get("training"))
    if func is F.instance_norm:
        return bool(kwargs.get("use_input_stats")) and kwargs.get("running_mean") is not None
    return kwargs.get("max_norm") is not None


def _batch_norm(
    run: RunContext,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Batch norm in differentiable ops, which keep one copy of the input for the backward pass."""
    axes, channels = [0, *range(2, x.ndim)], x.shape[1]
    by_channel = [1, channels] + [1] * (x.ndim - 2)
    count = x.numel() // max(channels, 1)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if count:
        offset = wide.detach().mean(axes)
        centred = wide - offset.view(by_channel)
        variance, mean = torch.var_mean(centred, axes, correction=0)
        mean = mean + offset
    else:
        centred, variance = wide, wide.sum(axes)
        offset, mean = variance.detach(), variance
    own = torch.stack([mean.new_full((channels,), count), mean, variance])
    counts, means, variances = collectives.stack(run, own, "batch norm").unbind(1)
    total = counts.sum(0).detach()
    if not run.has_batch:  # The replicas may all have been given the same rows.
        total = torch.where((means == means[0]).all(), count, total)
    if count <= 1 and channels and total[0].item() == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.size()}"
        )
    shares = (counts / counts.sum(0).clamp(min=1)).detach()
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    unbiased = variance.detach() * total / (total - 1).clamp(min=1)
    for running, value in ((running_mean, mean.detach()), (running_var, unbiased)):
        if running is not None:
            # Through `.data`, since PyTorch's kernel does not count this as a write either.
            running.data.lerp_(value.to(running.dtype), momentum)
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = (offset - mean) * scale
    shift = shift if bias is None else shift + bias
    return (centred * scale.view(by_channel) + shift.view(by_channel)).to(x.dtype)


def _instance_norm(run: RunContext, x: Tensor, **options: Any) -> Tensor:
    """Only the running statistics need the other replicas, since they are means over the rows."""
    result = F.instance_norm(x, **options)
    running = [options["running_mean"].data, options["running_var"].data]
    own = torch.stack([torch.full_like(running[0], len(x)), *running])
    table = collectives.stack(run, own, "instance norm")
    wholes = (table[:, :1] * table[:, 1:]).sum(0) / table[:, 0].sum(0)
    for tensor, whole in zip(running, wholes, strict=True):
        tensor.copy_(whole)
    return result


def _renormalizing(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def look_up(run: RunContext, ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
        """`max_norm` rewrites the rows that are looked up."""
        used = collectives.gather(run, ids.unique(), "an embedding with max_norm")
        max_norm, norm_type = options["max_norm"], options["norm_type"]
        if hasattr(weight, "_opmesh_hollow"):  # A parameter server rewrites them as it is asked.
            F.embedding(used, weight, max_norm=max_norm, norm_type=norm_type)
        else:
            torch.embedding_renorm_(weight.detach(), used, max_norm, norm_type)
        return func(ids, weight, **{**options, "max_norm": None})

    return look_up


LAYERS: dict[Any, Callable[..., Tensor]] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    F.embedding: _renormalizing(F.embedding),
    F.embedding_bag: _renormalizing(F.embedding_bag),
}
