"""One task's devices, as one context uses them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opmesh_protos.v1 import common_pb2, report_pb2, worker_pb2
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.lookup import find_device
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
from opmesh_runtime.membership.view import TaskInfo, ends_with, lost_error
from opmesh_runtime.transport.peer_sockets import PeerSockets

#: Unpickles a call, runs it and pickles its result. It is the client's, because a body may use
#: the whole API.
Runner = Callable[[Invocation], worker_pb2.Reply]


class Publications(Protocol):
    """The names that all the clients of one worker have published."""

    def claim(self, device: str, name: str) -> bool:
        """Says whether the name was free. It is this process's until that ends."""

    def owners(self, device: str) -> dict[str, common_pb2.Endpoint]:
        """The process that has each name."""


class Engine:
    """One task's devices, as one context uses them. A client and each of its processes has one."""

    def __init__(
        self,
        endpoint: common_pb2.Endpoint,
        context: common_pb2.Context,
        parts: Callable[[], Sequence[DevicePart]],
        runner: Runner,
        directory: Directory | None = None,
        metrics: EngineMetrics | None = None,
    ) -> None:
        """`parts` is asked at the first use of a device, until which it may be configured."""
        self.endpoint = endpoint
        self.runner = runner
        self.metrics = metrics or EngineMetrics(None)
        self._parts = parts
        #: Functions that any client may call, by device and name: this one's, and those of others
        #: that it has looked up. No lock: each access is atomic.
        self.published: dict[tuple[str, str], Callable[..., Any]] = {}
        self.looked_up: dict[tuple[str, str], Callable[..., Any]] = {}
        #: None in a client, whose devices no other client can reach.
        self.publications: Publications | None = None
        #: Each running call's name, device, request, thread and `perf_counter` at its start,
        #: oldest first. No lock: each thread adds and removes its own.
        self.running: dict[object, tuple[str, str, int, int, float]] = {}
        self.context = self.metrics.context = Context(self, context)
        self._use(directory, self.metrics.collectives)

    @functools.cached_property
    def devices(self) -> dict[str, Device]:
        return make_devices(self.endpoint.task, self._parts())

    def device(self, name: str) -> Device:
        """The first device that any part of a name matches."""
        return self.devices[name if name in self.devices else find_device(name, self.devices)]

    @property
    def devices_in_use(self) -> bool:
        return "devices" in vars(self)

    def join(self, directory: Directory) -> None:
        """Gives a cluster to an engine that had none. Groups formed without it are forgotten."""
        alone = self.collectives
        self._use(directory, None)
        alone.close()

    def report(self) -> report_pb2.EngineReport:
        return engine_report(self)

    def close(self, error: OpmeshError) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()
        # The engine that replaces this one may have taken over the directory already.
        if self.directory is not None and self.directory.reporter == self.report:
            self.directory.reporter = None
        self.context.close(error)
        self.published.clear()
        self.collectives.close()

    def _use(self, directory: Directory | None, metrics: CollectiveMetrics | None) -> None:
        self.directory = directory
        self.peer_sockets = PeerSockets(self.context.links.hello, directory) if directory else None
        factory = functools.partial(make_backend, self.peer_sockets)
        self.collectives = Collectives(
            self.context, self.endpoint, directory, factory, metrics, lambda: self.devices
        )
        self._unsubscribe = directory.subscribe(self._on_lost) if directory else None
        if directory is not None:
            directory.reporter = self.report

    def _on_lost(self, task: TaskInfo, reason: str) -> None:
        if not ends_with(self.endpoint, task.incarnation):
            self.context.links.lose(task.incarnation, lost_error(task.name, reason))
