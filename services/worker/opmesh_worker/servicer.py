"""The `Worker` service: translates RPCs for the engine, and its errors into statuses."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from operator import methodcaller
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, Gauge

from opmesh._execution import output, runner
from opmesh._functions.debugging import debugger
from opmesh._session import process
from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.engine.metrics import EngineMetrics
from opmesh_runtime.engine.settings_gate import gate
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import TOLD_TO_STOP, lost_error
from opmesh_runtime.service.runner import LogFormatter
from opmesh_runtime.transport.versions import own_versions
from opmesh_worker import streams, unary
from opmesh_worker.drain import drain

_LEASE_CHECK = 0.25
# How long an RPC that comes just before the worker has heard of its task waits, in seconds.
_START_WAIT = 10.0
_ENDED_KEPT = 256


class WorkerServicer:
    """The worker's RPCs. It also listens to the registration, which must close first."""

    def __init__(
        self,
        directory: Directory,
        parts: Sequence[DevicePart],
        registry: CollectorRegistry,
        log: LogFormatter,
    ) -> None:
        self._parts = parts
        self._metrics = EngineMetrics(registry)
        self._task = Gauge(
            "opmesh_task_info", "The task that this worker holds.", ["task"], registry=registry
        )
        self._log = log
        self._unary_calls: set[Promise[None]] = set()  # It has no lock: each access is atomic.
        self.process = random_id()
        self._directory = directory
        self._holder = EngineHolder(directory, self.process)
        self._closed = threading.Event()
        self._leases = threading.Thread(
            target=self._watch_leases, name="opmesh-leases", daemon=True
        )
        self._leases.start()
        output.capture()
        debugger.install()
        process.is_worker = True
        gate.take_over()

    def add_to_server(self, server: grpc.Server) -> None:
        methods = {
            "RemoteCall": self._unary(unary.remote_call),
            "CollectiveReduce": self._unary(unary.collective_reduce),
            "OpenContext": self._unary(_open_context),
            "CloseContext": self._unary(_close_context),
            "Identify": self._identify,
        }
        # The server's `RequestValidator` parses their requests.
        handlers: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(
                method, None, methodcaller("SerializeToString")
            )
            for name, method in methods.items()
        }
        service = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
        enqueue = streams.EnqueueHandler(self._holder.for_incarnation, f"/{service}/Enqueue")
        server.add_generic_rpc_handlers(
            [enqueue, grpc.method_handlers_generic_handler(service, handlers)]
        )

    def activate(self, endpoint: common_pb2.Endpoint) -> None:
        engine = Engine(endpoint, lambda: self._parts, runner.run, self._directory, self._metrics)
        self._log.task = short_task(endpoint.task)
        self._task.labels(self._log.task).set(1)
        self._holder.set(engine)

    def deactivate(self, reason: str, spare: bool) -> None:
        self._holder.clear(reason, expecting=not spare)
        self._log.task = None
        self._task.clear()

    def contexts_listed(self, ids: Collection[int]) -> None:
        if (engine := self._holder.engine) is not None:
            engine.list_contexts(ids)

    def context_ended(self, id: int) -> None:
        if (engine := self._holder.engine) is not None:
            engine.close_context(id, "it was closed, or its lease ran out")

    def drain(self, timeout: float) -> bool:
        """Lets its clients finish with it. Says whether they did in time."""
        engine = self._holder.engine
        return engine is None or drain(engine, self._unary_calls.copy(), timeout)

    def close(self) -> None:
        self._closed.set()
        self._leases.join()
        self._holder.clear(TOLD_TO_STOP, expecting=False)
        threads.join(timeout=2.0)

    def _watch_leases(self) -> None:
        while not self._closed.wait(_LEASE_CHECK):
            if (engine := self._holder.engine) is not None:
                engine.expire(time.monotonic())

    def _identify(
        self, request: worker_pb2.IdentifyRequest, rpc: grpc.ServicerContext
    ) -> worker_pb2.IdentifyResponse:
        if request.incarnation:
            self._holder.for_incarnation(request.incarnation)
        return worker_pb2.IdentifyResponse(process=self.process)

    def _unary(self, method: Callable[[Engine, Any, Any], Any]) -> Any:
        def handle(request: Any, rpc: grpc.ServicerContext) -> Any:
            ended: Promise[None] = Promise()
            self._unary_calls.add(ended)
            ended.on_done(self._unary_calls.discard)
            try:
                return method(self._holder.current(), request, rpc)
            finally:
                ended.resolve(None)

        return handle


def _open_context(
    engine: Engine, request: worker_pb2.OpenContextRequest, rpc: grpc.ServicerContext
) -> worker_pb2.OpenContextResponse:
    engine.open(request.context)
    return worker_pb2.OpenContextResponse(
        worker=engine.endpoint, devices=list(engine.devices), versions=own_versions()
    )


def _close_context(
    engine: Engine, request: worker_pb2.CloseContextRequest, rpc: grpc.ServicerContext
) -> worker_pb2.CloseContextResponse:
    engine.close_context(request.context, "it was closed")
    return worker_pb2.CloseContextResponse()


class EngineHolder:
    """The worker's engine: a new one for each incarnation, and none between them or as a spare."""

    def __init__(self, directory: Directory, process: int) -> None:
        self._directory = directory
        self._process = process
        # Guards the fields below. Any thread may read `engine`.
        self._changed = threading.Condition()
        self.engine: Engine | None = None
        self._reason = "it is not registered with its coordinator"  # Why there is no engine.
        self._expecting = True  # Whether one is about to come.
        # The task of each of the latest incarnations, and why it ended.
        self._ended: OrderedDict[int, tuple[str, str]] = OrderedDict()

    def set(self, engine: Engine) -> None:
        with self._changed:
            self.engine = engine
            self._changed.notify_all()

    def clear(self, reason: str, expecting: bool) -> None:
        """Closes the engine, which drops all that it held. `expecting` says if another comes."""
        with self._changed:
            engine, self.engine = self.engine, None
            self._reason, self._expecting = reason, expecting
            if engine is not None:
                self._ended[engine.endpoint.incarnation] = (engine.endpoint.task, reason)
                if len(self._ended) > _ENDED_KEPT:
                    self._ended.popitem(last=False)
            self._changed.notify_all()
        if engine is not None:
            engine.close(lost_error(engine.endpoint.task, reason))

    def current(self) -> Engine:
        with self._changed:
            self._changed.wait_for(lambda: self.engine or not self._expecting, _START_WAIT)
            if self.engine is None:
                raise self._no_task_error()
            return self.engine

    def for_incarnation(self, incarnation: int) -> Engine:
        """Others may hear of an incarnation before its worker does, so this may wait."""
        if not incarnation:
            return self.current()
        deadline = time.monotonic() + _START_WAIT
        while (engine := self.engine) is None or engine.endpoint.incarnation != incarnation:
            with self._changed:
                if incarnation in self._ended:
                    raise lost_error(*self._ended[incarnation])
            if not self._may_come(incarnation) or time.monotonic() > deadline:
                if engine is None:
                    raise self._no_task_error()
                raise lost_error(engine.endpoint.task, "another process has its address now")
            with self._changed:
                self._changed.wait_for(lambda: self.engine is not engine, 0.25)
        return engine

    def _no_task_error(self) -> UnavailableError:
        return UnavailableError(f"This worker holds no task now, because {self._reason}.")

    def _may_come(self, incarnation: int) -> bool:
        if self._directory.is_lost(incarnation):
            return False
        return not self._directory.refresh() or any(
            (task.process, task.incarnation, task.alive) == (self._process, incarnation, True)
            for task in self._directory.tasks.values()
        )
