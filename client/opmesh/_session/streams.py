"""Lets a random generator that a function has captured go on from one call to the next.

The caller's own does not advance, so a fresh copy would give every call the same draws.
"""

from __future__ import annotations

import pickle
import random
import threading
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from opmesh_runtime.base.ids import random_id

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_KEPT = 256

_lock = threading.Lock()  # Guards every table of this module's.
#: By id, since few of them take weak references. Holding one keeps its id from being used again.
_names: OrderedDict[int, tuple[Any, int]] = OrderedDict()


def is_stream(obj: Any) -> bool:
    on_host = not isinstance(obj, torch.Generator) or obj.device.type == "cpu"
    return type(obj) in GENERATORS and on_host


def describe(generator: Any) -> tuple[int, bytes]:
    """Its name, and its state."""
    with _lock:
        entry = _names.get(id(generator)) or (generator, random_id())
        _keep(_names, id(generator), entry)
    return entry[1], _state(generator)


class Streams:
    """The generators that have come to one engine's devices for one client."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, int], tuple[bytes, Any]] = OrderedDict()

    def find(self, device: str, name: int, state: bytes, apart: bool) -> Any:
        """It starts again if its caller's state has changed. With `apart`, the result is a copy."""
        with _lock:
            entry = self._known.get((device, name))
            if entry is None or entry[0] != state:
                entry = state, _load(state)
            _keep(self._known, (device, name), entry)
        return _load(_state(entry[1])) if apart else entry[1]


def _keep(table: OrderedDict[Any, Any], key: Any, entry: Any) -> None:
    table[key] = entry
    table.move_to_end(key)
    if len(table) > _KEPT:
        table.popitem(last=False)


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        with torch._C._DisableTorchDispatch():
            return pickle.dumps(bytearray(generator.get_state().numpy()))
    return pickle.dumps(generator)


def _load(state: bytes) -> Any:
    value = pickle.loads(state)
    if isinstance(value, bytearray):
        return torch.Generator().set_state(torch.frombuffer(value, dtype=torch.uint8))
    return value
