"""Each operation of `torch.distributed`, made from opmesh's five collectives.

Each writes its result into the caller's tensors, as PyTorch's back ends do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from opmesh_runtime.base.errors import InvalidArgumentError

BITWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Exchange(Protocol):
    """One rank's end of the collectives of one operation. Each returns a new tensor.

    A *stack* has one entry for each rank on axis 0, in the order of the ranks.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: Tensor, op: str) -> Tensor: ...

    def broadcast(self, tensor: Tensor, source: int) -> Tensor: ...

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Returns a stack."""

    def reduce_scatter(self, stack: Tensor, op: str) -> Tensor: ...

    def all_to_all(self, stack: Tensor) -> Tensor:
        """Returns a stack."""


class Op(NamedTuple):
    """A reduction: one of the collectives' own, or a bitwise one."""

    name: str
    #: What each rank's input is first multiplied by.
    factor: float | Tensor | None = None

    def prepare(self, tensor: Tensor) -> Tensor:
        return tensor if self.factor is None else tensor * self.factor


def all_reduce(ranks: Exchange, tensors: Sequence[Tensor], op: Op, root: int | None = None) -> None:
    """With a `root`, only that rank's tensors change."""
    if len(tensors) == 1 and tensors[0].is_sparse:
        totals: Sequence[Tensor] = [_sum_sparse(ranks, tensors[0], op)]
    else:
        flat = op.prepare(tensors[0] if len(tensors) == 1 else _joined(tensors))
        if op.name in BITWISE:
            total = functools.reduce(BITWISE[op.name], ranks.all_gather(flat))
        else:
            total = ranks.all_reduce(flat, op.name)
        totals = total.view(-1).split([tensor.numel() for tensor in tensors])
    if root in (None, ranks.rank):
        _write_all(tensors, totals)


def broadcast(ranks: Exchange, tensor: Tensor, root: int) -> None:
    values = ranks.broadcast(tensor, root)
    if ranks.rank != root:
        _write(tensor, values)


def send(pair: Exchange, tensor: Tensor, sender: int) -> None:
    """Both ends call it. Their shapes may differ, as long as their sizes do not."""
    values = pair.broadcast(tensor.reshape(-1), sender)
    if pair.rank != sender:
        _write(tensor, values)


def barrier(ranks: Exchange) -> None:
    ranks.all_reduce(torch.zeros(1, dtype=torch.uint8, device="cpu"), "sum")


def all_gather(ranks: Exchange, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    """The outputs' sizes may differ. A rank that gives no outputs only sends."""
    if len({output.numel() for output in outputs}) > 1:
        tensor = _padded([tensor], max(output.numel() for output in outputs))[0]
    _write_all(outputs, ranks.all_gather(tensor))


def all_gather_single(ranks: Exchange, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    stack = ranks.all_gather(_joined(inputs))
    _write_all(outputs, stack.split([tensor.numel() for tensor in inputs], dim=1))


def scatter(ranks: Exchange, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    stack = torch.stack([*inputs]) if inputs else output.new_empty((ranks.size, *output.shape))
    _write(output, ranks.broadcast(stack, root)[ranks.rank])


def reduce_scatter(ranks: Exchange, output: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
    """The inputs' sizes may differ."""
    stack = _padded(inputs, max(tensor.numel() for tensor in inputs))
    _write(output, _reduce_scatter(ranks, stack, op))


def reduce_scatter_single(
    ranks: Exchange, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Op
) -> None:
    sizes = [output.numel() for output in outputs]
    stacks = [each.reshape(ranks.size, size) for each, size in zip(inputs, sizes, strict=True)]
    stack = stacks[0] if len(stacks) == 1 else torch.cat(stacks, dim=1)
    _write_all(outputs, _reduce_scatter(ranks, stack, op).split(sizes))


def all_to_all(ranks: Exchange, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """No rank knows whether the others' pieces are even, so all first tell each other."""
    own = [[tensor.numel() for tensor in side] for side in (inputs, outputs)]
    sent, expected = ranks.all_gather(torch.tensor(own, device="cpu")).unbind(1)
    for sender, receiver in (sent != expected.T).nonzero()[:1].tolist():
        raise InvalidArgumentError(
            f"In all_to_all, rank {sender} of the group sends {sent[sender, receiver]} values to "
            f"its rank {receiver}, which expects {expected[receiver, sender]}. "
            "Make the split sizes agree."
        )
    _write_all(outputs, ranks.all_to_all(_padded(inputs, int(sent.max()))))


def _reduce_scatter(ranks: Exchange, stack: Tensor, op: Op) -> Tensor:
    if op.name in BITWISE:
        return functools.reduce(BITWISE[op.name], ranks.all_to_all(stack).unbind())
    return ranks.reduce_scatter(op.prepare(stack), op.name)


def _sum_sparse(ranks: Exchange, tensor: Tensor, op: Op) -> Tensor:
    """Only the entries in use travel."""
    if op.name not in ("sum", "mean"):
        raise InvalidArgumentError(f"Sparse tensors can be summed or averaged, not {op.name!r}.")
    own = op.prepare(tensor).coalesce()
    count = torch.tensor(len(own.values()), device="cpu")
    counts = ranks.all_gather(count).tolist()

    def of_all(rows: Tensor) -> Tensor:
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        return torch.cat([got[:n] for got, n in zip(ranks.all_gather(padded), counts, strict=True)])

    places, values = of_all(own.indices().T).T, of_all(own.values())
    total: Tensor = torch.sparse_coo_tensor(
        places, values, own.shape, device=values.device, check_invariants=False
    ).coalesce()
    return total / ranks.size if op.name == "mean" else total


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flats = [tensor.reshape(-1) for tensor in tensors]
    return flats[0] if len(flats) == 1 else torch.cat(flats)


def _padded(tensors: Sequence[Tensor], length: int) -> Tensor:
    stack = tensors[0].new_empty((len(tensors), length))
    for row, tensor in zip(stack, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
        row[tensor.numel() :].zero_()
    return stack


def _write_all(outputs: Sequence[Tensor], values: Sequence[Tensor] | Tensor) -> None:
    for output, value in zip(outputs, values, strict=False):
        _write(output, value)


def _write(output: Tensor, values: Tensor) -> None:
    """Drops any padding. As with PyTorch's back ends, autograd does not see the write."""
    with torch.inference_mode(output.is_inference()), torch.no_grad():
        if output.is_sparse:
            output.copy_(values)
        else:
            output.data.copy_(values.reshape(-1)[: output.numel()].view(output.shape))
