"""Keeps `torch.compile` out of opmesh's own code, without the seconds that importing it takes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

P = ParamSpec("P")
T = TypeVar("T")

#: How the names of PyTorch's private modules begin. Their objects are not the user's state.
PRIVATE_MODULES = "torch._"


def is_loaded() -> bool:
    """Whether anything in this process has imported the compiler."""
    return "torch._dynamo" in sys.modules


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, but it does not import the compiler, which takes seconds."""
    disabled: Callable[P, T] = _disable_dynamo(function)

    @functools.wraps(function)
    def choose(*args: P.args, **kwargs: P.kwargs) -> T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return choose


def never_compile(code: CodeType) -> None:
    """The compiler may still trace through that code, but does not compile it as a frame."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def graph_break(reason: str) -> None:
    """Ends the graph that is being traced. Under `fullgraph=True`, the error gives the reason."""
    torch._dynamo.graph_break(reason)
