"""Makes float16 gradients overflow where one process's do, so that a scaler skips the same steps.

Each row's gradients are as large as in one process. But one process adds up all the rows' gradients
of a weight in float16, and a replica only its own. The replicas' parts are then added in float32,
where a sum that float16 cannot hold goes unnoticed.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from opmesh._training.replica.exact.terms import TermKind, TermSource
from opmesh._training.replica.gradients import plainly
from opmesh._training.replica.replica_group import ALL_REDUCE
from opmesh_runtime.compat.autograd import output_metadata
from opmesh_runtime.compat.dispatch import no_torch_function
from opmesh_runtime.compat.dynamo import untraced

if TYPE_CHECKING:
    from opmesh._training.replica.run_context import RunContext

_LARGEST = torch.finfo(torch.float16).max
# Autocast casts a parameter once for each of its blocks. A loop may do so without end.
_MOST_CASTS = 4


class HalfGradients:
    """One replica's float16 parts of one pass's gradients. The run's thread owns it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        # By the place of each: `_MOST_CASTS` times its parameter's index, plus that of its cast.
        self._parts: dict[int, Tensor] = {}

    def collect(self, backward: Callable[[], object], roots: Sequence[Any]) -> None:
        """Runs the pass, and keeps the parts."""
        with contextlib.ExitStack() as hooks:
            with no_torch_function():
                sources = self._sources(roots)
            for place, node in sources.items():
                hooks.enter_context(node.register_prehook(functools.partial(self._keep, place)))
            backward()

    def overflow(self, run: RunContext, what: str) -> None:
        """Makes a gradient infinite where the parts add up to more than float16 holds.

        Only those travel whose largest values, added up, do not rule that out.
        """
        parts, self._parts = self._parts, {}
        with run.collective_scope(what), plainly():
            peaks = torch.zeros(_MOST_CASTS * len(self._parameters), device="cpu")
            if parts:
                own = [torch.linalg.vector_norm(part, math.inf) for part in parts.values()]
                peaks[list(parts)] = torch.stack([each.to(own[0].device) for each in own]).to(peaks)
            bounds = run.group.run(ALL_REDUCE, peaks)
            for place in ((bounds > _LARGEST) & bounds.isfinite()).nonzero()[:, 0].tolist():
                parameter = self._parameters[place // _MOST_CASTS]
                whole = torch.zeros_like(parameter, memory_format=torch.contiguous_format)
                whole = run.group.run(ALL_REDUCE, whole.add_(parts.pop(place, 0))).half()
                if whole.isinf().any():
                    if parameter.grad is not None and not parameter.grad.is_sparse:
                        parameter.grad = parameter.grad + whole.where(whole.isinf(), 0)
                    return

    def _sources(self, roots: Sequence[Any]) -> dict[int, Any]:
        """By place, the node that is given each part."""
        casts, visible = _casts_to_half(roots)
        found: dict[int, Any] = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.requires_grad and parameter.dtype is torch.float32 and parameter.numel():
                own = get_gradient_edge(parameter).node
                nodes = casts.get(own, [])[:_MOST_CASTS] if own in visible else [own]
                found.update(enumerate(nodes, _MOST_CASTS * index))
        return found

    @untraced
    def _keep(self, place: int, gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[0]) is None or gradient.is_sparse:
            return
        with no_torch_function(), plainly():
            part = gradient.half()
            # Compiled code and checkpoints hide their casts, which then show only in the values.
            self._parts[place] = (
                part if part is gradient else part.where((part == gradient).all(), 0)
            )


def loss_overflows(roots: Sequence[Any], sources: Sequence[TermSource]) -> bool:
    """Whether the scale is too large for a float16 loss, though a replica's share of it may not be.

    A sum that is divided in float32 does not count, since one process divides it by more.
    """
    halves = [source for source in sources if source.seed.dtype is torch.float16]
    if not halves:
        return False
    scaled = (edge for node in _nodes(roots) for edge in node.next_functions if edge[0] is not None)
    is_half = any(output_metadata(node)[at].dtype is torch.float16 for node, at in scaled)
    with plainly():
        return any(
            source.seed.isinf().any()
            for source in halves
            if is_half or source.kind is TermKind.MEAN
        )


def _nodes(roots: Sequence[Any]) -> list[Any]:
    nodes = (root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots)
    return [node for node in nodes if node is not None]


def _casts_to_half(roots: Sequence[Any]) -> tuple[dict[Any, list[Any]], set[Any]]:
    """By a leaf's node, those that cast it. Then the leaves that PyTorch's own ops have used."""
    casts: dict[Any, list[Any]] = {}
    visible, nodes = set(), _nodes(roots)
    seen = set(nodes)
    for node in nodes:  # It grows.
        for earlier, _ in node.next_functions:
            if earlier is None:
                continue
            if earlier.next_functions:
                nodes += [earlier] * (earlier not in seen)
                seen.add(earlier)
            elif not isinstance(node, BackwardCFunction):
                visible.add(earlier)
                if (
                    node.name().startswith("ToCopy")
                    and output_metadata(node)[0].dtype is torch.float16
                ):
                    casts.setdefault(earlier, []).append(node)
    return casts, visible
