"""The collectives that a step's own code makes. Gradients flow through them.

The replicas' losses add up to one process's, so a result's gradient is the sum of theirs. A replica
that has borrowed its row gives nothing, in either direction.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opmesh._training.replica.current import current_run
from opmesh._training.replica.exact import means
from opmesh._training.replica.exact.means import MAX_ADDENDS, Addend, Addends
from opmesh._training.replica.replica_group import ALL_REDUCE

if TYPE_CHECKING:
    from opmesh._training.replica.run_context import RunContext

_WHAT = "all_reduce"


def reduce(run: RunContext, tensor: Tensor, op: str, addends: Addends | None = None) -> Tensor:
    """`addends` are what is known of a scalar whose mean is taken."""
    if op == "mean":
        scalar = tensor.ndim == 0 and tensor.is_floating_point()
        return _mean_of_scalar(run, tensor, addends) if scalar else _mean(run, tensor)
    if op == "sum":
        return _sum(run, tensor, _WHAT)
    if tensor.requires_grad and torch.is_grad_enabled():
        live = [rank for rank, count in enumerate(run.rows) if count]
        fold = {"prod": torch.prod, "min": torch.amin, "max": torch.amax}[op]
        return fold(stack(run, tensor, _WHAT)[live], 0)  # type: ignore[operator, no-any-return]
    if not all(run.rows):
        neutral = torch.ones_like(tensor) if op == "prod" else run.from_lead(tensor)
        tensor = neutral if run.borrowed else tensor
    with run.collective_scope(_WHAT):
        return run.group.run(ALL_REDUCE, tensor, op)


def stack(run: RunContext, tensor: Tensor, what: str) -> Tensor:
    """The replicas' tensors on a new axis, by rank."""
    rank, size = run.group.rank, run.group.size
    zeros = tensor.new_zeros(()).expand(size, *tensor.shape)
    return _sum(run, torch.cat([zeros[:rank], tensor[None], zeros[rank + 1 :]]), what)


def gather(run: RunContext, tensor: Tensor, what: str) -> Tensor:
    """The replicas' rows, in the order of the batch."""
    return _Gather.apply(run, torch.atleast_1d(tensor), what)  # type: ignore[no-untyped-call, no-any-return]


def _sum(run: RunContext, tensor: Tensor, what: str) -> Tensor:
    return _Sum.apply(run, tensor, what)  # type: ignore[no-untyped-call, no-any-return]


def _mean(run: RunContext, tensor: Tensor) -> Tensor:
    exact = tensor.is_floating_point() or tensor.is_complex()
    weights = run.weights()
    if len(set(weights)) == 1 and not (tensor.requires_grad and torch.is_grad_enabled()):
        with run.collective_scope(_WHAT):
            return run.group.run(ALL_REDUCE, tensor, "mean")
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32) if exact else torch.float64)
    total = _sum(run, _times(wide, weights[run.group.rank]), _WHAT)
    return (total / sum(weights)).to(tensor.dtype)


def _mean_of_scalar(run: RunContext, tensor: Tensor, addends: Addends | None) -> Tensor:
    """As `strategy.reduce` takes it."""
    addends = addends if addends and run.user_weight is None else (Addend(None, None),)
    value = tensor.item()
    row = [value, run.weight, len(addends)]
    for own, count, sure, floored, _ in addends:
        row += [value if own is None else own, -1 if count is None else count, sure, floored or 0]
    row += [0] * (3 + 4 * MAX_ADDENDS - len(row))
    with run.collective_scope(_WHAT):
        table = run.group.gather_numbers(row)
    live = [rank for rank, row in enumerate(table) if row[1]] or [run.lead]
    values, weights = [table[rank][0] for rank in live], [table[rank][1] or 1 for rank in live]
    each = [_addends_in(table[rank]) for rank in live]
    if not means.alike(each):
        each = [(Addend(None, None),)] * len(live)
    result = tensor.new_tensor(means.combine(values, each, weights))
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return result
    shares = dict(zip(live, means.shares_of([own[0] for own in each], weights), strict=True))
    carrier = _sum(run, _times(tensor, shares.get(run.group.rank, 0.0)), _WHAT)
    return result + (carrier - carrier.detach())


def _addends_in(row: list[float]) -> Addends:
    places = range(3, 3 + 4 * int(row[2]), 4)
    return tuple(
        Addend(row[i], None if row[i + 1] < 0 else row[i + 1], bool(row[i + 2]), row[i + 3])
        for i in places
    )


def _times(tensor: Tensor, weight: float) -> Tensor:
    """What has no weight may not be a number."""
    return (
        tensor * weight if weight else tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), 0)
    )


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: RunContext, tensor: Tensor, what: str) -> Tensor:
        ctx.what = what
        run.shares_gradients |= ctx.needs_input_grad[1]
        with run.collective_scope(what):
            return run.group.run(ALL_REDUCE, torch.zeros_like(tensor) if run.borrowed else tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        run = current_run()
        total = _sum(run, gradient, f"the backward pass of {ctx.what}")
        return None, _times(total, 0) if run.borrowed else total, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: RunContext, tensor: Tensor, what: str) -> Tensor:
        run.shares_gradients |= ctx.needs_input_grad[1]
        with run.collective_scope(what):
            parts = run.group.gather_uneven(tensor[:0] if run.borrowed else tensor)
        ctx.what, ctx.rows = what, len(tensor)
        ctx.start = sum(map(len, parts[: run.group.rank]))
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        run = current_run()
        total = _sum(run, gradient, f"the backward pass of {ctx.what}")
        if run.borrowed:
            return None, total.new_zeros((ctx.rows, *total.shape[1:])), None
        return None, total[ctx.start : ctx.start + ctx.rows], None
