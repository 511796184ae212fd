"""The private state of `torch.autocast` and `GradScaler`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler


def is_disabled_for_cuda(scaler: GradScaler) -> bool:
    return scaler._device == "cuda" and not scaler._enabled


def enable(scaler_or_autocast: Any) -> None:
    """Undoes the constructor's choice to disable it."""
    scaler_or_autocast._enabled = True


def keep_arguments(scaler: GradScaler, construct: Callable[..., None]) -> None:
    """Gives a disabled CUDA scaler its arguments, which only an enabled one keeps."""
    construct(device="cpu")
    scaler._device, scaler._enabled = "cuda", False


def after_disabled(cls: Any, after: Callable[[Any, functools.partial[None]], None]) -> None:
    """Wraps the constructor, to call `after` with each disabled instance and its call."""
    init = cls.__init__
    signature = inspect.signature(init)

    @functools.wraps(init)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if not self._enabled:
            after(self, functools.partial(init, **signature.bind(self, *args, **kwargs).arguments))

    cls.__init__ = noting
