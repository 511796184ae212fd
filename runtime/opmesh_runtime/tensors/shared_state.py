"""The ops on state that several lanes use at once. Importing this defines `torch.ops.opmesh`."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch

from opmesh_runtime.compat.tensor import storage_id
from opmesh_runtime.tensors.raw import finish_with, to_host

_library = torch.library.Library("opmesh", "DEF")
_library.define("read(Tensor self) -> Tensor")
_library.define("update(Tensor(a!) self, Tensor value, str how) -> ()")
_library.define("draw(Tensor(a!) state, SymInt[] shape, str kind, ScalarType dtype) -> Tensor")

_UPDATES = {"assign": torch.Tensor.copy_, "add": torch.Tensor.add_, "sub": torch.Tensor.sub_}
_locks = [threading.Lock() for _ in range(61)]


def _lock_of(tensor: torch.Tensor) -> threading.Lock:
    """Its holder must `finish_with` the tensor before it lets go."""
    return _locks[storage_id(tensor) % len(_locks)]


def _read(tensor: torch.Tensor) -> torch.Tensor:
    with _lock_of(tensor):
        value = tensor.clone()
        finish_with(tensor)
    return value


def _update(tensor: torch.Tensor, value: torch.Tensor, how: str) -> None:
    with _lock_of(tensor):
        _UPDATES[how](tensor, value)  # type: ignore[operator]
        finish_with(tensor)


def _draw(state: torch.Tensor, shape: list[int], kind: str, dtype: torch.dtype) -> torch.Tensor:
    """`state` is a 128-bit key and the number of draws so far.

    NumPy's Philox takes both as they are, where PyTorch's CPU generator keeps 32 bits of a seed.
    """
    with _lock_of(state):
        *key, count = to_host(state).numpy().astype(np.uint64)
        state[2] += 1
        finish_with(state)
    counter = np.array([0, 0, 0, count], dtype=np.uint64)
    source = np.random.Generator(np.random.Philox(counter=counter, key=np.array(key)))
    values: Any
    if kind == "bits":
        values = source.integers(-(1 << 63), 1 << 63, shape, dtype=np.int64)
    else:
        sample = source.standard_normal if kind == "normal" else source.random
        values = sample(shape, np.float64 if dtype is torch.float64 else np.float32)
    return torch.tensor(values, dtype=dtype, device=state.device)


def _describe_draw(
    state: torch.Tensor, shape: list[int], kind: str, dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


_library.impl("read", _read, "CompositeExplicitAutograd")
_library.impl("update", _update, "CompositeExplicitAutograd")
_library.impl("draw", _draw, "CompositeExplicitAutograd")
_library.impl("draw", _describe_draw, "Meta")
# XLA's tensors are functional, and PyTorch cannot make these so by itself.
for _name, _kernel in (("read", _read), ("update", _update), ("draw", _draw)):
    _library.impl(_name, _kernel, "Functionalize")

read = torch.ops.opmesh.read.default
update = torch.ops.opmesh.update.default
draw = torch.ops.opmesh.draw.default
