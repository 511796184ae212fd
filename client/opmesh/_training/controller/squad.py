"""The replicas that a client drives: making them, calling them, and reconfiguration them."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opmesh._functions.reference import Ref
from opmesh._functions.serialized import SerializedFunction
from opmesh._session.ambient import executor_scope
from opmesh._session.executor import Executor
from opmesh._session.peer import PeerDevice
from opmesh._tensor import scope
from opmesh._training.controller.calls import ReplicaCall, abandon, answer_of, shipment_of
from opmesh._training.controller.device_selector import DeviceSelector
from opmesh._training.controller.interrupter import Interrupter
from opmesh._training.protocol.exclusions import Exclusions, worst_connected
from opmesh._training.protocol.failures import UNAVAILABLE, Halt, collective_errors, root_cause
from opmesh._training.replica import service
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import without_advice
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.engine.metrics import RecoveryCause

_log = logging.getLogger("opmesh")

# How often in a row the same replicas may fail to reconfigure before some are left out.
_ATTEMPTS = 3
# How long the coordinator gets to say who is lost, before it counts as away.
_NEWS_SECONDS = 2.0
# How much later than the client the workers may find that it is back.
_RECONNECT_SECONDS = 10.0


class Squad:
    """The calls of one reconfiguration stop together when any one fails."""

    def __init__(self, selector: DeviceSelector, see_off: Callable[[], object]) -> None:
        """A replica's worker that is about to go stays until `see_off` has returned."""
        self._see_off = see_off
        self.id = selector.controller_id()
        self.selector = selector
        #: By rank, as of the last reconfiguration.
        self.devices: list[PeerDevice] = []
        #: The task of the latest replica that was lost.
        self.last_lost: str | None = None
        #: That of the last reconfiguration.
        self.interrupter = Interrupter(self.id, 0, ())
        self._replicas: dict[PeerDevice, Ref[Any]] = {}
        self._novices: list[PeerDevice] = []  # The replicas that have yet to get the state.
        self._exclusions = Exclusions[PeerDevice]()
        self._offered: list[PeerDevice] = selector.devices()
        self._founded = False
        self._executor = Executor()

    @property
    def names(self) -> list[str]:
        return [device.name for device in self.devices]

    def losses(self) -> list[OpmeshError]:
        """Of the replicas that are gone, or are about to go."""
        return [error for d in self._replicas if (error := d.peer.parting) is not None]

    def leavers(self) -> list[PeerDevice]:
        """The replicas that are going, or have gone, in order. It needs no lock."""
        return [device for device in list(self._replicas) if device.peer.leaving]

    def trouble(self) -> RecoveryCause | None:
        """What has become of the replicas since they last reconfigured, if anything."""
        if any(d.peer.link.error and not d.peer.leaving for d in self._replicas):
            return "loss"
        return "departure" if self.leavers() else None

    def newcomers(self) -> list[PeerDevice]:
        if self._founded and not self.selector.elastic:
            return []
        if self.selector.changed():
            self._offered = self.selector.devices()
        unknown = (d for d in self._offered if d not in self._replicas and d.peer.parting is None)
        return [device for device in unknown if self._exclusions.admits(device, time.monotonic())]

    def prepare(
        self, shipment: SerializedFunction, devices: Sequence[PeerDevice], each: Iterable[Any]
    ) -> list[ReplicaCall | common_pb2.Error]:
        """For each device a call with its own arguments, not yet sent, or why there is none."""
        calls: list[ReplicaCall | common_pb2.Error] = []
        with scope.entered(None):
            for device, args in zip(devices, each, strict=True):
                try:
                    calls.append(ReplicaCall(shipment, args, {}, device))
                except OpmeshError as error:
                    calls.append(error_codec.to_proto(error))
        return calls

    def send(self, calls: Iterable[ReplicaCall | common_pb2.Error], number: int | None) -> None:
        """Queues them. If they meet, as the run with that `number`, a failure stops them all."""
        stop = _nothing if number is None else functools.partial(self.interrupter.stop, number)
        try:
            with scope.entered(None), executor_scope(self._executor):
                for call in calls:
                    if isinstance(call, common_pb2.Error):
                        stop()
                        continue
                    call.settled.on_done(lambda settled: stop() if settled.error else None)
                    try:
                        call.submit()
                    except OpmeshError as error:
                        call.cancel(error_codec.fresh(error))
        except BaseException:  # Such as Ctrl-C. Those that were called would wait in vain.
            stop()
            raise

    def ask(
        self,
        entry: Callable[..., Any],
        devices: Sequence[PeerDevice],
        each: Iterable[Any],
        number: int | None = None,
    ) -> list[Any]:
        """Calls it on those devices, and waits for each one's result or `Error`."""
        calls = self.prepare(shipment_of(entry), devices, each)
        try:
            self.send(calls, number)
            return list(map(answer_of, calls))
        except KeyboardInterrupt:
            for call in calls:
                abandon(call)
            raise

    def reconfigure(self, wanted: int, cause: RecoveryCause | None) -> int:
        """Drops the lost, takes in newcomers, and returns the point that all are then at.

        Leavers are dropped only after they have met the others, who may have no state but theirs.
        """
        if leavers := self.leavers():
            self.selector.catch_up()
        # A count that a leaver made would never be scraped.
        point = self._meet(
            wanted, [] if self.selector.elastic else leavers, None if leavers else cause
        )
        cause = cause if leavers else None
        while leavers := self.leavers():
            point, cause = self._meet(point, leavers, cause or "departure"), None
        return point

    def _meet(self, wanted: int, dismissed: list[PeerDevice], cause: RecoveryCause | None) -> int:
        attempts, deadline, excused = 0, time.monotonic() + self.selector.patience, 0.0
        cuts: set[frozenset[str]] = set()  # Pairs of tasks, of which one has missed the other.
        while True:
            self._recruit(wanted, dismissed)
            if not self.devices:
                return wanted
            assignments = self.selector.assignments(self.names)
            self.interrupter = Interrupter(self.id, assignments[0].key, self.devices)
            each = [(self.id, assignment, wanted, cause) for assignment in assignments]
            given = self.ask(service.reconfigure, self.devices, each, number=0)
            answers = dict(zip(self.devices, given, strict=True))
            errors = {d: a for d, a in answers.items() if isinstance(a, common_pb2.Error)}
            if not errors:
                point: int | None = answers[self.devices[0]]
                if point is None:
                    raise Halt(_no_state(self.last_lost), for_good=True)
                self._novices.clear()
                self._exclusions.forgive(self.devices)
                return point
            # The replicas may have heard of a loss first.
            in_touch = self._any_lost() or self._hear_coordinator()
            if self._any_lost():
                continue
            if culprits := [d for d, error in errors.items() if error.code != UNAVAILABLE]:
                novices = [device for device in culprits if device in self._novices]
                self._do_without(novices or self._novices, errors[culprits[0]])
                continue
            error = root_cause(errors.values())
            if not self.selector.elastic:
                raise self.loss_for_good([error])
            if not in_touch:
                excused = time.monotonic() + _RECONNECT_SECONDS
            if time.monotonic() < min(excused, deadline):
                continue  # No group forms without the coordinator.
            cuts |= {frozenset((_task(d), e.task)) for d, e in errors.items() if e.task}
            if (attempts := attempts + 1) >= _ATTEMPTS:
                self._do_without(self._cut_off(cuts) if in_touch else (), error)
                attempts = 0

    def _hear_coordinator(self) -> bool:
        directory = self.devices[0].peer.client.engine.directory
        return directory is None or directory.refresh_with_retry(_NEWS_SECONDS)

    def _any_lost(self) -> bool:
        return any(device.peer.link.error for device in self.devices)

    def _cut_off(self, cuts: set[frozenset[str]]) -> list[PeerDevice]:
        """Those to leave out, so that the rest may reach each other. Some state must stay."""
        holders = [device for device in self.devices if device not in self._novices]
        keepers = {_task(d) for d in [d for d in holders if not d.peer.leaving] or holders}
        tasks = map(_task, [*holders, *self._novices, *self.leavers()])  # The least needed last.
        task = worst_connected([task for task in tasks if keepers - {task}], cuts)
        return [device for device in self.devices if _task(device) == task] or self._novices

    def _do_without(self, devices: Sequence[PeerDevice], error: common_pb2.Error) -> None:
        """Raises the error instead, if that would be nobody or everybody."""
        if len(devices) in (0, len(self.devices)):
            raise Halt(error)
        for device in list(devices):
            self._exclude(device, error)

    def loss_for_good(self, answers: Sequence[Any]) -> Halt:
        errors = [*map(error_codec.to_proto, self.losses()), *collective_errors(answers)]
        errors += [answer for answer in answers if isinstance(answer, common_pb2.Error)]
        error = common_pb2.Error()
        error.CopyFrom(root_cause(errors))
        if error.code == UNAVAILABLE:
            why = (
                "Every replica is lost" if self.selector.elastic else "This strategy is not elastic"
            )
            usual = f"{why}, so it cannot go on: make a new one, and restore a checkpoint."
            error.message = f"{self.selector.loss or usual} {without_advice(error.message)}"
        return Halt(error, for_good=True)

    def _recruit(self, wanted: int, dismissed: list[PeerDevice]) -> None:
        lost = [d for d in self._replicas if d.peer.link.error is not None or d in dismissed]
        if self.selector.stateless and len(lost) == len(self._replicas):
            self._founded = False
        elif lost and not (self.selector.elastic and len(lost) < len(self._replicas)):
            raise self.loss_for_good(())
        for device in lost:
            self.last_lost = device.peer.link.peer.task
            task = short_task(device.name)
            if device.peer.leaving:
                _log.info("The replica on %s has left. The others go on.", task)
            else:
                _log.warning("The replica on %s was lost. The others go on.", task)
            self._forget(device)
        founding, newcomers = not self._founded, self.newcomers()
        point = wanted if founding else None
        answers = self.ask(service.create, newcomers, [(self.id, point)] * len(newcomers))
        for device, answer in zip(newcomers, answers, strict=True):
            if isinstance(answer, Ref):
                self._replicas[device], self._founded = answer, True
                if not founding:
                    self._novices.append(device)
                if self.selector.elastic:
                    device.peer.link.drain.hold_for(self._see_off)
            elif founding and not (self.selector.elastic and answer.code == UNAVAILABLE):
                raise Halt(answer, for_good=True)
            else:
                self._exclude(device, answer)
        ranks = {device: rank for rank, device in enumerate(self._offered)}
        self.devices = sorted(self._replicas, key=lambda device: ranks.get(device, len(ranks)))

    def _exclude(self, device: PeerDevice, error: common_pb2.Error) -> None:
        for_good, name = error.code != UNAVAILABLE, short_task(device.name)
        pause = self._exclusions.exclude(device, time.monotonic(), for_good)
        why = without_advice(error.message)
        if for_good:
            _log.warning("%s cannot become a replica: %s", name, why)
        else:
            _log.warning("%s is left out for %g s, and the others go on: %s", name, pause, why)
        self._forget(device)

    def _forget(self, device: PeerDevice) -> None:
        self._replicas.pop(device, None)
        self._novices = [other for other in self._novices if other is not device]


def _task(device: PeerDevice) -> str:
    return short_task(device.peer.link.peer.task)


def _nothing() -> None:
    pass


def _no_state(task: str | None) -> UnavailableError:
    return UnavailableError(
        "No replica with a whole state is left: each was lost, or was stopped after its step had "
        "changed the parameters. Make a new strategy, and restore a checkpoint.",
        task,
    )
