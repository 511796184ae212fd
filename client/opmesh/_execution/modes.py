"""The modes and settings of a caller, which a body takes on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from opmesh._execution import log_levels
from opmesh._execution.body import NOTHING
from opmesh._session.ambient import current_body
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.invocation import Invocation
from opmesh_runtime.engine.settings_gate import SettingsScope, gate
from opmesh_runtime.tensors import torch_settings
from opmesh_runtime.tensors.meta import dtype_name, dtype_named

Scope = contextlib.AbstractContextManager[object]

_AUTOCAST_TYPES = ("cpu", "cuda", "xla")

#: Set for a call that is made on behalf of an earlier moment, such as a run that is replayed.
_recalled: ContextVar[Modes | None] = ContextVar("opmesh_modes", default=None)


class Modes(NamedTuple):
    """See the fields of `worker_pb2.Call`."""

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
    settings, levels = torch_settings.describe(torch_settings.read()), log_levels.describe()
    if not torch._C._is_any_autocast_enabled():
        return Modes(grad, inference, "", (), False, settings, levels)
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_TYPES)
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
        log_levels.take_on(message.log_levels)
    if message.autocast or message.autocast_by_type:
        found.append(_autocast(message, call.device))
    if message.inference_mode:
        found.append(inference_mode(call.device))
    return found[0] if len(found) == 1 else _all_of(found) if found else NOTHING


@contextlib.contextmanager
def _all_of(scopes: list[Scope]) -> Iterator[None]:
    with contextlib.ExitStack() as entered:
        for each in scopes:
            entered.enter_context(each)
        yield


def inference_mode(device: Device) -> Scope:
    """XLA cannot take views of ordinary tensors in it."""
    return torch.no_grad() if device.lazy else torch.inference_mode()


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
