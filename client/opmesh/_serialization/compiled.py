"""Pickles what `torch.compile` has made as its original and its options, to be compiled anew."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from opmesh_runtime.compat.compiled import compiled_parts

#: Whether this process has sent anything compiled. Any thread may set it.
_sent = False


def may_compile(code: CodeType) -> bool:
    return "compile" in code.co_names and "torch" in code.co_names


def may_be_compiled(cls: type) -> bool:
    """Whether a device may have compiled its methods."""
    return _sent and issubclass(cls, torch.nn.Module)


def reduce(compiled: Any) -> Any:
    global _sent
    _sent = True
    return _compile, compiled_parts(compiled)


def _compile(original: Any, options: dict[str, Any] | None) -> Any:
    if options is None:
        return torch.compiler.disable(original)
    return torch.compile(original, **options)


class FunctionPool:
    """The function objects of a compiled function's last version, for the next to take over.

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
