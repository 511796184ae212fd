"""Keeps a process up to date with the tasks of its cluster."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from opmesh_protos.v1 import (
    common_pb2,
    coordinator_pb2,
    coordinator_pb2_grpc,
    jobs_pb2_grpc,
    report_pb2,
)
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise, check_cancelled
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.knowledge import ENDED, Knowledge
from opmesh_runtime.membership.view import (
    EVERYTHING,
    ClusterView,
    Interest,
    Loss,
    TaskInfo,
    lost_error,
)
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.calls import ReconnectingStream, unary_call
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.options import LIVENESS_TIMEOUT
from opmesh_runtime.rpc.probe import speaks_http2, tls_mismatch

_log = logging.getLogger(__name__)

_PROBE_SECONDS = 2.0
_DIAGNOSIS_PAUSE = 5.0
_REPORT_SECONDS = 5.0
_REDIAL_PAUSE = 0.02


class Directory:
    """A process's channel to the coordinator, and the view of the cluster that it gets there.

    While the coordinator is away it keeps its last view, and never stops trying to reconnect.

    A client follows every task. A worker's processes follow only those that they `look_up`, and
    hear of the others only when they are lost, or a process of their own namespace ends there.

    Once it has a `focus`, each task in the view stands for that context's process on the worker.
    A crash of that process then looks like a task that was lost and has come back at once.
    The context of a submitted job sees no worker but that job's.
    """

    def __init__(
        self, address: str, credentials: Credentials, interest: Interest = EVERYTHING
    ) -> None:
        self.address = str(Address.parse(address))
        self.credentials = credentials
        #: The coordinator, as error messages name it.
        self.peer = f"the coordinator at {self.address}"
        #: Answers the coordinator's polls, on a thread of its own. Any thread may set it.
        self.reporter: Callable[[], report_pb2.EngineReport] | None = None
        #: Gives another process's `snapshot`, for a look-up while the coordinator is away.
        self.borrow: Callable[[], coordinator_pb2.WatchResponse | None] = lambda: None
        self._id = random_id()
        self._channel = open_channel(self.address, credentials)
        self.stub: Any = coordinator_pb2_grpc.CoordinatorStub(self._channel)
        self._watch: ReconnectingStream[coordinator_pb2.WatchResponse] = ReconnectingStream(
            "opmesh-directory", self.peer, self._open, self._receive, self._on_break
        )
        # Only the watch's thread writes these four, and any thread may read them.
        self.mutual_tls = False
        self.liveness_timeout = LIVENESS_TIMEOUT
        self._failure: OpmeshError | None = None  # Why there is no stream now.
        self._asked = interest  # That of the present stream.
        self._updating = threading.Lock()  # Guards changes of the two fields below.
        self._knowledge = Knowledge(interest)
        self._expected = 0  # The latest version of the server_def that a caller has had.
        self._closed: Promise[None] = Promise()
        self._lock = threading.Lock()  # Guards the fields below.
        self._next_change: Promise[None] = Promise()
        self._subscribers: dict[object, Callable[[TaskInfo, str], None]] = {}

    @property
    def view(self) -> ClusterView:
        """All that it knows, as of one moment."""
        return self._knowledge.view

    @property
    def tasks(self) -> Mapping[str, TaskInfo]:
        """The tasks that it follows, by full name, in order. Never changed, only replaced."""
        return self.view.tasks

    @functools.cached_property
    def jobs(self) -> Any:
        """A stub of the `Jobs` service."""
        return jobs_pb2_grpc.JobsStub(self._channel)

    @property
    def version(self) -> int:
        """The latest version of the server_def that it has heard of."""
        return max(self.view.version, self._expected)

    @property
    def latest_crash(self) -> int:
        """The incarnation of the last of the context's processes that has crashed, or 0."""
        return self._knowledge.latest_crash

    def knows(self, task: str) -> bool:
        """Whether `tasks` has it, if the cluster does."""
        return self._knowledge.known.covers([task])

    def was_lost(self, task: str) -> bool:
        """Whether a narrow watch has heard of a loss under that name. It may be back since."""
        return task in self._knowledge.lost_workers

    def follow(self, tasks: Collection[str] | None) -> None:
        """Has those tasks, or with None all, come into the view. It does not wait."""
        if not self._knowledge.wanted.covers(tasks):
            self._learn(self._knowledge.follow, tasks)

    def meet(self, peer: common_pb2.Endpoint) -> None:
        """Notes that it deals with that process, so that it is sure to hear of its loss."""
        self._learn(self._knowledge.meet, peer)

    def look_up(self, tasks: Collection[str] | None) -> None:
        """Like `follow`, but it waits. It raises if nobody can tell."""
        if self._knowledge.known.covers(tasks):
            return
        self.follow(tasks)
        vouched = self.refresh()
        if self.view.recovering and (tasks is None or not self.tasks.keys() >= set(tasks)):
            vouched = False  # Without a state file, it lists only those that have come back.
        if not vouched and (snapshot := self.borrow()) is not None:
            self._learn(self._knowledge.adopt, snapshot)
        if not self._knowledge.known.covers(tasks):
            raise UnavailableError(
                f"Cannot look up the cluster's tasks, since neither {self.peer} nor the client "
                "answers. Try again once one of them is back."
            )

    def snapshot(self) -> coordinator_pb2.WatchResponse:
        """What it knows, for another process to `apply` or to `borrow`."""
        with self._updating:
            return self._knowledge.snapshot()

    def is_lost(self, incarnation: int) -> bool:
        """Whether it is among the latest incarnations that are known to be lost."""
        return incarnation in self._knowledge.lost

    def has_lost(self, endpoint: common_pb2.Endpoint) -> bool:
        """Whether that process, or its worker, is known to be lost."""
        return (
            endpoint.incarnation in self._knowledge.lost
            or endpoint.supervisor in self._knowledge.lost
        )

    def focus(self, context: common_pb2.Context, crashes: Mapping[int, int] | None = None) -> None:
        """Sees the cluster as that context does. `crashes` counts any that the caller knows of."""
        self._learn(self._knowledge.focus, context, crashes or {})

    def note_crash(self, process: common_pb2.Endpoint, reason: str) -> None:
        """Takes word that one of the context's processes has died, which needs no coordinator."""
        if not self.is_lost(process.incarnation):
            self._learn(self._knowledge.note_crash, process, reason)

    def catch_up(self, version: int, filtered: bool, crash: int) -> None:
        """Makes sure of a view that has that crash and, if anyone can tell, that server_def.

        Another version says nothing new to a process that has no filters and uses no other task.
        """
        knowledge, behind = self._knowledge, self.version < version
        if crash and crash not in knowledge.lost and crash not in knowledge.rumours:
            if not self.refresh():
                with contextlib.suppress(UnavailableError):
                    self.look_up(None)
            self.note_crash(common_pb2.Endpoint(incarnation=crash), ENDED)
        elif behind:
            tasks = knowledge.wanted.tasks
            if filtered or self.view.device_filters or tasks is None or len(tasks) > 1:
                self.refresh()
        if behind:
            with self._updating:
                self._expected = max(self._expected, version)

    def subscribe(self, on_lost: Callable[[TaskInfo, str], None]) -> Callable[[], None]:
        """Calls back when a live incarnation dies, is replaced or is removed.

        That is a worker's incarnation, or that of any context's process: see `ends_with`. The
        callback gets its last live record and a clause that says why. It runs after the view has
        changed, and must not block. Returns the function that unsubscribes.
        """
        key = object()
        with self._lock:
            self._subscribers[key] = on_lost

        def unsubscribe() -> None:
            with self._lock:
                self._subscribers.pop(key, None)

        return unsubscribe

    def start(self) -> None:
        """Begins to connect, without waiting."""
        self._watch.start()

    def try_connect(self, timeout: float) -> bool:
        """Waits for one attempt to connect. False if nobody is there yet; raises for a refusal."""
        self.start()
        self._wait(lambda: bool(self.view.epoch or self._failure), timeout)
        if isinstance(self._failure, UnavailableError):
            diagnose(self.address, self.credentials)
        failure = self._failure
        if self.view.epoch:
            return True
        if isinstance(failure, UnimplementedError):
            raise not_a_coordinator(self.address)
        if isinstance(failure, UnauthenticatedError):
            raise UnauthenticatedError(f"Cannot join the cluster at {self.address}. {failure}")
        return False

    def wait_ready(self, timeout: float) -> None:
        """Waits for the first view, or raises as soon as it is clear that none will come."""
        deadline = time.monotonic() + timeout
        refusals = (UnauthenticatedError, UnimplementedError)

        def answered() -> bool:
            return bool(self.view.epoch) or isinstance(self._failure, refusals)

        while not self.try_connect(deadline - time.monotonic()):
            if self._closed.done or (left := deadline - time.monotonic()) <= 0:
                break
            self._wait(answered, min(left, _DIAGNOSIS_PAUSE))
        else:
            return
        self.check_open()
        _log.debug("The last attempt to connect gave: %s", self._failure)
        raise UnavailableError(
            f"Cannot reach {self.peer}: no answer in {timeout:g} s. "
            f"Check the address, and that opmesh-coordinator is running there."
        )

    def check_open(self) -> None:
        if self._closed.done:
            raise FailedPreconditionError(f"The connection to {self.peer} has been closed.")

    def refresh(self, timeout: float = 2.0) -> bool:
        """Catches up with the coordinator. False, with the view as it was, if that is away."""
        deadline = time.monotonic() + timeout
        request, tasks = (
            coordinator_pb2.GetRevisionRequest(watch=self._id),
            self._knowledge.wanted.tasks,
        )
        self.start()
        try:
            wanted = self.call(self.stub.GetRevision, request, timeout).revision
        except OpmeshError:
            check_cancelled()
            return False

        def caught_up() -> bool:
            covered, view = self._knowledge.watched.covers(tasks), self.view
            return covered and view.epoch == wanted.epoch and view.revision >= wanted.number

        return self._wait(caught_up, deadline - time.monotonic())

    def refresh_with_retry(self, timeout: float) -> bool:
        """Like `refresh`, but waits that long for a coordinator that is away."""
        backoff = Backoff(_REDIAL_PAUSE, timeout=timeout, stop=self._closed)
        return any(self.refresh(max(backoff.remaining, _REDIAL_PAUSE)) for _ in backoff)

    def wait_for(self, predicate: Callable[[Mapping[str, TaskInfo]], bool], timeout: float) -> bool:
        """Says whether `tasks` came to satisfy the predicate in time, and before `close`."""
        return self._wait(lambda: predicate(self.tasks), timeout)

    def call(self, method: Any, request: Any, timeout: float) -> Any:
        """Calls a unary method of `stub`, and raises only opmesh errors."""
        return unary_call(method, request, self.credentials, self.peer, timeout)

    def close(self) -> None:
        self._closed.resolve(None)
        self._watch.close()
        self._channel.close()
        self._wake()

    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                change, closed = self._next_change, self._closed.done
            if condition():
                return True
            if closed or not change.wait(deadline - time.monotonic()):
                return False

    def _wake(self) -> None:
        with self._lock:
            change, self._next_change = self._next_change, Promise()
        change.resolve(None)

    def _open(self) -> Any:
        self._asked, view = self._knowledge.wanted, self.view
        since = coordinator_pb2.Revision(epoch=view.epoch, number=view.revision)
        request = coordinator_pb2.WatchRequest(
            narrow=self._asked.to_proto(), id=self._id, since=since
        )
        # Otherwise its view may be its supervisor's, which hears of no exits and may be of any age.
        if self._knowledge.watched.context == self._asked.context:
            request.exits_since.CopyFrom(since)
        return self.stub.Watch(request, metadata=self.credentials.metadata)

    def _receive(self, update: coordinator_pb2.WatchResponse) -> None:
        self.mutual_tls, self._failure = update.mutual_tls, None
        self.liveness_timeout = update.liveness_timeout or LIVENESS_TIMEOUT
        self._learn(self._knowledge.receive, update, self._asked)
        if update.polls:
            threads.spawn(functools.partial(self._answer, list(update.polls)), "opmesh-report")
        if update.roll_call:
            threads.spawn(self.refresh, "opmesh-report")

    def apply(self, snapshot: coordinator_pb2.WatchResponse) -> None:
        """Starts from another process's `snapshot`, before the watch has."""
        self._learn(self._knowledge.merge, snapshot)

    def _learn(self, event: Callable[..., list[Loss]], *args: Any) -> None:
        with self._updating:
            wanted = self._knowledge.wanted
            losses = event(*args)
            outdated = self._knowledge.wanted != wanted
        if outdated:
            self._watch.reopen()
        with self._lock:
            subscribers = list(self._subscribers.values())
        for info, reason in losses:
            for on_lost in subscribers:
                try:
                    on_lost(info, reason)
                except Exception:
                    _log.exception("A subscriber failed on the loss of %s", info.name)
        self._wake()

    def _answer(self, polls: list[int]) -> None:
        if (reporter := self.reporter) is not None:
            with contextlib.suppress(OpmeshError):
                request = coordinator_pb2.ReportRequest(polls=polls, report=reporter())
                self.call(self.stub.Report, request, _REPORT_SECONDS)

    def _on_break(self, error: OpmeshError) -> bool:
        if self.view.epoch and type(error) is not type(self._failure):
            level = logging.WARNING if isinstance(error, UnauthenticatedError) else logging.INFO
            _log.log(level, "Lost %s, and will keep trying. %s", self.peer, error)
        self._failure = error
        self._wake()
        return True


def diagnose(address: str, credentials: Credentials) -> None:
    """Probes a coordinator that cannot be reached, and raises if waiting would not help."""
    target, peer = Address.parse(address), f"the coordinator at {address}"
    if (mismatch := tls_mismatch(target, credentials, peer, _PROBE_SECONDS)) is not None:
        raise mismatch
    if speaks_http2(target, credentials.tls, _PROBE_SECONDS) is False:
        raise not_a_coordinator(address)


def not_a_coordinator(address: str) -> UnavailableError:
    return UnavailableError(
        f"Something answers at {address}, but it is not an opmesh coordinator. "
        f"Use the address that opmesh-coordinator listens on, whose default port is 7470."
    )


def fenced(directory: Directory | None, caller: common_pb2.Endpoint) -> UnavailableError | None:
    """The error for a caller that was declared lost. Its client may first hear of the loss so."""
    if directory is None or not directory.has_lost(caller):
        return None
    return lost_error(caller.task, "the others have fenced it off")
