"""Keeps every live worker supplied with a client's project."""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping

from opmesh._projects.progress import SLOW_SECONDS, ByteProgress
from opmesh._projects.project import ProjectSource
from opmesh._projects.upload import WorkerUpload
from opmesh._session.client import Client
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import LOCAL_TASK, short_task
from opmesh_runtime.base.errors import CancelledError, InternalError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import (
    WAIT_SLICE,
    CancelToken,
    Promise,
    check_cancelled,
    current_token,
)
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import TaskInfo
from opmesh_runtime.transport import versions

_log = logging.getLogger("opmesh")

# How long a worker may be out of reach before that counts as a failure. The coordinator would have
# declared a dead one lost by then.
_PATIENCE_SECONDS = 20.0
# After a failure, the pause before the next attempt doubles within these bounds.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 300.0
_NOTICE_SECONDS = 30.0
_CLOSE_SECONDS = 30.0

#: Takes a task and its folder of outputs, and says in words where the user finds them.
OutputLocator = Callable[[TaskInfo, str], str]


class _Worker:
    """One incarnation. Its thread writes the fields, and any thread may read them."""

    def __init__(self, task: TaskInfo) -> None:
        self.task = task
        self.token = CancelToken()
        self.prepared = False
        #: Why the latest attempt failed.
        self.error: OpmeshError | None = None
        #: As `WorkerUpload.close_context` gives it.
        self.outputs: Promise[str | None] = Promise()


class Preparer:
    """Prepares each worker that is or comes alive, on a thread that lasts as long as both do.

    Attributes:
        locate: The owner of a cluster whose disks will not last sets this.
    """

    def __init__(
        self, source: ProjectSource, directory: Directory, context: common_pb2.Context
    ) -> None:
        self.source, self._directory, self._context = source, directory, context
        self.locate: OutputLocator = lambda task, path: f"{path} on {short_task(task.name)}"
        self._progress = ByteProgress("Sending the project")
        #: Failures are logged once this is set. Until then, `connect` raises them.
        self.connected = False
        self._token = CancelToken()
        self._lock = threading.Lock()  # Guards the fields below.
        self._workers: dict[int, _Worker] = {}  # By incarnation. It is replaced whole.
        self._next_notice = 0.0
        #: Grows whenever a worker has been prepared.
        self.revision = 0

    @staticmethod
    def start_for(client: Client, source: ProjectSource, earlier: Preparer | None = None) -> None:
        """Does nothing for an empty project. The client has just joined its cluster."""
        if not source.is_empty and client.engine.directory is not None:
            preparer = Preparer(source, client.engine.directory, client.context.description)
            if earlier is not None:
                preparer.locate, preparer.connected = earlier.locate, True
            client.project = preparer
            threads.spawn(preparer._watch, "opmesh-project")

    def is_prepared(self, task: str) -> bool:
        info = self._directory.tasks.get(task)
        worker = None if info is None else self._workers.get(info.supervisor)
        return worker is not None and worker.prepared

    def wait(self, tasks: Callable[[], Collection[str]], count: int | None = None) -> None:
        """Until those of the tasks that live are prepared, or `count` of them.

        Raises the failure of one that would be needed for that.
        """
        for _ in Backoff(0.002, WAIT_SLICE):
            self._progress.advance(0)  # An upload may be slow before its first part has come.
            names = set(tasks())
            workers = [each for each in self._update().values() if each.task.name in names]
            needed = len(workers) if count is None else min(count, len(workers))
            if sum(each.prepared for each in workers) >= needed:
                return
            errors = [each.error for each in workers if each.error and not each.prepared]
            if len(workers) - len(errors) < needed:
                raise error_codec.fresh(errors[0])

    def close(self, keep_source: bool = False) -> None:
        """Ends the context on the workers, and says where they keep what functions wrote."""
        with self._lock:
            self._token.cancel(CancelledError("The connection has been closed."))
            workers, self._workers = list(self._workers.values()), {}
        for worker in workers:
            worker.token.cancel(CancelledError("The connection has been closed."))
        if not keep_source:
            self.source.snapshot.close()
        if self.source.manifest.HasField("working_dir"):
            self._report_outputs([worker for worker in workers if worker.prepared])

    def _report_outputs(self, workers: list[_Worker]) -> None:
        start, places, silent = time.monotonic(), [], []
        if not all(each.outputs.wait(start + 5 - time.monotonic()) for each in workers):
            _log.warning("Waiting for the workers to put away the files that functions wrote.")
        for worker in workers:
            worker.outputs.wait(start + _CLOSE_SECONDS - time.monotonic())
            if path := worker.outputs.value:
                places.append(self.locate(worker.task, path))
            elif path is None and not self._directory.is_lost(worker.task.supervisor):
                silent.append(short_task(worker.task.name))
        if places:
            _log.warning("Files that functions wrote are kept in:\n  %s", "\n  ".join(places))
        if silent:
            _log.warning(
                "%s did not say whether functions wrote files. Any are kept under `outputs` in the "
                "worker's --cache-dir.",
                ", ".join(silent),
            )

    def _watch(self) -> None:
        current_token.set(self._token)
        try:
            while True:
                seen = self._directory.tasks
                self._update()
                if not self._directory.wait_for(functools.partial(_differs, seen), math.inf):
                    return
        except CancelledError:
            return

    def _update(self) -> Mapping[int, _Worker]:
        """Starts on new incarnations, and gives up those that are gone."""
        with self._lock:
            if self._token.error is not None:
                return {}
            before = self._workers
            now = self._workers = {
                task.supervisor: before.get(task.supervisor) or _Worker(task)
                for task in self._directory.tasks.values()
                if task.alive and not versions.mismatch_error(LOCAL_TASK, task.name, task.versions)
            }
        for incarnation in before.keys() - now.keys():
            before[incarnation].token.cancel(CancelledError("The worker is gone."))
        for incarnation in now.keys() - before.keys():
            threads.spawn(functools.partial(self._serve, now[incarnation]), "opmesh-project")
        return now

    def _serve(self, worker: _Worker) -> None:
        """It waits for the end itself, since Python 3.12 starts no thread at exit."""
        current_token.set(worker.token)
        ended = threading.Event()
        worker.token.add(lambda _: ended.set())
        try:
            with WorkerUpload(self._directory, worker.task, self._context) as upload:
                self._prepare(worker, upload)
                if self.source.manifest.HasField("working_dir"):
                    ended.wait()
                    if self._token.error is not None:
                        worker.outputs.resolve(upload.close_context(_CLOSE_SECONDS))
        except Exception as cause:
            if worker.token.error is None:
                worker.error = InternalError(f"Preparing {worker.task.name} failed: {cause!r}")
                raise
        finally:
            worker.outputs.resolve(None)

    def _prepare(self, worker: _Worker, upload: WorkerUpload) -> None:
        name = short_task(worker.task.name)
        patience = Backoff(0.05, 1.0, timeout=_PATIENCE_SECONDS)
        for _ in Backoff(_FIRST_PAUSE, _LONGEST_PAUSE):
            if (cause := self._attempt(upload, name, patience)) is None:
                with self._lock:
                    worker.prepared = True
                    self.revision += 1
                return
            error = type(cause)(f"{name} cannot take this client's project. {cause.message}")
            repeated, worker.error = worker.error is not None, error
            if not repeated and self.connected:
                _log.warning("%s\nIt gets no work meanwhile, and will be tried again.", error)

    def _attempt(self, upload: WorkerUpload, name: str, patience: Backoff) -> OpmeshError | None:
        """Tries again while the worker is out of reach. Gives the failure, if there is one."""
        while True:
            start = time.monotonic()
            try:
                upload.prepare(
                    self.source, self._progress, functools.partial(self._notice, name, start)
                )
                return None
            except OpmeshError as error:
                check_cancelled()
                if time.monotonic() > start + _PATIENCE_SECONDS:  # It was in reach for long.
                    patience.reset(_PATIENCE_SECONDS)
                if not isinstance(error, UnavailableError | CancelledError) or not patience.wait():
                    return error

    def _notice(self, task: str, start: float, line: str) -> None:
        now = time.monotonic()
        with self._lock:
            if now < start + 2 * SLOW_SECONDS or now < self._next_notice:
                return
            self._next_notice = now + _NOTICE_SECONDS
        _log.warning("%s is installing the `pip` list. %s", task, line[:200])


def preparer_of(client: Client) -> Preparer | None:
    return client.project if isinstance(client.project, Preparer) else None


def source_of(client: Client) -> ProjectSource:
    return preparer.source if (preparer := preparer_of(client)) else ProjectSource()


def wait_until_prepared(client: Client, raising: bool = True) -> None:
    """Until every live worker has the client's project, or one has failed."""
    if (preparer := preparer_of(client)) is not None:
        try:
            preparer.wait(client.tasks)
        except OpmeshError:
            check_cancelled()
            if raising:
                raise
        preparer.connected = True


def _differs(seen: Mapping[str, TaskInfo], tasks: Mapping[str, TaskInfo]) -> bool:
    return tasks is not seen
