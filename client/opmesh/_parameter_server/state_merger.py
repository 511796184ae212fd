"""Joins a scheduled function's changes to Python state with those that others made meanwhile."""

from __future__ import annotations

import collections
import copy
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from opmesh._parameter_server.messages import Delta, Field
from opmesh._parameter_server.python_state import ABSENT, PythonState
from opmesh._parameter_server.traced_numbers import NUMBERS, TracedNumber, plain, recompute, trace
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.compat import torchmetrics
from opmesh_runtime.compat.modules import SPECTRAL_NORM_SUFFIXES, child_schedulers, own_buffers
from opmesh_runtime.compat.torchmetrics import UPDATE_COUNT
from opmesh_runtime.tensors.trees import tree_map

#: A container's id, and a key or an index in it.
_Location = tuple[int, Any]
#: A longer list is a record, and not worth searching for running sums at every call.
_MAX_TRACED_ITEMS = 1024
#: How the names of the normalization layers' and spectral norm's running buffers end.
_ESTIMATES = ("running_mean", "running_var", *SPECTRAL_NORM_SUFFIXES)
_ADDABLE = (int, float, np.number, np.ndarray, torch.Tensor)


class StateMerger:
    """Tracks one function's changes from its first pull on. The function's thread owns it."""

    def __init__(self, fields: PythonState, objects: list[Any]) -> None:
        self._fields, self._objects = fields, objects
        state_index = StateIndex(objects)
        self._metrics = [MetricMerger(m) for m in state_index.modules if torchmetrics.is_metric(m)]
        self._metric_fields = {
            (fields.number_of(metric.attributes), name)
            for metric in self._metrics
            for name in metric.names
        }
        #: The tensors and arrays that the containers held, and the numbers that are traced.
        self._held: dict[_Location, torch.Tensor | np.ndarray[Any, Any]] = {}
        self._traced: dict[_Location, tuple[Any, TracedNumber]] = {}
        #: Each contested field's value before the function, and after it.
        self._contested: dict[Field, tuple[Any, Any]] = {}
        #: How far the others have moved the traced numbers that this function has changed too.
        self._moved: dict[Hashable, Any] = {}
        steppers = [*state_index.optimizers, *_schedulers(state_index)]
        self._settings = set(map(id, StateIndex(steppers).containers))
        self._trace(state_index)

    def end(self) -> None:
        """Turns the numbers that the function has left alone back into plain ones, at its end."""
        for (_, key), (container, traced) in self._traced.items():
            present = key in container if isinstance(container, dict) else key < len(container)
            if present and container[key] is traced:
                container[key] = traced.plain
        for metric in self._metrics:
            metric.end()

    def rebase(self, mine: dict[Field, bytes], delta: Delta) -> None:
        """Leaves the objects as if the function had run after the others.

        A learning-rate scheduler takes its steps again from where the others have left it, so that
        it skips no position. A metric merges its own states.
        """
        fields, mine = self._fields, dict(mine)
        behind = _overtaken_schedulers(fields, self._objects, mine, delta)
        redone = {fields.number_of(c) for each, _ in behind for c in StateIndex(each).containers}
        undone = [field for field in mine if field[0] in redone or field in self._metric_fields]
        for field in undone:
            fields.write(field, fields.base(field))
            del mine[field]
        contested = [field for field in mine if field in delta]
        for field in contested:
            self._contested.setdefault(field, (fields.base(field), fields.read(field)))
        fields.take(delta)
        # The first pass finds all that has moved, which a mean needs of its sum and its count.
        for field in contested * 2:
            (base, own), (holder, key) = self._contested[field], fields.place(field)
            fields.write(field, self._merge(base, own, fields.base(field), holder, key))
        for scheduler, steps in behind:
            for _ in range(steps):
                scheduler.step()
        for metric in self._metrics:
            metric.merge()

    def _trace(self, state_index: StateIndex) -> None:
        """Traces the numbers, except likely constants: torch.compile takes only plain ones."""
        fields = self._fields
        in_modules = set(map(id, StateIndex(state_index.modules).containers))
        skipped = self._settings | {id(metric.attributes) for metric in self._metrics}
        for container in state_index.containers:
            if id(container) in skipped or not isinstance(container, dict | list):
                continue
            if isinstance(container, list) and len(container) > _MAX_TRACED_ITEMS:
                continue
            for key, value in list(_items(container)):
                if isinstance(value, torch.Tensor | np.ndarray):
                    self._held[id(container), key] = value
                elif type(value) in NUMBERS:
                    is_constant = id(container) in in_modules or (type(value) is int and value)
                    if not is_constant or fields.has_been_written(container, key):
                        container[key] = traced = trace(value, {(id(container), key): 1})
                        self._traced[id(container), key] = container, traced

    def _merge(self, base: Any, own: Any, theirs: Any, holder: Any, key: Any) -> Any:
        """`own` is what the function left at `holder[key]`, or with no key, all that is in it."""
        if key is ABSENT and isinstance(holder, set):
            return (set(theirs) - (set(base) - set(own))) | (set(own) - set(base))
        if key is ABSENT and isinstance(holder, list | collections.deque):
            return self._merge_items(base, own, theirs, holder)
        if key is ABSENT and isinstance(holder, np.ndarray):
            return _add_change(base, own, theirs)
        if base is ABSENT and isinstance(holder, collections.Counter | collections.defaultdict):
            base = type(plain(own))() if type(plain(own)) in (*NUMBERS, list, set, dict) else base
            if type(base) in NUMBERS:
                return _add_change(base, own, theirs)
        if type(base) in NUMBERS:
            return self._merge_number(base, own, theirs, (id(holder), key))
        if isinstance(own, torch.Tensor | np.ndarray):
            in_place = own is self._held.get((id(holder), key))
            return _add_change(base, own, theirs) if in_place else own
        if not (type(base) is type(own) is type(theirs)) or own is base:
            return own
        if type(own) in (list, set):
            return type(own)(self._merge(base, own, theirs, own, ABSENT))
        if isinstance(own, dict):
            return self._merge_entries(base, own, theirs)
        if (inner := StateIndex(own).containers[:1]) and inner[0] is getattr(own, "__dict__", None):
            merged = copy.copy(own)
            merged.__dict__ = self._merge_entries(vars(base), vars(own), vars(theirs))
            return merged
        return own

    def _merge_number(self, base: Any, own: Any, theirs: Any, place: _Location) -> Any:
        if place not in self._traced:
            counts = type(base) is type(plain(own)) is type(theirs) is int
            sums = base == 0 and place[0] not in self._settings
            return _add_change(base, own, theirs) if counts or sums else own
        if type(theirs) in NUMBERS and math.isfinite(base):
            self._moved[place] = theirs - base
        if isinstance(own, TracedNumber) and not self._moved.keys().isdisjoint(own.slopes):
            return recompute(own, self._moved)
        if isinstance(own, TracedNumber) and place in own.slopes:  # Theirs has become a tensor.
            return _add_change(base, own, theirs)
        if not {type(own := plain(own)), type(theirs)} <= NUMBERS:
            summed = self._traced[place][1].summed
            return _add_change(base, own, theirs) if summed else own
        # It was assigned, so either may win. The one that went further keeps a best value right.
        return theirs if theirs < own < base or base < own < theirs else own

    def _merge_items(self, base: Any, own: Any, theirs: Any, holder: Any) -> Any:
        if len(own) < len(base) or len(theirs) < len(base) or getattr(holder, "maxlen", None):
            return own
        shared = zip(base, own, theirs, strict=False)
        merged = [self._merge_part(*three, holder, index) for index, three in enumerate(shared)]
        return [*merged, *theirs[len(base) :], *own[len(base) :]]

    def _merge_entries(self, base: Any, own: Any, theirs: Any) -> Any:
        merged = copy.copy(own)
        for key, other in theirs.items():
            if key in own:
                merged[key] = self._merge_part(base.get(key, ABSENT), own[key], other, own, key)
            elif key not in base:
                merged[key] = other
        return merged

    def _merge_part(self, base: Any, own: Any, theirs: Any, holder: Any, key: Any) -> Any:
        """Merges one part of a field, which either side may have left alone."""
        if self._fields.are_equal(base, own):
            return theirs
        if self._fields.are_equal(base, theirs):
            return own
        return self._merge(base, own, theirs, holder, key)


def estimates_in(objects: list[Any]) -> list[torch.Tensor | None]:
    """The buffers in which each function leaves its estimate of one thing. They do not add up."""
    return [
        buffer
        for module in StateIndex(objects).modules
        for name, buffer in own_buffers(module).items()
        if name.endswith(_ESTIMATES) or type(module).__module__.startswith("torch.ao.")
    ]


def _add_change(base: Any, own: Any, theirs: Any) -> Any:
    """Moves `own` by as much as the others have moved `base`, if the values can be added."""
    own = plain(own)
    if not all(isinstance(each, _ADDABLE) for each in (base, own, theirs)):
        return own
    try:
        merged = own + (theirs - base)
    except (TypeError, ValueError, RuntimeError):  # Their shapes or dtypes do not add.
        return own
    if isinstance(merged, torch.Tensor):
        return torch.where(merged.isfinite(), merged, own)
    if isinstance(merged, np.ndarray):
        return np.where(np.isfinite(merged), merged, own)
    return merged if math.isfinite(merged) or not math.isfinite(theirs) else own


def _items(container: dict[Any, Any] | list[Any]) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _schedulers(state_index: StateIndex) -> list[LRScheduler]:
    held = (c.values() if isinstance(c, dict) else c for c in state_index.containers)
    found = {id(s): s for values in held for s in values if isinstance(s, LRScheduler)}
    return list(found.values())


def _overtaken_schedulers(
    fields: PythonState, objects: list[Any], mine: dict[Field, bytes], delta: Delta
) -> list[tuple[LRScheduler, int]]:
    """The schedulers that both sides have stepped, with this function's number of steps."""
    found = list(filter(_counts_its_steps, _schedulers(StateIndex(objects))))
    inner = {id(child) for s in found for child in child_schedulers(s)}
    overtaken = []
    for scheduler in found:
        number = fields.number_of(vars(scheduler))
        if number is not None and id(scheduler) not in inner:
            field = (number, "last_epoch")
            if field in mine and field in delta and scheduler.last_epoch > fields.base(field):
                overtaken.append((scheduler, int(scheduler.last_epoch - fields.base(field))))
    return overtaken


def _counts_its_steps(scheduler: LRScheduler) -> bool:
    return not isinstance(scheduler, ReduceLROnPlateau) and hasattr(scheduler, "last_epoch")


class MetricMerger:
    """Merges one function's updates of a torchmetrics metric with those that others made.

    The function gets copies, so that each state that it changes is pushed as Python state, together
    with the others, whether `update` writes in place or assigns.
    """

    def __init__(self, metric: Any) -> None:
        self._metric, self.attributes = metric, vars(metric)
        self._defaults = torchmetrics.state_defaults(metric)
        self._base = self._current()
        self.attributes.update({name: _copy(value) for name, value in self._base.items()})
        self._own, self.names = self._base, list(self._base)
        #: The function's calls of `update`, if some state has no reduction that can merge it.
        self._calls: list[tuple[Any, Any]] | None = None
        self._update = metric.update
        if not all(map(self._is_mergeable, self._defaults)):
            self._calls = []
            self.attributes["update"] = functools.partial(self._note_update, self._calls)

    def end(self) -> None:
        """Puts back the states that the function has not changed, once it has returned."""
        self.attributes["update"] = self._update
        self.attributes.update(dict.fromkeys(torchmetrics.CACHES))  # Others' updates outdate them.
        self._own = self._current()
        self.attributes.update({n: v for n, v in self._base.items() if _equal(v, self._own[n])})

    def merge(self) -> None:
        """Adds the function's own part, once the metric has been given the others' states."""
        theirs, base, own = self._current(), self._base, self._own
        counts = [states[UPDATE_COUNT] for states in (base, own, theirs)]
        if self._calls is None:
            if counts[1] >= counts[0] and counts[2] >= counts[0]:
                merged = {n: self._merged(n, theirs[n], counts) for n in self._defaults}
                own = merged | {UPDATE_COUNT: counts[2] + counts[1] - counts[0]}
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
        if (reduction := torchmetrics.reduction_of(self._metric, name)) != "mean":
            return torchmetrics.merge_state(reduction, theirs, own, base)
        before, mine, others = counts
        return (theirs * others + own * mine - base * before) / max(others + mine - before, 1)

    def _is_mergeable(self, name: str) -> bool:
        reduction = torchmetrics.reduction_of(self._metric, name)
        return isinstance(self._defaults[name], list) or reduction not in ("none", "custom")

    def _note_update(self, calls: list[tuple[Any, Any]], /, *args: Any, **kwargs: Any) -> None:
        # `forward` may update twice: once for good, and once for the batch's own value.
        if not torchmetrics.is_repeating_update(self._metric):
            calls.append(tree_map(_copy, (args, kwargs)))
        self._update(*args, **kwargs)

    def _current(self) -> dict[str, Any]:
        return {name: self.attributes[name] for name in (*self._defaults, UPDATE_COUNT)}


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
