"""Reads a loss from its autograd graph, as a combination of terms that each reduce a tensor.

A term's *weight* is what each of its elements is divided by on the way to the loss. So it is the
number of rows for `x.mean()` and for `x.sum() / len(x)`, the number of labels for a cross entropy,
and `mask.sum()` for a masked mean.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

# The values of `_saved_reduction`.
_MEAN, _SUM = 1, 2
# How many ops may lie between scalars and the scalar made of them, as in `stack(losses).sum()`.
_DETOUR = 3


class TermKind(enum.IntEnum):
    MEAN = 1
    SUM = 2
    #: The graph does not say how it treats the rows.
    OTHER = 3
    #: It goes on from gradients that an earlier pass has made, and which have their weights.
    CONTINUED = 4


class Term(NamedTuple):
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
            total += sum(_numel(each) * each.dtype.itemsize for each in node._input_metadata)
        nodes += [earlier for earlier in inputs if earlier not in seen]
        seen.update(inputs)
    return total


def _order(node: Any) -> int:
    """Higher for a node than for those that it sends gradients to. A parameter's comes last."""
    return int(node._sequence_nr()) if node.next_functions else -1


def _is_opaque(node: Any) -> bool:
    """Whether reading it would run the user's code, or a checkpoint's, one time too many."""
    kind: type = type(node)
    saved = (getattr(node, name) for name in _saved_names(kind))
    hooked = (getattr(each, "unpack_hook", None) for each in saved)
    return isinstance(node, BackwardCFunction) or any(hook is not None for hook in hooked)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    custom = issubclass(kind, BackwardCFunction)
    return [] if custom else [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _combines_scalars(node: Any, detour: int) -> bool:
    if _is_opaque(node) or len(node._input_metadata) != 1:
        return False
    inputs = [(earlier, output) for earlier, output in node.next_functions if earlier is not None]
    if not inputs or _numel(node._input_metadata[0]) > 64:
        return False
    if node._input_metadata[0].shape and not any(map(node.name().startswith, _RESHAPES)):
        return all(
            earlier._input_metadata[output].shape
            and detour
            and _combines_scalars(earlier, detour - 1)
            for earlier, output in inputs
        )
    return all(
        not earlier._input_metadata[output].shape
        or (detour and _combines_scalars(earlier, detour - 1))
        for earlier, output in inputs
    )


# These make a vector of scalars. Any other op that does so broadcasts one over the rows.
_RESHAPES = ("Stack", "Unsqueeze", "View")


def _shaped(gradient: torch.Tensor | None, node: Any, output: int) -> torch.Tensor | None:
    """As autograd's engine would hand it on."""
    if gradient is None or node is None:
        return None
    expected = node._input_metadata[output]
    return gradient.sum_to_size(expected.shape).to(expected.dtype)


def _source(node: Any, output: int, seed: torch.Tensor) -> TermSource:
    edge, name = GradientEdge(node, output), node.name()
    inputs = [each._input_metadata[at] for each, at in node.next_functions if each is not None]
    size = max(map(_numel, inputs), default=1)
    if seed.ndim or _is_opaque(node):
        return TermSource(edge, seed, TermKind.OTHER, 1, size)
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _MEAN and name.startswith("NllLoss"):
        return TermSource(edge, seed, TermKind.MEAN, node._saved_total_weight, size)
    if reduction == _MEAN or name.startswith("Mean"):
        return TermSource(edge, seed, TermKind.MEAN, size, size)
    summed = reduction == _SUM or name.startswith(("Sum", "Nansum"))
    # A loss that is a leaf, such as a fresh zero, stands for no rows.
    return TermSource(
        edge, seed, TermKind.SUM if summed else TermKind.OTHER, int(bool(inputs)), size
    )


def _numel(metadata: Any) -> int:
    return 0 if metadata.is_nested_tensor else math.prod(metadata.shape)
