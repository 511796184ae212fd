"""Reads a loss from its autograd graph, as a combination of terms that each reduce a tensor.

A term's *weight* is what each of its elements is divided by on the way to the loss. So it is the
number of rows for `x.mean()` and for `x.sum() / len(x)`, the number of labels for a cross entropy,
and `mask.sum()` for a masked mean.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from opmesh_runtime.compat import autograd
from opmesh_runtime.compat.autograd import output_metadata

# How many ops may lie between scalars and the scalar made of them, as in `stack(losses).sum()`.
_DETOUR = 3
# These make a vector of scalars. Any other op that does so broadcasts one over the rows.
_RESHAPES = ("Stack", "Unsqueeze", "View")


class TermKind(enum.IntEnum):
    """How a term reduces its tensor."""

    MEAN = 1
    SUM = 2
    #: The graph does not say how it treats the rows.
    OTHER = 3
    #: The pass goes on from gradients that an earlier pass has made, and which have their weights.
    CONTINUED = 4


class Term(NamedTuple):
    """One reduction in a loss."""

    kind: TermKind
    weight: float
    #: The number of elements that it reduces.
    size: int


class TermSource(NamedTuple):
    """Where a term is in the graph. Its numbers may still be on a device."""

    edge: GradientEdge
    #: The loss's gradient with respect to the term.
    seed: torch.Tensor
    kind: TermKind
    divisor: torch.Tensor | int
    size: int


def read(
    roots: Sequence[Any], seeds: Sequence[torch.Tensor | None], first: bool
) -> list[TermSource]:
    """The terms of a run's `first` backward pass or a later one, in the order they were made."""
    pending: dict[Any, dict[int, torch.Tensor]] = {}

    def reach(node: Any, output: int, seed: torch.Tensor | None) -> None:
        if node is not None and seed is not None:
            outputs = pending.setdefault(node, {})
            outputs[output] = outputs[output] + seed if output in outputs else seed

    for root, seed in zip(roots, seeds, strict=True):
        if isinstance(root, GradientEdge) or root.requires_grad:
            edge = root if isinstance(root, GradientEdge) else get_gradient_edge(root)
            reach(edge.node, edge.output_nr, seed)
    found: list[TermSource] = []
    while pending:
        node = max(pending, key=_order)
        outputs = pending.pop(node)
        if _combines_scalars(node, _DETOUR):
            gradients = node(outputs[0])
            gradients = gradients if isinstance(gradients, tuple) else (gradients,)
            for (earlier, output), gradient in zip(node.next_functions, gradients, strict=True):
                reach(earlier, output, _shaped(gradient, earlier, output))
        else:
            found += [_source(node, output, seed) for output, seed in outputs.items()]
    if not first and all(seed is not None and seed.ndim for seed in seeds):
        found = [source._replace(kind=TermKind.CONTINUED) for source in found]
    return found[::-1]


def term(source: TermSource, divisor: float, seed: float) -> Term:
    """The term, given the values of its divisor and its seed."""
    weight = divisor / abs(seed) if seed else 0.0
    return Term(source.kind, weight if math.isfinite(weight) else 0.0, source.size)


def activation_bytes(roots: Sequence[Any]) -> int:
    """An upper bound on what the forward pass keeps, leaving out views of the parameters."""
    nodes = [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
    seen, total = set(nodes), 0
    while nodes:
        if (node := nodes.pop()) is None:
            continue
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        if len(node.next_functions) > 1 or any(earlier.next_functions for earlier in inputs):
            total += sum(_numel(each) * each.dtype.itemsize for each in output_metadata(node))
        nodes += [earlier for earlier in inputs if earlier not in seen]
        seen.update(inputs)
    return total


def _order(node: Any) -> int:
    """Higher for a node than for those that it sends gradients to. A parameter's comes last."""
    return autograd.sequence_number(node) if node.next_functions else -1


def _combines_scalars(node: Any, detour: int) -> bool:
    """Whether the node only combines terms. Such a node is called, so it must not be opaque."""
    if autograd.is_opaque(node) or len(output_metadata(node)) != 1:
        return False
    inputs = [(earlier, output) for earlier, output in node.next_functions if earlier is not None]
    if not inputs or _numel(output_metadata(node)[0]) > 64:
        return False
    if output_metadata(node)[0].shape and not any(map(node.name().startswith, _RESHAPES)):
        return all(
            output_metadata(earlier)[output].shape
            and detour
            and _combines_scalars(earlier, detour - 1)
            for earlier, output in inputs
        )
    return all(
        not output_metadata(earlier)[output].shape
        or (detour and _combines_scalars(earlier, detour - 1))
        for earlier, output in inputs
    )


def _shaped(gradient: torch.Tensor | None, node: Any, output: int) -> torch.Tensor | None:
    """The gradient, in the shape and dtype in which autograd's engine would hand it on."""
    if gradient is None or node is None:
        return None
    expected = output_metadata(node)[output]
    return gradient.sum_to_size(expected.shape).to(expected.dtype)


def _source(node: Any, output: int, seed: torch.Tensor) -> TermSource:
    edge, name = GradientEdge(node, output), node.name()
    inputs = [output_metadata(each)[at] for each, at in node.next_functions if each is not None]
    size = max(map(_numel, inputs), default=1)
    if seed.ndim or autograd.is_opaque(node):
        return TermSource(edge, seed, TermKind.OTHER, 1, size)
    reduction = getattr(node, autograd.SAVED_REDUCTION, None)
    if reduction == autograd.REDUCTION_MEAN and name.startswith("NllLoss"):
        return TermSource(edge, seed, TermKind.MEAN, autograd.nll_total_weight(node), size)
    if reduction == autograd.REDUCTION_MEAN or name.startswith("Mean"):
        return TermSource(edge, seed, TermKind.MEAN, size, size)
    summed = reduction == autograd.REDUCTION_SUM or name.startswith(("Sum", "Nansum"))
    kind = TermKind.SUM if summed else TermKind.OTHER
    # A loss that is a leaf, such as a fresh zero, stands for no rows.
    return TermSource(edge, seed, kind, int(bool(inputs)), size)


def _numel(metadata: Any) -> int:
    return 0 if metadata.is_nested_tensor else math.prod(metadata.shape)
