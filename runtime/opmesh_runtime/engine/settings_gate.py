"""Gives each body on a worker its caller's settings, though PyTorch has one set for a process.

Bodies whose callers agree run side by side. Any other waits until each of those has ended, or is
itself waiting in opmesh, and so no two can wait for each other.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from opmesh_runtime.base import clock
from opmesh_runtime.base.promise import WAIT_SLICE, check_cancelled, thread_state
from opmesh_runtime.compat import torch_settings

T = TypeVar("T")

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 30.0


class _SettingsGroup:
    """The bodies that have been given one set of settings."""

    def __init__(self, values: torch_settings.Values) -> None:
        #: As they were when last in force, since a body may change them.
        self.values = values
        self.members: set[SettingsScope] = set()


class SettingsGate:
    """The arbiter of whose settings are in force. Its lock guards it and its groups."""

    def __init__(self) -> None:
        #: Whether the process is a worker's. In any other, the settings are the program's own.
        self.open = False
        self._lock = threading.Lock()
        self._changed, self._waiting = threading.Condition(self._lock), 0
        self._base: torch_settings.Values = ()
        self._groups: dict[str, _SettingsGroup] = {}
        self._active: _SettingsGroup | None = None
        self._running: set[SettingsScope] = set()  # Members of the active group.
        self._ops = 0  # Those that are counting on the worker's own default dtype.

    def take_over(self) -> None:
        self._base, self.open = torch_settings.read(), True

    def with_own_dtype(self, op: Callable[[], T]) -> T:
        """Runs an op whose result has the default dtype."""
        with self._lock:
            if torch.get_default_dtype() is not self._base[0]:
                own = self._base[0]
                self._await(lambda: not self._running or torch.get_default_dtype() is own, "An op")
                if not self._running:
                    self._switch(None)
            self._ops += 1
        try:
            return op()
        finally:
            with self._lock:
                self._ops -= 1
                if self._waiting:
                    self._changed.notify_all()

    def join(self, scope: SettingsScope) -> None:
        with self._lock:
            if (group := self._groups.get(scope.settings)) is None:
                usual = scope.settings == "{}"
                values = self._base if usual else torch_settings.parse(scope.settings, self._base)
                group = self._groups[scope.settings] = _SettingsGroup(values)
            group.members.add(scope)

    def resume(self, scope: SettingsScope) -> None:
        with self._lock:
            group = self._groups.get(scope.settings)
            if group is None or scope not in group.members:
                return
            if self._active is not group:
                if self._running or self._ops:
                    self._await(
                        lambda: self._active is group or not (self._running or self._ops),
                        scope.name,
                    )
                if scope not in group.members:
                    return
                self._switch(group)
            self._running.add(scope)

    def pause(self, scope: SettingsScope) -> None:
        with self._lock:
            self._running.discard(scope)
            if self._waiting:
                self._changed.notify_all()

    def leave(self, scope: SettingsScope) -> None:
        with self._lock:
            self._running.discard(scope)
            group = self._groups.get(scope.settings)
            if group is not None and scope in group.members:
                group.members.remove(scope)
                if not group.members:
                    del self._groups[scope.settings]
                    if self._active is group:
                        self._switch(None)
            if self._waiting:
                self._changed.notify_all()

    def _switch(self, group: _SettingsGroup | None) -> None:
        if group is self._active:
            return
        present = self._base
        if self._active is not None:
            present = self._active.values = torch_settings.read()
        self._active = group
        if (values := self._base if group is None else group.values) != present:
            torch_settings.write(values, present)

    def _await(self, ready: Callable[[], bool], name: str) -> None:
        deadline = clock.now() + _QUIET_SECONDS
        while not ready():
            check_cancelled()
            if clock.now() > deadline:
                deadline += 10 * _QUIET_SECONDS
                _log.warning(
                    "%s waits for %s, whose caller has other PyTorch settings, such as the default "
                    "dtype. A process has only one set of those.",
                    name,
                    ", ".join(sorted({scope.name for scope in self._running})),
                )
            self._waiting += 1
            self._changed.wait(WAIT_SLICE)
            self._waiting -= 1


gate = SettingsGate()


class SettingsScope:
    """A scope in which the thread has those settings, but for its waits."""

    __slots__ = ("_outer", "name", "settings")

    def __init__(self, settings: str, name: str) -> None:
        self.settings, self.name = settings, name

    def __enter__(self) -> None:
        gate.join(self)
        try:
            gate.resume(self)
        except BaseException:
            gate.leave(self)
            raise
        self._outer, thread_state.scope = thread_state.scope, self

    def __exit__(self, *exception: object) -> None:
        thread_state.scope = self._outer
        gate.leave(self)

    def end(self, error: object) -> None:
        """For a body that has been cancelled, and may never return."""
        gate.leave(self)

    def pause(self) -> None:
        gate.pause(self)

    def resume(self) -> None:
        gate.resume(self)
