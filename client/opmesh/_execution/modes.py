"""The modes, settings and log levels of a caller, which a body takes on."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from opmesh._execution.body import current_body
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.compat import torch_settings
from opmesh_runtime.compat.dispatch import is_any_autocast_enabled
from opmesh_runtime.devices.device import NOTHING, TORCH_TYPES, Device, Scope
from opmesh_runtime.engine.invocation import Invocation
from opmesh_runtime.engine.settings_gate import SettingsScope, gate
from opmesh_runtime.tensors.meta import dtype_name, dtype_named

#: Set for a call that is made on behalf of an earlier moment, such as a run that is replayed.
_recalled: ContextVar[Modes | None] = ContextVar("opmesh_modes", default=None)


class Modes(NamedTuple):
    """A caller's modes at one moment. The fields are those of `worker_pb2.Call`."""

    grad_enabled: bool
    inference_mode: bool = False
    autocast: str = ""
    autocast_by_type: tuple[tuple[str, str], ...] = ()
    no_autocast_cache: bool = False
    settings: str = ""
    log_levels: str = ""

    def fill(self, call: worker_pb2.Call) -> None:
        call.grad_enabled, call.settings = self.grad_enabled, self.settings
        if self.inference_mode:
            call.inference_mode = True
        if self.log_levels:
            call.log_levels = self.log_levels
        if self.autocast_by_type:
            call.autocast, call.no_autocast_cache = self.autocast, self.no_autocast_cache
            call.autocast_by_type.update(self.autocast_by_type)

    @contextlib.contextmanager
    def recalled(self) -> Iterator[None]:
        """A scope whose calls take these modes, instead of the present ones."""
        outer = _recalled.set(self)
        try:
            yield
        finally:
            _recalled.reset(outer)


def present(for_users_code: bool) -> Modes:
    """opmesh's own functions do without settings, and so never wait for them."""
    if not for_users_code:
        return Modes(torch.is_grad_enabled())
    if (modes := _recalled.get()) is not None:
        return modes
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    settings, levels = torch_settings.describe(torch_settings.read()), describe_log_levels()
    if not is_any_autocast_enabled():
        return Modes(grad, inference, "", (), False, settings, levels)
    enabled = filter(torch.is_autocast_enabled, TORCH_TYPES)
    dtypes = {kind: dtype_name(torch.get_autocast_dtype(kind)) for kind in enabled}
    body = current_body.get()
    own = dtypes.get("cpu" if body is None else body.device.torch_device.type)
    no_cache = not torch.is_autocast_cache_enabled()
    autocast = own or dtypes.get("cpu", "")
    return Modes(grad, inference, autocast, (*dtypes.items(),), no_cache, settings, levels)


def settings_only(for_users_code: bool) -> Modes:
    """Without the modes of the calling thread, and with no gradients."""
    modes = present(for_users_code)
    return Modes(False, settings=modes.settings, log_levels=modes.log_levels)


def scope(call: Invocation) -> Scope:
    """Gives a body its caller's modes, other than the grad mode."""
    message = call.call
    found: list[Scope] = []
    if gate.open and message.settings:
        found.append(lease := SettingsScope(message.settings, message.name))
        call.token.add(lease.end)
        apply_log_levels(message.log_levels)
    if message.autocast or message.autocast_by_type:
        found.append(_autocast(message, call.device))
    if message.inference_mode:
        found.append(call.device.inference_mode())
    return found[0] if len(found) == 1 else _all_of(found) if found else NOTHING


@contextlib.contextmanager
def _all_of(scopes: list[Scope]) -> Iterator[None]:
    with contextlib.ExitStack() as entered:
        for each in scopes:
            entered.enter_context(each)
        yield


@contextlib.contextmanager
def _autocast(message: worker_pb2.Call, device: Device) -> Iterator[None]:
    """Not by `torch.autocast`, which warns of each type of device that this process lacks."""
    dtypes = {device.torch_device.type: message.autocast} if message.autocast else {}
    dtypes.update(message.autocast_by_type)
    before = {k: (torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in dtypes}
    cache = torch.is_autocast_cache_enabled()
    torch.autocast_increment_nesting()
    try:
        torch.set_autocast_cache_enabled(not message.no_autocast_cache)
        for kind, name in dtypes.items():
            torch.set_autocast_enabled(kind, True)
            torch.set_autocast_dtype(kind, dtype_named(name))
        yield
    finally:
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(cache)
        for kind, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


# No logger can have these names. The second is for `logging.disable`.
_ROOT, _DISABLED = "", "."

_IN_FORCE = f"{__name__} in force"

_lock = threading.Lock()  # Guards the field below.
#: The worker's own levels, of the loggers that have another now.
_replaced: dict[str, int] = {}


def describe_log_levels() -> str:
    """The levels that make a difference, as JSON, or "" if there are none."""
    cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
    if (description := cache.get(__name__)) is None:  # Any change of a level empties that cache.
        levels = _levels()
        description = cache[__name__] = json.dumps(levels) if levels else ""
    return description


def apply_log_levels(description: str) -> None:
    """The levels stay until another call brings others, since each change visits every logger."""
    cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
    if cache.get(_IN_FORCE) != description:
        with _lock:
            _set_levels(description or "{}")
            cache[_IN_FORCE] = description


def _levels() -> dict[str, int]:
    root = logging.root
    levels = {} if root.level == logging.WARNING else {_ROOT: root.level}
    if root.manager.disable:
        levels[_DISABLED] = root.manager.disable
    for name, logger in list(root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and logger.level and not name.startswith("opmesh"):
            inherited = (logger.parent or root).getEffectiveLevel()
            # PyTorch gives dozens of its loggers that level, on a worker too.
            usual = logging.WARNING if name.startswith("torch.") else inherited
            if logger.level != usual:
                levels[name] = logger.level
    return levels


def _set_levels(description: str) -> None:
    levels: dict[str, int] = json.loads(description)
    # Not by `logging.disable`, which would silence the worker's own log too.
    floor = levels.pop(_DISABLED, -1) + 1
    if floor:
        levels.setdefault(_ROOT, logging.WARNING)
        levels = {name: max(level, floor) for name, level in levels.items()}
    for name in _replaced.keys() - levels.keys():
        _exchange(name, _replaced.pop(name))
    for name, level in levels.items():
        _replaced.setdefault(name, _exchange(name, level))
    if logging.lastResort is not None:  # It stands in for the caller's handlers.
        logging.lastResort.setLevel(logging.NOTSET if levels else logging.WARNING)


def _exchange(name: str, level: int) -> int:
    logger = logging.getLogger(name)
    if (old := logger.level) != level:
        logger.setLevel(level)
    return old
