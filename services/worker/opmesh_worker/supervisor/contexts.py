"""The contexts that are open on a worker: their leases, their processes, and their ends."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base import error_codec, proc, threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import FailedPreconditionError, NotFoundError, OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.jobs import variables
from opmesh_runtime.membership.attachment import lease_of
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import (
    CLIENT_CLOSED,
    EXITS_ANNOUNCED,
    HANDED_OVER,
    Exits,
    lost_error,
    process_endpoint,
)
from opmesh_worker.ipc import messages
from opmesh_worker.projects import Project, Projects
from opmesh_worker.supervisor import crashes
from opmesh_worker.supervisor.child import Child
from opmesh_worker.supervisor.metrics import WorkerMetrics
from opmesh_worker.supervisor.spawner import Spawner

_log = logging.getLogger(__name__)

_ENDED_KEPT = 10_000
_CLOSED_LISTED = 64
# How long the coordinator has to take news of an exit, in seconds.
_NEWS_SECONDS = 1.0
# How long a process whose context has ended has to answer, and then to exit.
_EXIT_SECONDS = 1.5
# How long the other clients of a namespace have to finish the last collective with one that closes.
_NAMESPACE_GRACE = 1.0


class Resources(NamedTuple):
    """What a worker keeps through all its incarnations."""

    directory: Directory
    spawner: Spawner
    projects: Projects
    metrics: WorkerMetrics
    offer: messages.Offer
    mutual_tls: bool


class Tenant(NamedTuple):
    """The submitted job that has this worker."""

    job: common_pb2.JobAttempt
    project: Project


@dataclass(eq=False)
class ContextProcess:
    """A child that has been given a context."""

    child: Child
    endpoint: common_pb2.Endpoint
    client: str
    project: Project
    #: The id of the submitted job that it belongs to, if any.
    job: str
    #: Fails, once the process has ended, with what its callers are to hear.
    gone: Promise[None] = field(default_factory=Promise)
    #: For how long it has been stopped. The thread that ticks owns this.
    stopped_seconds: float = 0.0
    #: Any thread may set this, and any of their reasons is true.
    killed_because: str | None = None

    def kill(self, because: str) -> None:
        """It then counts as crashed."""
        self.killed_because = because
        self.child.kill()


@dataclass(eq=False)
class OpenContext:
    """One context on one worker. The table's lock guards it."""

    description: common_pb2.Context
    lease: float
    #: When its client was last known to be there, and how many of its RPCs are open.
    renewed: float = field(default_factory=time.monotonic)
    callers: int = 0
    #: None until its first use, and from a crash until the next.
    process: ContextProcess | None = None
    crashes: int = 0
    #: The `gone` of its latest crashed processes, by incarnation.
    crashed: dict[int, Promise[None]] = field(default_factory=dict)
    #: Held while a process is started, which may wait for the child to read.
    starting: threading.Lock = field(default_factory=threading.Lock)


class _EndedContext(NamedTuple):
    error: OpmeshError
    #: Resolves, with where its outputs are kept, once all that it held is freed.
    freed: Promise[Path | None]


class ContextTable:
    """The contexts of one incarnation of a worker. Any thread may use it."""

    def __init__(self, endpoint: common_pb2.Endpoint, resources: Resources) -> None:
        self.endpoint = endpoint
        self._resources = resources
        self._reporting = threading.Lock()  # Keeps reports of exits in order.
        self._unreported = False  # Whether the last has failed. Any thread may set it.
        self._lock = threading.Lock()  # Guards the fields below, and the open contexts.
        self._open: dict[int, OpenContext] = {}
        self._ended: OrderedDict[int, _EndedContext] = OrderedDict()
        self._listed: Collection[int] = ()
        self._exits: dict[int, Exits] = {}  # By context, oldest first.
        self._published: dict[str, dict[str, ContextProcess]] = {}  # By device and name.
        self._end: OpmeshError | None = None
        self._tenant: Tenant | None = None

    def open(self, description: common_pb2.Context) -> OpenContext:
        """Opens a context, or renews its lease."""
        lease = lease_of(description)
        with self._lock:
            self._check_open(description.id)
            if description.id not in self._open:
                own = common_pb2.Context()
                own.CopyFrom(description)  # A part of a frame would keep all of that frame alive.
                self._open[own.id] = OpenContext(own, lease)
        return self.find(description.id)

    def find(self, id: int) -> OpenContext:
        """Finds a context, and renews its lease."""
        with self._lock:
            self._check_open(id)
            if id not in self._open:
                raise NotFoundError(f"{self.endpoint.task} has no context {id:x}. Open it first.")
            self._open[id].renewed = time.monotonic()
            return self._open[id]

    def ids(self) -> list[int]:
        return list(self._open)

    def descriptions(self) -> list[common_pb2.Context]:
        return [context.description for context in list(self._open.values())]

    def processes(self) -> list[ContextProcess]:
        return [process for each in list(self._open.values()) if (process := each.process)]

    @contextlib.contextmanager
    def in_use(self, context: OpenContext) -> Iterator[None]:
        """A scope in which its lease does not run."""
        with self._lock:
            context.callers += 1
        try:
            yield
        finally:
            with self._lock:
                context.callers, context.renewed = context.callers - 1, time.monotonic()

    def process_of(self, context: OpenContext) -> ContextProcess:
        """Starts it if need be. It first waits for the context's project, if there is one."""
        id, project = context.description.id, Project()
        if context.description.has_project:
            with self._lock:  # So that `release` comes after this.
                self._check_open(id)
                ready = self._resources.projects.ready(id)
            project = ready.result()
        with context.starting:
            with self._lock:
                self._check_open(id)
                if context.process is not None:
                    return context.process
                self._check_hardware_is_free()
                project = self._with_jobs_project(context.description, project)
                endpoint = process_endpoint(self.endpoint, id, number := context.crashes)
                child = self._resources.spawner.take()
                process = ContextProcess(
                    child, endpoint, context.description.client, project, context.description.job.id
                )
                context.process = process
                self._resources.metrics.add(child)
            # Under no RPC's token, since a child with half an order would be of use to nobody.
            contextvars.Context().run(self._start, context, process, number)
        return process

    def process_at(self, target: common_pb2.Endpoint) -> ContextProcess:
        """That very process. It raises if that has ended."""
        context = self._open.get(target.context)
        if context is not None and target.incarnation not in context.crashed:
            process = self.process_of(context)
            if process.endpoint.incarnation == target.incarnation:
                return process
        if context is not None and (gone := context.crashed.get(target.incarnation)) is not None:
            gone.result()
        reason = CLIENT_CLOSED if context is None else "another process has taken its place"
        raise lost_error(self.endpoint.task, reason)

    def publishers(self, device: str) -> dict[str, ContextProcess]:
        with self._lock:
            return dict(self._published.get(device, {}))

    def list_contexts(self, ids: Collection[int]) -> None:
        """The coordinator vouches for these, until it says otherwise."""
        self._listed = ids

    def tick(self, seconds: float) -> None:
        """Ends the contexts whose leases have run out, and the processes that stay stopped.

        `seconds` counts only time in which the supervisor has run, as it may be frozen with them.
        """
        now, patience = time.monotonic(), self._resources.directory.liveness_timeout
        for id, context in list(self._open.items()):
            if id in self._listed or context.callers:
                context.renewed = now
            if now - context.renewed > context.lease:
                self.close_context(id, "its lease ran out")
        for process in self.processes():
            stopped = proc.is_stopped(process.child.pid)
            process.stopped_seconds = process.stopped_seconds + seconds if stopped else 0.0
            if process.stopped_seconds >= patience:
                process.kill(f"was killed after it had been frozen for {patience:g} s")
        if self._unreported:
            self._unreported = False
            threads.spawn(self.report_exits, "opmesh-report", may_wait=True)

    def close_context(self, id: int, reason: str) -> Promise[Path | None]:
        """Does not wait. The promise is its `_EndedContext.freed`."""
        error = FailedPreconditionError(
            f"This client's context on {self.endpoint.task} has ended, because {reason}. "
            "Call om.reset(), connect again, and make the values again."
        )
        return self._close(id, error, orderly=True)

    def withdraw(self, id: int, reason: str) -> None:
        """Like `close_context`, for a client that goes on. To that, this task is lost."""
        self._close(id, lost_error(self.endpoint.task, reason), orderly=True)

    def close(self, error: OpmeshError, orderly: bool) -> None:
        """Ends every context, and waits for that. Unless it is `orderly`, nothing more runs."""
        with self._lock:
            self._end = error
        for id in self.ids():
            self._close(id, error, orderly)
        self.await_ended()

    def processes_of(self, job: common_pb2.JobAttempt) -> list[ContextProcess]:
        contexts = (c for c in list(self._open.values()) if _belongs(c.description, job))
        return [process for context in contexts if (process := context.process)]

    def retire(self, process: ContextProcess, reason: str) -> None:
        """Ends it in order. Its context stays open, and may have another."""
        context = self._open.get(process.endpoint.context)
        if context is not None and self._note_exit(context, process, reason):
            self.report_exits()
            self._stop(process, lost_error(self.endpoint.task, reason), orderly=True)

    def set_tenant(self, tenant: Tenant | None) -> None:
        """From now on, no other job gets a process."""
        with self._lock:
            self._tenant = tenant

    def await_ended(self) -> None:
        """Until the contexts that have ended have freed all that they held."""
        for ended in list(self._ended.values()):
            ended.freed.wait()

    def report_exits(self) -> None:
        """Tells the coordinator. If that is away, `tick` has it tried again."""
        directory = self._resources.directory
        with self._reporting:
            exits = [each.to_proto() for each in list(self._exits.values())]
            request = coordinator_pb2.ReportExitsRequest(endpoint=self.endpoint, exits=exits)
            try:
                directory.call(directory.stub.ReportExits, request, _NEWS_SECONDS)
            except OpmeshError:
                self._unreported = True

    def _check_open(self, id: int) -> None:
        if self._end is not None:
            raise error_codec.fresh(self._end)
        if id in self._ended:
            raise error_codec.fresh(self._ended[id].error)

    def _with_jobs_project(self, context: common_pb2.Context, own: Project) -> Project:
        """What a job's script has given to `om.connect` comes on top of what the job has."""
        if not context.job.id:
            return own
        if self._tenant is None or not _belongs(context, self._tenant.job):
            raise lost_error(self.endpoint.task, HANDED_OVER)
        shared = self._tenant.project
        env = {variables.WORKING_DIR: quote(context.job.folder), **shared.env, **own.env}
        return Project(own.folder or shared.folder, env, own.python or shared.python)

    def _check_hardware_is_free(self) -> None:
        if (hardware := self._resources.offer.exclusive) and (owners := self.processes()):
            owner = f"{owners[0].endpoint.context:x}"
            raise FailedPreconditionError(
                f"The {hardware} of {short_task(self.endpoint.task)} serves one client at a time, "
                f"and context {owner} has it ({owners[0].client or 'a program of stubs'}). "
                f"Wait for that to end, use another worker, or run `opmesh evict {owner}`."
            )

    def _start(self, context: OpenContext, process: ContextProcess, number: int) -> None:
        child, own = process.child, self._resources
        child.on_request = lambda message: self._answer(context, process, message)
        on_exit = functools.partial(self._on_exit, context, process)
        child.exited.on_done(lambda _: threads.spawn(on_exit, "opmesh-exit", may_wait=True))
        if own.offer.exclusive:  # Its last owner has it until that has exited.
            self.await_ended()
        cluster = own.directory.snapshot()
        start = messages.Start(
            self.endpoint,
            context.description,
            number,
            cluster,
            own.offer.parts,
            process.project,
            own.mutual_tls,
        )
        child.start(start)

    def _answer(self, context: OpenContext, process: ContextProcess, message: object) -> object:
        if isinstance(message, messages.ListPublished):
            return {name: each.endpoint for name, each in self.publishers(message.device).items()}
        assert isinstance(message, messages.Publish)
        with self._lock:
            names = self._published.setdefault(message.device, {})
            free = message.name not in names and context.process is process
            if free:
                names[message.name] = process
            return free

    def _detach(self, context: OpenContext) -> ContextProcess | None:
        """Takes its process from the context. The caller holds the lock."""
        process, context.process = context.process, None
        for device, names in self._published.items():
            self._published[device] = {n: p for n, p in names.items() if p is not process}
        return process

    def _on_exit(self, context: OpenContext, process: ContextProcess) -> None:
        directory, id = self._resources.directory, context.description.id
        # A process also ends itself on hearing that its worker is lost, which is no crash.
        if context.process is process:
            directory.refresh(_NEWS_SECONDS)
        if directory.is_lost(self.endpoint.incarnation):
            return
        reason = crashes.describe(process.child, process.killed_because, process.project.env)
        if not self._note_exit(context, process, reason):
            return
        self._resources.metrics.retire(process.child, None, crashed=True)
        _log.warning("Context %x (%s): %s", id, process.client or "stubs", reason)
        # First, so that whoever hears from the client next can learn of it from the coordinator.
        self.report_exits()
        process.gone.fail(lost_error(self.endpoint.task, reason))

    def _note_exit(self, context: OpenContext, process: ContextProcess, reason: str) -> bool:
        """Takes the process from its context, which stays open. False if it has been taken."""
        id = context.description.id
        with self._lock:
            if context.process is not process:
                return False
            context.crashed[process.endpoint.incarnation] = process.gone
            context.crashed = dict(list(context.crashed.items())[-EXITS_ANNOUNCED:])
            context.crashes += 1
            self._detach(context)
            self._exits[id] = Exits(id, context.crashes, reason, context.description.namespace)
        return True

    def _close(self, id: int, error: OpmeshError, orderly: bool) -> Promise[Path | None]:
        with self._lock:
            if id in self._ended:
                return self._ended[id].freed
            ended = self._ended[id] = _EndedContext(error, Promise())
            if len(self._ended) > _ENDED_KEPT:
                self._ended.popitem(last=False)
            context = self._open.pop(id, None)
            process = None if context is None else self._detach(context)
        if context is None:
            ended.freed.resolve(None)
            return ended.freed

        def free() -> None:
            outputs = None
            try:
                self._note_closed(context, process is not None and self._end is None)
                if process is not None:
                    self._stop(process, error, orderly)
                outputs = self._resources.projects.release(id)
            finally:
                ended.freed.resolve(outputs)

        threads.spawn(free, "opmesh-exit", may_wait=True)
        return ended.freed

    def _note_closed(self, context: OpenContext, had_process: bool) -> None:
        """Other clients' groups may have its process as a member, and must let go of it."""
        id, namespace = context.description.id, context.description.namespace
        shared = had_process and namespace
        if shared:
            time.sleep(_NAMESPACE_GRACE)
        with self._lock:
            changed = self._exits.pop(id, None) or shared
            if shared:
                self._exits[id] = Exits(id, context.crashes + 1, CLIENT_CLOSED, namespace)
            closed = [each for each in self._exits.values() if each.reason == CLIENT_CLOSED]
            for each in closed[:-_CLOSED_LISTED]:
                del self._exits[each.context]
        if changed and self._end is None:
            self.report_exits()

    def _stop(self, process: ContextProcess, error: OpmeshError, orderly: bool) -> None:
        child, words = process.child, None
        if orderly:
            answer = child.question(messages.Close(error_codec.to_proto(error)))
            if answer.wait(_EXIT_SECONDS):
                words = answer.value
                process.gone.fail(error)
                child.exited.wait(_EXIT_SECONDS)
        process.gone.fail(error)
        child.kill()
        self._resources.metrics.retire(child, words and words.metrics, crashed=False)
        child.exited.wait(_EXIT_SECONDS)
        if words is not None and self._end is None:
            self._resources.spawner.preload(words.modules)


def _belongs(context: common_pb2.Context, job: common_pb2.JobAttempt) -> bool:
    return (context.job.id, context.job.attempt) == (job.id, job.attempt)
