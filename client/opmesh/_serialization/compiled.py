"""Pickles what `torch.compile` has made as its original and its options, to be compiled anew."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

_FRAMES = "torch._dynamo.eval_frame"

#: Whether this process has sent anything compiled. Any thread may set it.
_sent = False


def is_wrapper(function: FunctionType) -> bool:
    """Whether it is from `torch.compile` or `torch.compiler.disable`."""
    return (
        "_torchdynamo_orig_callable" in vars(function)
        and function.__globals__.get("__name__") == _FRAMES
        and "self" in function.__code__.co_freevars
    )


def is_module(module: torch.nn.Module) -> bool:
    frames = sys.modules.get(_FRAMES)
    return frames is not None and type(module) is frames.OptimizedModule


def may_compile(code: CodeType) -> bool:
    return "compile" in code.co_names and "torch" in code.co_names


def may_be_compiled(cls: type) -> bool:
    """Whether a device may have compiled its methods."""
    return _sent and issubclass(cls, torch.nn.Module)


def parts_of(compiled: Any) -> tuple[Any, dict[str, Any] | None]:
    """The original, and the arguments of `torch.compile`. None means `torch.compiler.disable`."""
    if isinstance(compiled, torch.nn.Module):
        return compiled._orig_mod, _options(compiled.dynamo_ctx)
    context = compiled.__closure__[compiled.__code__.co_freevars.index("self")].cell_contents
    original = compiled._torchdynamo_orig_callable
    if getattr(original, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils":
        original = getattr(original, "__wrapped__", original)
    return original, _options(context)


def reduce(compiled: Any) -> Any:
    global _sent
    _sent = True
    return _compile, parts_of(compiled)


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


def _compile(original: Any, options: dict[str, Any] | None) -> Any:
    if options is None:
        return torch.compiler.disable(original)
    return torch.compile(original, **options)


class FunctionPool:
    """Has the next version of a function take over the function objects of the last.

    The compiler ties its work to a function's code and globals, so new ones would be compiled
    again at each change of a captured value. One call at a time uses it.
    """

    def __init__(self) -> None:
        self._made: dict[CodeType, list[FunctionType]] = {}

    def maker(self, make: Callable[..., FunctionType]) -> Callable[..., FunctionType]:
        """For one unpickling. `make` is cloudpickle's, which sets all values afterwards."""
        old, self._made = self._made, {}

        def take(code: CodeType, *rest: Any) -> FunctionType:
            function = spare.pop(0) if (spare := old.get(code)) else make(code, *rest)
            self._made.setdefault(code, []).append(function)
            return function

        return take
