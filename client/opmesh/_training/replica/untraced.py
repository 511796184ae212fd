"""Keeps `torch.compile` out of opmesh's own code, when a whole step is compiled."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, but it does not import the compiler, which takes seconds."""
    disabled: Callable[P, T] = _disable_dynamo(function)

    @functools.wraps(function)
    def choose(*args: P.args, **kwargs: P.kwargs) -> T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return choose
