"""Calls of opmesh's own functions, which wait behind no executor's work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from opmesh._execution import modes
from opmesh._functions.calls import Call
from opmesh._functions.serialized import SerializedFunction
from opmesh._session.peer import Device
from opmesh._tensor import scope


def run(
    label: str,
    device: Device,
    function: Callable[..., Any],
    *args: Any,
    unread: Callable[[Any], object] | None = None,
    users_code: bool = False,
) -> Any:
    """Returns the result. The caller's device scope and gradient mode do not apply to it.

    Args:
        label: What errors and traces put before the function's name.
        unread: Takes a result that came only after the caller was cancelled.
        users_code: Whether it runs any, which then has the caller's settings.
    """
    with torch.no_grad(), modes.settings_only(users_code).recalled(), scope.entered(None):
        call = Call(_serialized(label, function, users_code), args, {}, device)
        call.on_unread = unread
        return call.run_outside_lanes(math.inf)


@functools.cache
def _serialized(label: str, function: Callable[..., Any], users_code: bool) -> SerializedFunction:
    return SerializedFunction(
        function, label + function.__name__.lstrip("_"), users_code=users_code
    )
