"""Merges what scheduled functions have added to one torchmetrics metric at the same time."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from opmesh._tensor.transfer import map_structure

_CACHES = ("_computed", "_forward_cache")
_MERGEABLE = ("dim_zero_sum", "dim_zero_mean", "dim_zero_max", "dim_zero_min", "dim_zero_cat")


def is_metric(value: object) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(value, torchmetrics.Metric)


class MetricStates:
    """One metric's, during one function.

    The function gets copies, so that each state that it changes is pushed as Python state, together
    with the others, whether `update` writes in place or assigns.
    """

    def __init__(self, metric: Any) -> None:
        self._metric, self.attributes = metric, vars(metric)
        self._base = self._present()
        self.attributes.update({name: _copy(value) for name, value in self._base.items()})
        self._own = self._base
        #: The function's calls of `update`, if some state has no reduction that can merge it.
        self._calls: list[tuple[Any, Any]] | None = None
        self._update = metric.update
        if not all(map(self._is_mergeable, metric._defaults)):
            self._calls = []
            self.attributes["update"] = functools.partial(self._note_update, self._calls)

    @property
    def names(self) -> list[str]:
        return list(self._base)

    def end(self) -> None:
        """The function has returned. What it has not changed is put back as it was."""
        self.attributes["update"] = self._update
        self.attributes.update(dict.fromkeys(_CACHES))  # Another's update would outdate them.
        self._own = self._present()
        self.attributes.update({n: v for n, v in self._base.items() if _equal(v, self._own[n])})

    def merge(self) -> None:
        """The metric has been given the others' states. This adds the function's own part."""
        theirs, base, own = self._present(), self._base, self._own
        counts = [states["_update_count"] for states in (base, own, theirs)]
        if self._calls is None:
            if counts[1] >= counts[0] and counts[2] >= counts[0]:
                merged = {n: self._merged(n, theirs[n], counts) for n in self._metric._defaults}
                own = merged | {"_update_count": counts[2] + counts[1] - counts[0]}
            elif counts[1] >= counts[0]:
                return  # Another has reset it, which may as well have come after this function.
        elif counts[1] == counts[0] + len(self._calls):
            self.attributes.update({name: _copy(value) for name, value in theirs.items()})
            for args, kwargs in self._calls:
                self._update(*args, **kwargs)
            return
        self.attributes.update(own)

    def _merged(self, name: str, theirs: Any, counts: list[int]) -> Any:
        base, own = self._base[name], self._own[name]
        if isinstance(own, list):
            return [*theirs, *own[len(base) :]]
        theirs, base = theirs.to(own.device), base.to(own.device)
        match self._metric._reductions[name].__name__:
            case "dim_zero_sum":
                return theirs + (own - base)
            case "dim_zero_max":
                return torch.maximum(theirs, own)
            case "dim_zero_min":
                return torch.minimum(theirs, own)
            case "dim_zero_cat":
                return torch.cat([theirs, own[len(base) :]])
        before, mine, others = counts
        return (theirs * others + own * mine - base * before) / max(others + mine - before, 1)

    def _is_mergeable(self, name: str) -> bool:
        reduction = getattr(self._metric._reductions[name], "__name__", None)
        return isinstance(self._metric._defaults[name], list) or reduction in _MERGEABLE

    def _note_update(self, calls: list[tuple[Any, Any]], /, *args: Any, **kwargs: Any) -> None:
        # `forward` may update twice: once for good, and once for the batch's own value.
        if not (self._metric._enable_grad and self._metric.full_state_update is not False):
            calls.append(map_structure((args, kwargs), _copy))
        self._update(*args, **kwargs)

    def _present(self) -> dict[str, Any]:
        return {name: self.attributes[name] for name in (*self._metric._defaults, "_update_count")}


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        alike = (first.dtype, first.device) == (second.dtype, second.device)
        return alike and torch.equal(first, second)
    if isinstance(first, list) and isinstance(second, list):
        return list(map(id, first)) == list(map(id, second))
    return type(first) is type(second) and bool(first == second)
