"""Keeps `torch.compile` out of opmesh's own code, and takes apart what it has made.

This module does not import the compiler, which takes seconds.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

P = ParamSpec("P")
T = TypeVar("T")

_FRAMES = "torch._dynamo.eval_frame"
#: The attribute in which `module.compile()` keeps its result. `Module.__getstate__` drops it.
COMPILED_FORWARD = "_compiled_call_impl"
#: How the names of PyTorch's private modules begin. Their objects are not the user's state.
PRIVATE_MODULES = "torch._"
#: What optimizers and meta kernels import at their first use. They take seconds, and start no
#: thread, so a process that is to fork may import them.
SLOW_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.fx.experimental.symbolic_shapes",
)


def is_loaded() -> bool:
    """Whether anything in this process has imported the compiler."""
    return "torch._dynamo" in sys.modules


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, but it does not import the compiler."""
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


def is_compiled_function(function: FunctionType) -> bool:
    """Whether it is from `torch.compile` or `torch.compiler.disable`."""
    return (
        "_torchdynamo_orig_callable" in vars(function)
        and function.__globals__.get("__name__") == _FRAMES
        and "self" in function.__code__.co_freevars
    )


def is_compiled_module(module: torch.nn.Module) -> bool:
    frames = sys.modules.get(_FRAMES)
    return frames is not None and type(module) is frames.OptimizedModule


def original_module(compiled: Any) -> Any:
    return compiled._orig_mod


def compiled_parts(compiled: Any) -> tuple[Any, dict[str, Any] | None]:
    """The original, and the arguments of `torch.compile`. None means `torch.compiler.disable`."""
    if isinstance(compiled, torch.nn.Module):
        return original_module(compiled), _options(compiled.dynamo_ctx)
    context = compiled.__closure__[compiled.__code__.co_freevars.index("self")].cell_contents
    original = compiled._torchdynamo_orig_callable
    if getattr(original, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils":
        original = getattr(original, "__wrapped__", original)
    return original, _options(context)


def _options(context: Any) -> dict[str, Any] | None:
    if not context.callback:
        return None
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {"backend": backend, "fullgraph": context.fullgraph, "dynamic": context._dynamic}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return options | {"backend": "inductor", "options": dict(backend.config) or None}
    if isinstance(backend, torch._TorchCompileWrapper):
        named = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
        options["backend"] = backend.compiler_name if named else backend.compiler_fn
        return options | backend.kwargs
    return options
