"""Takes apart what `torch.compile` and `torch.compiler.disable` have made."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

import torch

_FRAMES = "torch._dynamo.eval_frame"
#: The attribute in which `module.compile()` keeps its result. `Module.__getstate__` drops it.
COMPILED_FORWARD = "_compiled_call_impl"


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
