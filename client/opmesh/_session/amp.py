"""Keeps what a program asks of CUDA's mixed precision, in a process that has no GPU.

There `torch.autocast("cuda")` and `GradScaler()` disable themselves, and keep no trace of the
request. Nothing but their constructors can tell them from those that were given `enabled=False`,
so importing this wraps those two.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from opmesh._session.call_context import current_body
from opmesh_runtime.base.errors import FailedPreconditionError

#: A scaler's attribute: whether it is to be enabled on a GPU.
_WANTED = "_enabled_on_a_gpu"


def is_disabled_here(scaler: GradScaler) -> bool:
    """Whether it may be disabled only for want of a GPU."""
    known = vars(scaler).get(_WANTED, not torch.cuda.is_available())
    return scaler._device == "cuda" and not scaler._enabled and known


def set_scaler_state(scaler: GradScaler, state: dict[str, Any]) -> None:
    scaler.__setstate__(state)
    if _is_for_a_gpu():
        if _WANTED not in state:
            raise FailedPreconditionError(
                "A GradScaler was made in a process with no GPU, where it disables itself, before "
                "opmesh could see whether it was meant to be enabled. Import torch before opmesh, "
                "and make the scaler after both."
            )
        scaler._enabled = True


def _is_for_a_gpu() -> bool:
    body = current_body.get()
    return body is not None and body.device.torch_device.type == "cuda"


def _follow(cls: Any, after: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    init = cls.__init__
    signature = inspect.signature(init)

    @functools.wraps(init)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if not self._enabled:
            after(self, init, signature.bind(self, *args, **kwargs).arguments)

    cls.__init__ = noting


def _after_autocast(region: Any, init: Any, given: dict[str, Any]) -> None:
    """It changes no op of this process, since none is on a GPU."""
    if region.device == "cuda" and given.get("enabled", True):
        region._enabled = True


def _after_scaler(scaler: GradScaler, init: Any, given: dict[str, Any]) -> None:
    if scaler._device == "cuda":
        vars(scaler)[_WANTED] = wanted = given.get("enabled", True)
        if wanted:
            init(**{**given, "device": "cpu"})  # Only an enabled one keeps its arguments.
            scaler._device, scaler._enabled = "cuda", False


_follow(torch.autocast, _after_autocast)
_follow(GradScaler, _after_scaler)
