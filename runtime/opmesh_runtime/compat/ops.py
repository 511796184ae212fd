"""PyTorch's operators: their schemas and their kernels."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "custom_op_module",
    "decompose",
    "function_schema",
    "is_composite",
    "is_defined",
]

function_schema: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")


def is_defined(name: str, overload: str) -> bool:
    """Looks up "aten::add" and "Tensor". Unlike `torch.ops`, it remembers no name that is tried."""
    try:
        torch._C._get_schema(name, "" if overload == "default" else overload)
    except (RuntimeError, ValueError):
        return False
    return True


def is_composite(op: OpOverload) -> bool:
    """Whether the op is made of other ops, and has no kernel of its own for the CPU."""
    name, has_kernel = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
        and not has_kernel(name, "CompositeExplicitAutograd")
    )


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op's C++ kernel. `op.decompose` would prefer one written in Python."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def custom_op_module(name: str) -> str | None:
    """The module that defines "library::op" with `torch.library.custom_op`, if one does."""
    definition = torch._library.custom_ops.OPDEFS.get(name)
    return str(definition._init_fn.__module__) if definition else None
