"""The one function through which `backward()` and `torch.autograd.grad` enter autograd's engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

#: It takes the roots, their gradients, `retain_graph`, `create_graph` and `inputs`, and by keyword
#: `allow_unreachable` and `accumulate_grad`. Only `backward()` accumulates.
RunBackward = Callable[..., Any]


def wrap_once(wrap: Callable[[RunBackward], RunBackward]) -> bool:
    """Puts `wrap(original)` in its place. False if this process has done that before."""
    autograd: Any = torch.autograd
    if hasattr(autograd._engine_run_backward, "_opmesh_wrapper"):
        return False
    autograd._engine_run_backward = wrapper = wrap(autograd._engine_run_backward)
    vars(wrapper)["_opmesh_wrapper"] = True
    return True
