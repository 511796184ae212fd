"""Keeps what a program asks of CUDA's mixed precision, in a process that has no GPU.

There `torch.autocast("cuda")` and `GradScaler()` disable themselves, and keep no trace of the
request. Nothing but their constructors can tell them from those that were given `enabled=False`,
so importing this wraps those two.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from opmesh._session.call_context import current_body
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.compat import amp

#: A scaler's attribute: whether it is to be enabled on a GPU.
_WANTED = "_opmesh_enabled_on_a_gpu"


def is_disabled_here(scaler: GradScaler) -> bool:
    """Whether it may be disabled only for want of a GPU."""
    known = vars(scaler).get(_WANTED, not torch.cuda.is_available())
    return amp.is_disabled_for_cuda(scaler) and known


def set_scaler_state(scaler: GradScaler, state: dict[str, Any]) -> None:
    scaler.__setstate__(state)
    if _is_for_a_gpu():
        if _WANTED not in state:
            raise FailedPreconditionError(
                "A GradScaler was made in a process with no GPU, where it disables itself, before "
                "opmesh could see whether it was meant to be enabled. Import torch before opmesh, "
                "and make the scaler after both."
            )
        amp.enable(scaler)


def _is_for_a_gpu() -> bool:
    body = current_body.get()
    return body is not None and body.device.torch_device.type == "cuda"


def _after_autocast(region: Any, call: functools.partial[None]) -> None:
    """Enabling the region changes no op of this process, since none is on a GPU."""
    if region.device == "cuda" and call.keywords.get("enabled", True):
        amp.enable(region)


def _after_scaler(scaler: GradScaler, call: functools.partial[None]) -> None:
    if amp.is_disabled_for_cuda(scaler):
        vars(scaler)[_WANTED] = wanted = call.keywords.get("enabled", True)
        if wanted:
            amp.keep_arguments(scaler, call)


amp.after_disabled(torch.autocast, _after_autocast)
amp.after_disabled(GradScaler, _after_scaler)
