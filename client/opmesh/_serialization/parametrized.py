"""Pickles a module with parametrizations, such as weight or spectral norm. PyTorch refuses to."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.utils import parametrize


def is_parametrized(module: nn.Module) -> bool:
    """Whether its class is one that PyTorch has made for it alone."""
    return type(module).__module__ == parametrize.__name__ and parametrize.is_parametrized(module)


def reduce(module: Any) -> Any:
    original: Any = parametrize.type_before_parametrizations(module)
    return _make, (original, list(module.parametrizations)), original.__getstate__(module)


def _make(original: type[nn.Module], names: list[str]) -> nn.Module:
    module = original.__new__(original)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module
