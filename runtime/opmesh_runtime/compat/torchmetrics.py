"""The private parts of a torchmetrics metric, and the merging of two copies of one of its states.

This module never imports torchmetrics: a process that has not imported it has no metric.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

#: The attribute that counts a metric's updates. It travels with the states.
UPDATE_COUNT = "_update_count"
#: The attributes that cache a metric's results. None in each means that nothing is cached.
CACHES = ("_computed", "_forward_cache")

_REDUCTIONS = {f"dim_zero_{name}": name for name in ("sum", "mean", "max", "min", "cat")}


def is_metric(value: object) -> bool:
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, package.Metric)


def is_aggregator(metric: object) -> bool:
    """Whether the metric aggregates values that it is given, as `MeanMetric` does."""
    return isinstance(metric, sys.modules["torchmetrics.aggregation"].BaseAggregator)


def state_defaults(metric: Any) -> dict[str, Any]:
    """The initial value of each state, by the name of its attribute: a tensor or an empty list."""
    return metric._defaults  # type: ignore[no-any-return]


def reduction_of(metric: Any, state: str) -> str:
    """The state's `dist_reduce_fx`: "sum", "mean", "max", "min", "cat", "none" or "custom"."""
    name = getattr(metric._reductions[state], "__name__", None)
    return "none" if name is None else _REDUCTIONS.get(name, "custom")


def merge_state(
    reduction: str, total: torch.Tensor, part: torch.Tensor, base: torch.Tensor
) -> torch.Tensor:
    """Adds to `total` what another copy of the state has gained in going from `base` to `part`.

    A mean cannot be merged this way, because it needs the copies' counts of updates.
    """
    match reduction:
        case "sum":
            return total + (part - base.to(part.device))
        case "max":
            return torch.maximum(total, part)
        case "min":
            return torch.minimum(total, part)
        case "cat":
            return torch.cat([total, part[len(base) :]])
    raise ValueError(f"A state whose reduction is {reduction!r} cannot be merged.")


def update_count(metric: Any) -> int:
    return metric.update_count  # type: ignore[no-any-return]


def set_update_count(metric: Any, count: int) -> None:
    metric._update_count = count


def forget_result(metric: Any) -> None:
    """Has the next `compute` read the states again."""
    metric._computed = None


def is_repeating_update(metric: Any) -> bool:
    """Whether `forward` is calling `update` a second time, to get the batch's own value."""
    return bool(metric._enable_grad) and metric.full_state_update is not False


def disable_compute_groups(module: Any) -> None:
    """If the module is a `MetricCollection`, gives each of its members states of its own."""
    collection = isinstance(module, sys.modules["torchmetrics"].MetricCollection)
    if collection and module._enable_compute_groups is not False:
        module._compute_groups_create_state_ref(copy=True)
        module._enable_compute_groups = module._groups_checked = False
        module._groups = {}
