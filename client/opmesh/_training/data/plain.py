"""Turns a loader's state into lists and scalars, which travel and are stored as they are."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np
import torch

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, tuple, set)}
SCALARS = (type(None), bool, int, float, str, bytes)


def pack(value: Any) -> Any:
    """Each container or array becomes a list that begins with its kind. Others are a TypeError."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, dict):
        return ["dict", *(pack(list(item)) for item in value.items())]
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, *map(pack, value)]
    if isinstance(value, torch.Tensor):
        return ["tensor", pack(value.numpy(force=True))[1]]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, base64.b64encode(file.getvalue()).decode()]
    raise TypeError(f"A {type(value).__name__} is no plain value.")


def unpack(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *items = value
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(unpack, items))
    array = np.load(io.BytesIO(base64.b64decode(items[0])), allow_pickle=False)
    return torch.from_numpy(array) if kind == "tensor" else array if kind == "array" else array[()]
