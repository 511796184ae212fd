"""One task's devices, and the contexts that use them."""

from __future__ import annotations

import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from opmesh_protos.v1 import common_pb2, report_pb2, worker_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.device_spec import DeviceSpec, matches
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from opmesh_runtime.collectives.backends.factory import make_backend
from opmesh_runtime.collectives.control.service import CollectiveMetrics, Collectives
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.devices.device import Device
from opmesh_runtime.devices.discovery import make_devices
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.invocation import Invocation
from opmesh_runtime.engine.metrics import EngineMetrics
from opmesh_runtime.engine.report import engine_report
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import TaskInfo, lost_error

#: Unpickles a call, runs it and pickles its result. It is the client's, because a body may use
#: the whole API.
Runner = Callable[[Invocation], worker_pb2.Reply]

_ENDED_CONTEXTS_KEPT = 10_000


class Engine:
    """One task's devices, and the contexts that use them. Clients and workers each have one."""

    def __init__(
        self,
        endpoint: common_pb2.Endpoint,
        parts: Callable[[], Sequence[DevicePart]],
        runner: Runner,
        directory: Directory | None = None,
        metrics: EngineMetrics | None = None,
    ) -> None:
        """`parts` is asked at the first use of a device, until which it may be configured."""
        self.endpoint = endpoint
        self.runner = runner
        self.metrics = metrics or EngineMetrics(None)
        self.metrics.contexts = self.contexts
        self._parts = parts
        self._lock = threading.Lock()  # Guards the fields below.
        self._contexts: dict[int, Context] = {}
        self._ended: OrderedDict[int, str] = OrderedDict()
        self._listed: Collection[int] = ()
        self._end: FailedPreconditionError | UnavailableError | None = None
        #: Functions that any client may call, by device and name.
        self.published: dict[tuple[str, str], Callable[..., Any]] = {}
        #: Each running call's name, device, context, request, thread and `perf_counter` at its
        #: start, oldest first. No lock: each thread adds and removes its own.
        self.running: dict[object, tuple[str, str, int, int, int, float]] = {}
        self._use(directory, self.metrics.collectives)

    @functools.cached_property
    def devices(self) -> dict[str, Device]:
        return make_devices(self.endpoint.task, self._parts())

    def device(self, name: str) -> Device:
        """The first device that any part of a name matches."""
        if name in self.devices:
            return self.devices[name]
        try:
            wanted = DeviceSpec.from_string(name)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        for device in self.devices.values():
            if matches(wanted, DeviceSpec.from_string(device.name)):
                return device
        raise InvalidArgumentError(
            f"{name} is an unknown device here. This task has {', '.join(self.devices)}."
        )

    @property
    def devices_in_use(self) -> bool:
        return "devices" in vars(self)

    def find_published(self, device: str, name: str) -> Callable[..., Any]:
        if (function := self.published.get((device, name))) is None:
            names = sorted(other for at, other in list(self.published) if at == device)
            raise NotFoundError(
                f"Nothing is published as {name[:200]!r} on {device}. It has {names}."
            )
        return function

    def join(self, directory: Directory) -> None:
        """Gives a cluster to an engine that had none. Groups formed without it are forgotten."""
        alone = self.collectives
        self._use(directory, None)
        alone.close()

    def contexts(self) -> list[Context]:
        return list(self._contexts.values())

    def report(self) -> report_pb2.EngineReport:
        return engine_report(self)

    def open(self, description: common_pb2.Context) -> Context:
        """Opens a context, or renews its lease."""
        with self._lock:
            self._check_open(description.id)
            if description.id not in self._contexts:
                self._contexts[description.id] = Context(self, description)
        return self.context(description.id)

    def context(self, id: int) -> Context:
        """Finds a context, and renews its lease."""
        with self._lock:
            self._check_open(id)
            if id not in self._contexts:
                raise NotFoundError(f"{self.endpoint.task} has no context {id:x}. Open it first.")
            self._contexts[id].renewed = time.monotonic()
            return self._contexts[id]

    def close_context(self, id: int, reason: str) -> None:
        with self._lock:
            context = self._contexts.pop(id, None)
            self._ended.setdefault(id, reason)
            if len(self._ended) > _ENDED_CONTEXTS_KEPT:
                self._ended.popitem(last=False)
        if context is not None:
            context.close(self._ended_error(reason))

    def list_contexts(self, ids: Collection[int]) -> None:
        """The coordinator vouches for these, until it says otherwise."""
        self._listed = frozenset(ids)

    def expire(self, now: float) -> None:
        """Ends the contexts and links whose leases have run out."""
        for context in self.contexts():
            if context.id in self._listed or context.links.client_present():
                context.renewed = now
            if now - context.renewed > context.lease:
                self.close_context(context.id, "its lease ran out")
            else:
                context.links.expire(now)

    def close(self, error: FailedPreconditionError | UnavailableError) -> None:
        with self._lock:
            self._end = error
            contexts, self._contexts = self._contexts, {}
        if self._unsubscribe is not None:
            self._unsubscribe()
        # The engine that replaces this one may have taken over the directory already.
        if self.directory is not None and self.directory.reporter == self.report:
            self.directory.reporter = None
        for context in contexts.values():
            context.close(error)
        self.collectives.close()

    def _use(self, directory: Directory | None, metrics: CollectiveMetrics | None) -> None:
        self.directory = directory
        self.collectives = Collectives(
            self.endpoint, directory, make_backend, metrics, lambda: self.devices
        )
        self._unsubscribe = directory.subscribe(self._on_lost) if directory else None
        if directory is not None:
            directory.reporter = self.report

    def _check_open(self, id: int) -> None:
        if self._end is not None:
            raise error_codec.fresh(self._end)
        if id in self._ended:
            raise self._ended_error(self._ended[id])

    def _ended_error(self, reason: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"This client's context on {self.endpoint.task} has ended, because {reason}. "
            "Call om.reset(), connect again, and make the values again."
        )

    def _on_lost(self, task: TaskInfo, reason: str) -> None:
        if task.incarnation != self.endpoint.incarnation:
            for context in self.contexts():
                context.links.lose(task.incarnation, lost_error(task.name, reason))
