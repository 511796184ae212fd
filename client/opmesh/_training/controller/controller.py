"""The way into a strategy's replicas: it takes runs from any thread, and reports their failures."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opmesh._session import client
from opmesh._session.ambient import current_client, current_executor
from opmesh._session.peer import PeerDevice
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.device_selector import DeviceSelector
from opmesh._training.controller.dispatch import Pending
from opmesh._training.controller.driver import LOOK_SECONDS, Driver
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.controller.run import Run
from opmesh._training.controller.squad import Squad
from opmesh._training.protocol.failures import Halt
from opmesh._training.protocol.run_log import RunLog
from opmesh._training.replica import drift, service
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError, UnavailableError

_LISTED = 4


class TrainingController:
    """It has no thread: whoever waits for a run also recovers from what stopped it.

    Only a worker that is leaving cannot wait for that, and has `see_off` called for it.
    """

    def __init__(self, selector: DeviceSelector) -> None:
        self.client, self.selector = current_client(), selector
        #: The keys of objects whose handles have been dropped. Finalizers append to it.
        self.dropped: deque[int] = deque()
        self._lock = threading.RLock()  # Guards the fields below.
        self._squad = Squad(selector, functools.partial(_see_off, weakref.ref(self)))
        self.id = self._squad.id
        self._log = RunLog(selector.steps_per_run)
        self._driver = Driver(self._squad, self._log)
        self._doom: common_pb2.Error | None = None

    @property
    def doomed(self) -> bool:
        """Whether it can never run again."""
        return self._doom is not None

    def whereabouts(self) -> str:
        """For a `repr`. It takes no lock, since the holder may be waiting for a run."""
        devices = list(self._squad.devices)
        names = [short_task(device.name) for device in devices if not device.peer.fate]
        count = len(devices if self.client.closed else names)
        text = f"on {count} replica{'' if count == 1 else 's'}"
        if self.client.closed:
            return f"{text}, closed"
        listed = ", ".join(names[:_LISTED] + ["..."] * (count > _LISTED))
        return f"{text} ({listed})" if names else text

    def places(self) -> ReplicaLayout:
        """Where the next run would go."""
        with self._working():
            self._driver.follow_selector()
            self._driver.form(quorum=False)
            return self._driver.places()

    def muster(self) -> None:
        """Waits until there are enough replicas."""
        with self._working():
            self._driver.form(quorum=True)

    def submit(self, arguments: RunArguments, timed: bool = False) -> Run:
        """A run of the user's own function is `timed`."""
        for argument in arguments.per_replica:
            argument._await()
        for manager in arguments.managers:
            manager.add(_Notice(weakref.ref(self), manager.key))
        run = Run(arguments, timed)
        with self._working():
            if not self._log.has_room(run):
                self._let_it_shrink()
            while (head := self._log.head()) and (head.answered or not self._log.has_room(run)):
                if head.held:
                    self._driver.release()
                self._driver.advance()
            self._driver.follow_selector()
            if self._log.failure is None:
                self._driver.form(quorum=True)  # It may find one.
            if self._log.failure is not None:
                self._log.skip(run)
                return run
            self._log.prepare(run, self.selector.forgettable(self.dropped))
            run.orders = arguments.orders(self.id, run.number, self._driver.places(), run.forget)
            self.client.pending_work.add(self)
            current_executor()._include(self)
            self._log.append(run)
            self._driver.take(run)
        return run

    def wait(self, run: Run) -> None:
        """Raises if it has failed, or was skipped."""
        with self._working(doomed_too=run.over):
            self._driver.release()
            while not run.over:
                self._driver.advance()
            if run.failure is not None:
                raise (
                    self._log.report()
                    if run.failure is self._log.failure
                    else run.failure.exception()
                )

    def drain(self) -> None:
        with self._working(doomed_too=True):
            self._driver.drain()

    def settle(self) -> BaseException | None:
        """Waits for every run. If one has failed unreported, the result is the report."""
        if self.client.closed:  # An executor outlives it, and may be waiting for the next one.
            return None
        try:
            with self._working(doomed_too=True):
                self._driver.drain()
                return None if self._log.failure is None else self._log.report()
        except OpmeshError as error:
            return None if self.client.closed else error

    def tend(self, drain: bool = False) -> None:
        """Reconfigures if that is due, since other clients may wait for it. Reports nothing."""
        with self._lock:
            try:
                while not self._doom and (head := self._log.head()) and (drain or head.answered):
                    self._driver.advance()
                if not self._doom:
                    self._driver.form(quorum=False)
            except Halt as halt:
                self._halt(halt)

    def see_off(self) -> None:
        """Reconfigures without the replicas that are leaving. It reports nothing."""
        # The lock's holder may have done so, and now wait for the very worker that replaces one.
        while not self._lock.acquire(timeout=LOOK_SECONDS):
            if not self._squad.leavers():
                return
        try:
            while not (self._doom or self.client.closed) and self._squad.leavers():
                self._driver.part()
        except Halt as halt:
            self._halt(halt)
        finally:
            self._lock.release()

    def ask(
        self,
        function: Callable[..., Any],
        *args: Any,
        everywhere: bool = False,
        take: Callable[[Any], Any] = lambda answer: answer,
    ) -> list[Any]:
        """Once all runs are done, calls a function that changes nothing: on one replica, or each.

        Returns `take` of each result. If a replica is lost before that is done, it starts again.
        """
        with self._working():
            while True:
                self._driver.drain()
                if self._log.failure is not None:
                    raise self._log.report()
                self._driver.restore()
                if self._log.failure is not None:
                    raise self._log.report()
                devices = self._squad.devices[: None if everywhere else 1]
                answers = self._squad.ask(function, devices, [args] * len(devices))
                errors = [answer for answer in answers if isinstance(answer, common_pb2.Error)]
                try:
                    if errors:
                        raise client.exception_for(errors)
                    return list(map(take, answers))
                except UnavailableError:
                    if not self._squad.losses():
                        raise

    def check_alike(self, handles: Sequence[Any]) -> None:
        """Before one replica's objects are taken for those of all. Raises if they differ."""
        if self.places().total == 1:
            return
        for rough in (False, True):
            own = self.ask(service.digests, self.id, list(handles), rough, everywhere=True)
            if not drift.differing(own):
                return
        if (error := drift.compare(own, self._squad.names)) is not None:
            raise error

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other threads from queuing runs."""
        return self._lock

    def replicas(self) -> list[PeerDevice]:
        """As of the last reconfiguration, so some may be lost."""
        with self._lock:
            return list(self._squad.devices)

    @contextlib.contextmanager
    def _working(self, doomed_too: bool = False) -> Iterator[None]:
        with self._lock:
            if self._doom is not None and not doomed_too:
                raise client.exception_for([self._doom])
            # A closed context ends every link, which would pass for the loss of the workers.
            closed = self.client.context.token.error
            if isinstance(closed, FailedPreconditionError) and not doomed_too:
                raise error_codec.fresh(closed)
            try:
                yield
            except Halt as halt:
                self._halt(halt)
                raise self._log.report() from None
            except KeyboardInterrupt:
                for run in self._log:
                    run.given_up = True
                raise
            finally:
                if self._log.failure is None and self._log.head() is None:
                    self.client.pending_work.discard(self)

    def _let_it_shrink(self) -> None:
        """So that runs are issued in bursts, which costs far less than one after each answer."""
        pending = [run for run in self._log if not run.over]
        for call in pending[len(pending) // 4].calls[:1] if pending else ():
            if isinstance(call, Pending):
                call.settled.wait(LOOK_SECONDS)

    def _halt(self, halt: Halt) -> None:
        self._doom = halt.error if halt.for_good else None
        self._log.fail(self._log.head(), halt.error)


@dataclasses.dataclass(frozen=True)
class _Notice:
    """Tells the replicas of a cancellation. Equal ones are one callback for all its runs."""

    controller: weakref.ref[TrainingController]
    manager: int

    def __call__(self, error: OpmeshError) -> None:
        if (controller := self.controller()) is not None:
            controller._squad.interrupter.cancel(self.manager)


def _see_off(reference: weakref.ref[TrainingController]) -> None:
    if (controller := reference()) is not None:
        controller.see_off()
