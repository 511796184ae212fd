"""Follows the means that a step computes, so that the replicas' values of each can be combined.

A loss over tokens and an accuracy over rows need different weights, also in one result.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opmesh._training.replica.rollback import version_of

#: A sum of more means than this is weighted by rows.
MAX_ADDENDS = 8


class Addend(NamedTuple):
    """One mean, of those that a scalar is the sum of. Its numbers may still be tensors."""

    #: None if it is the only one, and so has the scalar's value.
    value: Any
    #: What it is a mean over. None stands for the replica's rows.
    over: Any
    #: False if the count may have nothing to do with the batch, as in `x.mean(0).mean()`.
    sure: bool = True
    #: What it has been divided by instead, if the count has been given a floor.
    floored: Any = None
    #: It has been multiplied, as by the number of rows, which would make a total of it.
    multiplied: bool = False


Addends = tuple[Addend, ...]


def _named(*names: str) -> frozenset[Any]:
    spellings = ("{}", "{}_", "__{}__", "__i{}__")
    found = (
        getattr(owner, spelling.format(name), None)
        for name in names
        for spelling in spellings
        for owner in (torch, Tensor)
    )
    return frozenset(filter(callable, found))


_CROSS_ENTROPIES = frozenset({F.cross_entropy, F.nll_loss})
_MEANS = _named("mean") | {
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
}
_COPIES = _named("detach", "clone", "cpu", "to", "double", "contiguous") | {Tensor.float}
_READS = frozenset({Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.tolist})
_FLOORS = _named("clamp", "clamp_min", "clip", "maximum")
_ADDS, _SUBTRACTS = _named("add", "radd"), _named("sub")
_MULTIPLIES, _DIVIDES = _named("mul", "rmul"), _named("div", "truediv", "true_divide")
_NEGATES = _named("neg")
_ARITHMETIC = _COPIES | _READS | _ADDS | _SUBTRACTS | _MULTIPLIES | _DIVIDES | _NEGATES
#: The functions that `MeanTracker.call` is for, if their first argument is a scalar or not.
OF_SCALARS, OF_TENSORS = _ARITHMETIC | _FLOORS, _CROSS_ENTROPIES | _MEANS


class MeanTracker:
    """Tracks which scalars of one run are means, and over what. The run's thread owns it."""

    def __init__(self, hold: Callable[[Tensor], None]) -> None:
        """`hold` is told of each count, which a lazy device then computes with its next graph."""
        self._hold = hold
        #: What differentiable means have been divided by since the last backward pass.
        self.counts: list[Any] = []
        #: The scalars that have been read or given a floor since then, as a divisor often is.
        self.divisors: list[Any] = []
        #: The nodes of the sums that have been divided by a count with a floor, with the count.
        self.floored_sums: list[tuple[Any, Tensor]] = []
        #: Set it to have the values of differentiable scalars kept, by their nodes.
        self.operands: dict[Any, Tensor] | None = None
        self._floored: dict[int, tuple[Tensor, Tensor]] = {}  # With what each was before.
        self._by_identity: dict[int, tuple[weakref.ref[Tensor], int, Addends]] = {}
        self._floats: dict[int, tuple[float, Addends]] = {}
        # For losses, of which compiled code makes copies unseen.
        self._sums: set[str] = set()
        self._by_value: dict[str, Addends] = {}
        self._compiled: list[tuple[Tensor, Any]] = []

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _FLOORS:
            return self._floor(func, args, kwargs)
        if self.operands is not None:
            scalars = (each for each in args if _is_scalar(each) and each.grad_fn is not None)
            self.operands |= {each.grad_fn: each.detach().clone() for each in scalars}
        addends = self._operate(func, args, kwargs) if func in _ARITHMETIC else None
        result = func(*args, **kwargs)
        if func in _READS:
            if not args[0].requires_grad:
                self.divisors.append(result)
            if addends and isinstance(result, float):
                self._floats[id(result)] = (result, addends)
            return result
        if not _is_scalar(result):
            return result
        if func in _MEANS and kwargs.get("reduction", "mean") == "mean" and args:
            addends = (Addend(None, args[0].numel(), sure=False),)
        elif addends is None and (count := _count_of(func, args, kwargs)) is not None:
            raw = self._floored.get(id(args[1]), (None, count))[1]
            floored = None if raw is count else count
            addends = (Addend(None, raw, func in _CROSS_ENTROPIES or raw is not count, floored),)
            self._hold(count)
            if result.requires_grad:
                self.counts.append(count)
                self.floored_sums += [] if floored is None else [(args[0].grad_fn, raw)]
        if addends:
            self._by_identity[id(result)] = (weakref.ref(result), version_of(result), addends)
        return result

    def note_compiled(self, result: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The part of `call` that TorchDynamo can trace."""
        if _is_scalar(result) and (count := _count_of(func, args, kwargs)) is not None:
            self._compiled.append((result.detach(), count))
            if result.requires_grad:
                self.counts.append(count)

    def note_loss(self, value: float, count: float | None) -> None:
        """Notes a loss whose gradients have been weighted by that count, or else added up."""
        if count is None:
            self._sums.add(repr(value))
        else:
            self._by_value[repr(value)] = (Addend(None, count),)

    def way_to_combine(self, value: Any) -> str | None:
        """The op that gives one process's value of a scalar, if that is known."""
        if addends := self.of(value):
            return None if any(addend.multiplied for addend in addends) else "mean"
        scalar = isinstance(value, float) or _is_scalar(value)
        return "sum" if scalar and repr(_number(value)) in self._sums else None

    def of(self, value: Any) -> Addends | None:
        """What is known of a scalar, in Python's numbers."""
        if not isinstance(value, float) and not _is_scalar(value):
            return None
        while self._compiled:
            loss, count = self._compiled.pop()
            self._by_value.setdefault(repr(loss.item()), (Addend(None, count),))
        addends = self._floats[id(value)][1] if id(value) in self._floats else self._known(value)
        if not (addends or self._by_value):
            return None
        if addends is None or not addends[0].sure:
            addends = self._by_value.get(repr(_number(value)), addends)
        return addends and tuple(Addend(*map(_number, addend)) for addend in addends)

    def _floor(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args[0].requires_grad or type(args[0]) is not Tensor:
            return func(*args, **kwargs)
        self.divisors.append(raw := args[0].clone())
        self._hold(raw)
        result = func(*args, **kwargs)
        self._floored[id(result)] = (result, raw)
        return result

    def _known(self, value: Any) -> Addends | None:
        entry = self._by_identity.get(id(value))
        if entry is None or (known := entry[0]()) is None or entry[1] != version_of(known):
            return None
        return entry[2]

    def _operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Addends | None:
        """The addends of an op's result. Call it first, as the op may overwrite its argument."""
        first = self._known(args[0])
        if func in _COPIES or func in _READS:
            return first
        operand = -1.0 if func in _NEGATES else args[1] if len(args) == 2 and not kwargs else None
        second = self._known(operand)
        if not (first or second) or not (isinstance(operand, int | float) or _is_scalar(operand)):
            return None
        if func in _ADDS or func in _SUBTRACTS:
            if not isinstance(operand, Tensor) and not operand:
                return first
            ours, theirs = _valued(first, args[0]), _valued(second, operand)
            addends = ours + (theirs if func in _ADDS else _scaled(theirs, -1.0))
            return addends if len(addends) <= MAX_ADDENDS else None
        if first and not second:
            factor = operand.detach() if isinstance(operand, Tensor) else operand
            return _scaled(first, factor, func in _DIVIDES)
        if second and not first and func in _MULTIPLIES:
            return _scaled(second, args[0].detach())
        return None


def combine(values: Sequence[float], means: Sequence[Addends], rows: Sequence[float]) -> float:
    """The whole batch's value of a scalar, from those of the replicas that have rows."""
    total = 0.0
    for column in zip(*means, strict=True):
        own = [v if a.value is None else a.value for v, a in zip(values, column, strict=True)]
        shares = shares_of(column, rows)
        total += sum(share * value for share, value in zip(shares, own, strict=True) if share)
    return total


def shares_of(column: Sequence[Addend], rows: Sequence[float]) -> list[float]:
    """By how much each replica's value of one mean counts."""
    counts = [addend.over for addend in column]
    usable = all(count is not None and 0 <= count < math.inf for count in counts)
    if usable and all(floors := [addend.floored for addend in column]):
        total = max(sum(counts), min(floors))
        return [each / total for each in floors]
    usable = usable and any(counts)
    if not usable or (len(set(counts)) == 1 and not all(addend.sure for addend in column)):
        counts = list(rows)
    total = sum(counts)
    return [count / total for count in counts]


def alike(means: Sequence[Addends | None]) -> bool:
    """Whether every replica's scalar is made of as many means."""
    return all(means) and len({len(addends or ()) for addends in means}) == 1


def _count_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """For a cross entropy, or a ratio of two scalars, what it is divided by."""
    if func is F.cross_entropy or func is F.nll_loss:
        labels, weight = args[1], kwargs.get("weight")
        if kwargs.get("reduction", "mean") != "mean" or labels.is_floating_point():
            return None
        counted = labels != kwargs.get("ignore_index", -100)
        if weight is None:
            return counted.sum()  # type: ignore[no-any-return]
        return (weight.detach()[labels.long() * counted] * counted).sum()  # type: ignore[no-any-return]
    divides = getattr(func, "__name__", "") in ("div", "true_divide", "__truediv__")
    if divides and len(args) == 2 and type(args[1]) is Tensor and args[1].ndim == 0:
        return None if args[1].requires_grad or args[1].is_complex() else args[1].clone()
    return None


def _valued(addends: Addends | None, scalar: Any) -> Addends:
    if addends and len(addends) > 1:
        return addends
    value = scalar.detach().clone() if isinstance(scalar, Tensor) else scalar
    return (addends[0]._replace(value=value) if addends else Addend(value, None),)


def _scaled(addends: Addends, factor: Any, divide: bool = False) -> Addends:
    scale = torch.div if divide else torch.mul
    whole = isinstance(factor, int) or (torch.is_tensor(factor) and not factor.is_floating_point())
    if whole and not divide:
        addends = tuple(each._replace(multiplied=True) for each in addends)
    return tuple(
        each if each.value is None else each._replace(value=scale(each.value, factor))
        for each in addends
    )


def _is_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.ndim == 0 and value.is_floating_point()


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
