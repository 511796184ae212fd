"""Gives a scheduler's functions to free workers, in order, and deals with what becomes of them."""

from __future__ import annotations

import functools
import logging
import threading
import time
import weakref
from collections import deque
from typing import Any

from opmesh._functions.calls import Call
from opmesh._parameter_server.bundle import Bundle, living
from opmesh._parameter_server.jobs import Job
from opmesh._parameter_server.receipts import issuer_of
from opmesh._parameter_server.resources import PerWorker
from opmesh._parameter_server.worker import Outcome, Worker
from opmesh._session.ambient import current_executor
from opmesh._session.peer import Device
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.controller import TrainingController
from opmesh._training.controller.device_selector import JobSelector
from opmesh._training.controller.driver import STRIKES
from opmesh._training.controller.stalls import StallPolicy, stack_of
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    CancelledError,
    DeadlineExceededError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise

_log = logging.getLogger("opmesh")

# How soon a new worker is noticed, in seconds.
_LOOK_SECONDS = 0.1
_NOT_BEGUN = "  It has not begun, because its worker does not answer."


class Dispatcher:
    """Each job in flight has a thread. One more watches for new workers, and for stalls."""

    def __init__(
        self, controller: TrainingController, bundles: weakref.WeakValueDictionary[int, Bundle]
    ) -> None:
        self.id = random_id()
        self._controller, self._client, self._bundles = controller, controller.client, bundles
        self._selector = JobSelector(
            controller.client, "worker", True, 1, controller.selector.patience
        )
        self._issuer = issuer_of(controller.client.context)
        self._lock = threading.RLock()  # Guards the fields below, the jobs and the workers.
        self._stalls = StallPolicy()
        self._queue: deque[Job] = deque()
        self._workers: dict[Device, Worker] = {}  # The one that has been free longest is first.
        self._resources: weakref.WeakValueDictionary[int, PerWorker[Any]] = (
            weakref.WeakValueDictionary()
        )
        self._failure: Job | None = None  # Until it is reported.
        self._faulty: set[int] = set()  # Resources whose failure is not to be reported again.
        self._era = 0
        self._idle: Promise[None] | None = None  # Set while anything is queued or in flight.
        self._watching = False
        self._deserted_since: float | None = None

    @property
    def idle(self) -> bool:
        with self._lock:
            return self._idle is None

    def submit(self, arguments: RunArguments) -> Job:
        job = Job(arguments, self._withdraw)
        with self._lock:
            self.raise_failure()
            self._queue.append(job)
            current_executor()._cover(self)
            self._advance()
        return job

    def add_resource(self, resource: PerWorker[Any]) -> None:
        with self._lock:
            self._resources[resource._id] = resource
            current_executor()._cover(self)
            self._advance()

    def drain(self) -> None:
        try:
            while (idle := self._idle) is not None:
                idle.wait()
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def interrupt(self) -> None:
        """Ctrl-C has ended a wait, so nothing is left to hold up the next."""
        with self._lock:
            jobs = [*self._queue, *(w.job for w in self._workers.values() if w.job)]
            self._queue.clear()
            for job in jobs:
                job.cancel(CancelledError(f"{job.name} was cancelled by Ctrl-C."))
            self._advance()

    def settle(self) -> BaseException | None:
        self.drain()
        with self._lock:
            # It is still left to the scheduler's own next call, as if the future had not been read.
            if self._failure is None or self._failure.read_out or self._client.closed:
                return None
            return self._report()

    def raise_failure(self) -> None:
        with self._lock:
            if self._failure is not None:
                raise self._report()

    def _report(self) -> BaseException:
        failure, self._failure = self._failure, None
        assert failure is not None
        self._note_state()
        return failure.exception()

    def _withdraw(self, job: Job) -> None:
        with self._lock:
            if job in self._queue:
                self._queue.remove(job)
            self._advance()

    # The rest is called under the lock, but for the threads' own functions.

    def _advance(self) -> None:
        if (closed := self._client._closing.error) is not None:
            self._drop_queue(closed)
        else:
            self._enlist()
            for worker in [w for w in self._workers.values() if w.job is None and w.available]:
                self._employ(worker)
            self._wait_for_workers()
            if not self._watching and self._needs_watching():
                self._watching = True
                threads.spawn(self._watch, "opmesh-scheduler")
        self._note_state()

    def _busy(self) -> bool:
        return bool(self._queue) or any(worker.job for worker in self._workers.values())

    def _needs_watching(self) -> bool:
        return self._busy() or bool(self._resources)

    def _note_state(self) -> None:
        busy = self._busy()
        if busy or self._failure is not None:
            self._client.backlogs.add(self)
        else:
            self._client.backlogs.discard(self)
        if busy:
            self._idle = self._idle or Promise()
        elif (idle := self._idle) is not None:
            self._idle = None
            idle.resolve(None)

    def _enlist(self) -> None:
        lost = [d for d, w in self._workers.items() if not w.available and w.job is None]
        for device in lost:
            del self._workers[device]
        if lost or not self._workers or self._selector.changed():
            offered = self._selector.devices()
            known = {d: w for d, w in self._workers.items() if d in offered or w.job}
            self._workers = {
                d: Worker(d, self.id, self._controller) for d in offered if d not in known
            }
            self._workers |= known

    def _employ(self, worker: Worker) -> None:
        """It makes its resources before it takes a function."""
        resources = dict(self._resources)
        worker.resources &= resources.keys()
        if lacking := [each for key, each in resources.items() if key not in worker.resources]:
            worker.resources.add(lacking[0]._id)
            job = Job(lacking[0]._arguments(worker.device), self._withdraw, lacking[0]._id)
        elif self._queue and self._queue[0].ready:
            job = self._queue.popleft()
        else:
            return
        if (arguments := job.arguments) is not None:
            worker.job, job.era = job, self._era
            first, job.ticket = job.ticket is None, self._issuer.issue(worker, job.ticket)
            if first:
                retire = functools.partial(self._issuer.retire, job.ticket)
                job.settled.on_done(lambda _: retire())
            alive = {*(bundle.id for bundle in living(self._bundles)), *resources}
            hold = worker.device.peer.link.drain.hold()
            work = functools.partial(self._work, worker, job, arguments, alive, hold)
            threads.spawn(work, "opmesh-scheduled")

    def _work(
        self,
        worker: Worker,
        job: Job,
        arguments: RunArguments,
        alive: set[int],
        hold: Promise[None],
    ) -> None:
        outcome = worker.attempt(job, arguments, alive)
        hold.resolve(None)
        with self._lock:
            worker.job = None
            self._workers[worker.device] = self._workers.pop(worker.device)
            self._conclude(worker, job, outcome)
            self._advance()

    def _conclude(self, worker: Worker, job: Job, outcome: Outcome) -> None:
        running, job.running, job.stall = job.running, None, None
        if not isinstance(outcome, OpmeshError):
            assert running is not None
            self._stalls.finished(job.name, time.monotonic() - running[1])
            job.arguments = None
            job.settled.resolve(outcome)
        elif job.token.error is not None:
            self._fail(job, job.token.error)
        elif not worker.lost or self._client.closed:
            self._fail(job, outcome)
        elif job.resource is None and not job.settled.done:
            task = worker.device.peer.link.peer.task
            planned = worker.device.peer.leaving
            job.strikes += not planned
            job.again = "departure" if planned else "loss"
            if job.era != self._era:
                job.fail(_cancelled(job))
            elif job.strikes >= STRIKES:
                self._fail(job, _too_many_losses(job, task))
            else:
                fate = "left before it was done" if planned else "was lost"
                _log.warning("%s %s, so %s will run again.", short_task(task), fate, job.name)
                self._queue.appendleft(job)

    def _fail(self, job: Job, error: OpmeshError) -> None:
        """Jobs that were in flight together fail together, so only the first is reported."""
        if job.fail(error) and job.era == self._era and job.resource not in self._faulty:
            if job.resource is not None:
                self._faulty.add(job.resource)
            self._era += 1
            self._failure = self._failure or job
            self._drop_queue(None)

    def _drop_queue(self, error: OpmeshError | None) -> None:
        while self._queue:
            job = self._queue.popleft()
            job.fail(error_codec.fresh(error) if error else _cancelled(job))

    def _wait_for_workers(self) -> None:
        patience = self._selector.patience
        if self._workers or not self._queue:
            self._deserted_since = None
        elif self._deserted_since is None:
            self._deserted_since = time.monotonic()
            _log.warning("The scheduler has no worker, and waits up to %g s for one.", patience)
        elif time.monotonic() > self._deserted_since + patience:
            job = self._queue.popleft()
            job.era, self._deserted_since = self._era, None
            message = f"No worker came in {patience:g} s. Start one, and schedule {job.name} again."
            self._fail(job, UnavailableError(message))

    def _watch(self) -> None:
        while True:
            self._client._closing.wait(_LOOK_SECONDS)
            with self._lock:
                self._advance()
                if self._client.closed or not self._needs_watching():
                    self._watching = False
                    return
                for worker in self._workers.values():
                    if worker.job is not None:
                        self._look_for_stall(worker.job, worker.device)

    def _look_for_stall(self, job: Job, device: Device) -> None:
        if job.running is None or job.stall == "ended":
            return
        (call, since), timeout = job.running, self._controller.selector.timeout
        seconds = time.monotonic() - since
        if seconds >= timeout:
            job.stall, work = "ended", functools.partial(_time_out, job, device, call, timeout)
        elif job.stall is None and seconds >= self._stalls.threshold(job.name):
            job.stall, work = "reported", functools.partial(_report, job, device, call, seconds)
        else:
            return
        threads.spawn(work, "opmesh-scheduled-stall")


def _report(job: Job, device: Device, call: Call | None, seconds: float) -> None:
    stack = _NOT_BEGUN if call is None else stack_of(call)
    if not job.settled.done:
        text = "%s has been running on %s for %.0f s. It is at:\n%s"
        _log.warning(text, job.name, device.name, seconds, stack)


def _time_out(job: Job, device: Device, call: Call | None, timeout: float) -> None:
    job.token.cancel(
        DeadlineExceededError(
            f"{job.name} on {device.name} did not finish in {timeout:g} s, and was cancelled. If "
            "it only needs longer, raise the strategy's `timeout`. It was at:\n"
            f"{_NOT_BEGUN if call is None else stack_of(call)}"
        )
    )


def _cancelled(job: Job) -> CancelledError:
    return CancelledError(
        f"{job.name} was cancelled, because another scheduled function had failed. "
        "Schedule it again."
    )


def _too_many_losses(job: Job, task: str) -> UnavailableError:
    return UnavailableError(
        f"{job.name} was in flight at {job.strikes} losses in a row, so it is not tried again: it "
        "may be what kills the workers, as by running out of memory.",
        task,
    )
