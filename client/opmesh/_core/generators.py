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


def state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return base64.b64encode(generator.get_state().numpy().tobytes()).decode()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif hasattr(generator, "getstate"):
        state = generator.getstate()
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=lambda array: array.tolist())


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
