"""Makes one local value of the replicas'."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opmesh._tensor.transfer import fetch
from opmesh._training.controller.per_replica import ReplicaValue, join
from opmesh._training.replica.exact import means
from opmesh._training.replica.exact.means import Addends
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.collectives.control.reduction import reduction_for
from opmesh_runtime.tensors.raw import to_tensor
from opmesh_runtime.tensors.trees import tree_map


class _Mean:
    """Stands for a scalar of a result, of which the replica knows what it is a mean over."""

    def __init__(self, value: Any, addends: Addends) -> None:
        self.value, self.addends = value, addends


def with_means(value: Any, known: Mapping[int, Addends]) -> Any:
    """A result for `reduce` and `gather`. `known` is as `Done.means`."""
    places = itertools.count()

    def mark(leaf: Any) -> Any:
        addends = known.get(next(places))
        return leaf if addends is None else _Mean(leaf, addends)

    return tree_map(mark, value) if known else value


def reduce(parts: Sequence[ReplicaValue], op: str) -> Any:
    parts = _counted(parts)
    if op == "mean" and any(part.weight for part in parts):
        parts = [part for part in parts if part.weight]
    weights = [part.weight or 1.0 for part in parts]
    return join([part.value for part in parts], functools.partial(_reduce, op, weights))


def gather(parts: Sequence[ReplicaValue]) -> Any:
    return join([part.value for part in _counted(parts)], _gather)


def _counted(parts: Sequence[ReplicaValue]) -> Sequence[ReplicaValue]:
    return [part for part in parts if not part.void] or parts


def _reduce(op: str, weights: list[float], leaves: list[Any]) -> Any:
    if all(leaf is None for leaf in leaves):
        return None
    tensors = _tensors(leaves, "reduce")
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise InvalidArgumentError(
            f"strategy.reduce needs one shape on every replica, but got {shapes}. Reduce over rows "
            "inside the function, or use strategy.gather."
        )
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    known = [leaf.addends if isinstance(leaf, _Mean) else () for leaf in leaves]
    if op == "mean" and means.alike(known):
        return torch.tensor(
            means.combine([t.item() for t in tensors], known, weights), dtype=dtype, device="cpu"
        )
    if op == "mean":
        wide = torch.promote_types(dtype, torch.float64)
        total = sum(w * tensor.to(wide) for w, tensor in zip(weights, tensors, strict=True))
        exact = dtype.is_floating_point or dtype.is_complex
        return to_tensor(total / sum(weights)).to(dtype if exact else torch.get_default_dtype())
    reduction = reduction_for(op, torch.int64 if (dtype, op) == (torch.bool, "sum") else dtype)
    staged = [reduction.stage(tensor.to(dtype)) for tensor in tensors]
    return reduction.finish(reduction.fold(staged), len(staged))


def _gather(leaves: list[Any]) -> Any:
    if all(leaf is None for leaf in leaves):
        return None
    tensors = [torch.atleast_1d(tensor) for tensor in _tensors(leaves, "gather")]
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise InvalidArgumentError(f"strategy.gather joins on axis 0, and cannot join {shapes}.")
    return torch.cat(tensors)


def _tensors(leaves: list[Any], verb: str) -> list[torch.Tensor]:
    def tensor(leaf: Any) -> torch.Tensor:
        leaf = leaf.value if isinstance(leaf, _Mean) else leaf
        if isinstance(leaf, torch.Tensor):
            return fetch(leaf).to_dense()  # type: ignore[no-any-return]
        try:
            return to_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidArgumentError(
                f"strategy.{verb} takes tensors and numbers, not a {type(leaf).__name__}. "
                "For other results, use `.values`."
            ) from None

    return list(map(tensor, leaves))
