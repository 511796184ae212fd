"""Numbers that remember what they were computed from.

`total += loss` and `last = loss` both leave a new float behind. Only how it was made tells whether
another function's change to the old one is to be kept.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

NUMBERS = frozenset({int, float, np.float32, np.float64, np.int64})
# A long loop must not keep every number that it has made. Beyond this, slopes stand in.
_MAX_DEPTH = 8

#: For each operator, the slopes of its result in its left and right operand.
_SLOPES: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "add": lambda left, right: (1, 1),
    "sub": lambda left, right: (1, -1),
    "mul": lambda left, right: (right, left),
    "truediv": lambda left, right: (1 / right, -left / right / right),
}


class TracedNumber:
    """A mixin for a number's class. The number is copied and pickled as a plain one."""

    plain: Any
    #: How much it changes with the number at each place that it was computed from.
    slopes: dict[Hashable, Any]
    #: Unless it is linear in those: its operator and operands, and how many such lead up to it.
    recipe: tuple[Callable[[Any, Any], Any], tuple[Any, Any]] | None = None
    depth = 0
    #: Whether a tensor or an array has been added to it, which gives a result that is not traced.
    summed = False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.plain), (self.plain,)

    def __repr__(self) -> str:
        return repr(self.plain)

    def __round__(self, digits: int | None = None) -> Any:
        return trace(round(self.plain, digits), self.slopes)


def trace(number: Any, slopes: dict[Hashable, Any]) -> Any:
    kind: type = type(number)
    traced = _class_for(kind)(number)
    traced.plain, traced.slopes = number, slopes
    return traced


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, TracedNumber) else value


def recompute(value: Any, changes: Mapping[Hashable, Any]) -> Any:
    """What the value would be, had the numbers at those places been greater by so much."""
    if not isinstance(value, TracedNumber):
        return value
    if value.recipe is not None:
        apply, operands = value.recipe
        with contextlib.suppress(ZeroDivisionError):
            return apply(*(recompute(operand, changes) for operand in operands))
    slopes = value.slopes.items()
    return value.plain + sum(slope * changes[place] for place, slope in slopes if place in changes)


@functools.cache
def _class_for(kind: type) -> type:
    methods = {
        f"__{'r' * reflected}{name}__": _method(name, reflected)
        for name in _SLOPES
        for reflected in (False, True)
    }
    # A class of NumPy's must come first.
    bases = (TracedNumber, kind) if kind in (int, float) else (kind, TracedNumber)
    own = {name: vars(TracedNumber)[name] for name in ("__reduce_ex__", "__repr__", "__round__")}
    return type(kind.__name__, bases, methods | own)


def _method(name: str, reflected: bool) -> Callable[[TracedNumber, Any], Any]:
    apply, slopes_of = getattr(operator, name), _SLOPES[name]

    def method(self: TracedNumber, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        result = apply(*map(plain, operands))
        if type(result) not in NUMBERS or not isinstance(other, int | float | np.number):
            self.summed |= name in ("add", "sub")
            return result
        slopes: dict[Hashable, Any] = {}
        for operand, factor in zip(operands, slopes_of(*map(plain, operands)), strict=True):
            for place, slope in getattr(operand, "slopes", {}).items():
                slopes[place] = slopes.get(place, 0) + factor * slope
        traced, depth = trace(result, slopes), max(getattr(each, "depth", 0) for each in operands)
        both = name == "mul" and isinstance(other, TracedNumber)
        curved = both or (name == "truediv" and isinstance(operands[1], TracedNumber))
        if (curved or depth) and depth < _MAX_DEPTH:
            traced.recipe, traced.depth = (apply, operands), depth + 1
        return traced

    return method
