"""The states of PyTorch's, Python's and NumPy's random generators, as text."""

from __future__ import annotations

import base64
import json
import random
from typing import Any

import numpy as np
import torch

GLOBAL = {"torch": torch.default_generator, "python": random, "numpy": np.random}
KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def mark(generator: Any) -> Any:
    """Its state, in a form that is quick to take and to compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _with_lists(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _with_lists(generator.get_state(legacy=False))


def text_of(mark: Any) -> str:
    return base64.b64encode(mark).decode() if isinstance(mark, bytes) else json.dumps(mark)


def state_of(generator: Any) -> str:
    return text_of(mark(generator))


def set_state(generator: Any, saved: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(saved)), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(saved)
    elif hasattr(generator, "setstate"):
        version, words, gauss = json.loads(saved)
        generator.setstate((version, tuple(words), gauss))
    else:
        generator.set_state(json.loads(saved))


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_lists(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
