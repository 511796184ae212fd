"""Sends a plain `nn.Module` to each of a scheduler's workers once, however many calls use it."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from opmesh._execution.captures import CaptureGuard
from opmesh._parameter_server import step_session
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session import generators
from opmesh._training.controller.arguments import RunArguments
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.ids import random_id

# A smaller module costs less to send with each call than to look after.
_MIN_BYTES = 64 << 10
# How many the workers keep that no unfinished call uses.
_IDLE_KEPT = 4
_PLAIN = (torch.Tensor, nn.Parameter)


class _SnapshotPickler(PayloadPickler):
    defers_hook_errors = True

    def reducer_override(self, obj: Any) -> Any:
        # Only a call knows what these stand for.
        if hasattr(type(obj), "_opmesh_reduce") or generators.is_host_generator(obj):
            self.varies = True
            return tuple, ()
        return super().reducer_override(obj)


class ModuleSnapshot:
    """A module as it was when this was made. It is a `Detached` for the picklers of calls."""

    def __init__(self, module: nn.Module, scheduler: int) -> None:
        self.id, self.module_id = random_id(), id(module)
        self.guard = CaptureGuard(module)  # It also keeps the ids here from being used again.
        pickler = _SnapshotPickler(for_a_call=True)
        self.data = pickler.pack(module, "A module")
        plain = all(type(item) in _PLAIN for item in pickler.items)
        #: Whether it is whole without a call around it.
        self.usable = plain and not (pickler.varies or pickler.compiles)
        self.tensors = [item.detach().clone() for item in pickler.items] if self.usable else []
        self.part_ids = {*map(id, pickler.items), *map(id, pickler.stateful)}
        self.reduction: tuple[Any, ...] = (step_session.look_up_module, (scheduler, self.id))
        #: The calls that use it and have not ended. Its `ModuleSnapshots`' lock guards it.
        self.users: weakref.WeakSet[RunArguments] = weakref.WeakSet()


class ModuleSnapshots:
    """One scheduler's snapshots. Any thread may use it."""

    def __init__(self, scheduler: int) -> None:
        self._scheduler = scheduler
        self._lock = threading.Lock()  # Guards the fields below.
        self._in_use: weakref.WeakSet[ModuleSnapshot] = weakref.WeakSet()
        # These two have the latest of each module, by the module's id.
        self._latest = weakref.WeakValueDictionary[int, ModuleSnapshot]()
        self._recent: OrderedDict[int, ModuleSnapshot] = OrderedDict()

    def of(self, module: nn.Module) -> ModuleSnapshot | None:
        """The module as it is now, or None if it must travel with each call."""
        tensors = itertools.chain(module.parameters(), module.buffers())
        if sum(t.nbytes for t in tensors if type(t) in _PLAIN and not t.is_sparse) < _MIN_BYTES:
            return None
        with self._lock:
            snapshot = self._latest.get(id(module))
        if snapshot is None or not snapshot.guard.unchanged():
            try:
                snapshot = ModuleSnapshot(module, self._scheduler)
            except OpmeshError:  # The call's own pickler says which argument is at fault.
                return None
            with self._lock:
                self._latest[id(module)] = snapshot
        return snapshot if snapshot.usable else None

    def note_use(self, arguments: RunArguments) -> None:
        with self._lock:
            for snapshot in snapshots_in(arguments):
                snapshot.users.add(arguments)
                self._in_use.add(snapshot)
                self._recent[snapshot.module_id] = snapshot
                self._recent.move_to_end(snapshot.module_id)
            while len(self._recent) > _IDLE_KEPT:
                self._recent.popitem(last=False)

    def wanted(self) -> set[int]:
        """The ids of those that workers should keep."""
        with self._lock:
            used = [snapshot for snapshot in self._in_use if snapshot.users]
            return {snapshot.id for snapshot in (*used, *self._recent.values())}


def snapshots_in(arguments: RunArguments) -> list[ModuleSnapshot]:
    return [each for each in arguments.stateful if isinstance(each, ModuleSnapshot)]
