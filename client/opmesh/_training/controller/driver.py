"""Issues the runs of a log to a squad, and applies each exactly once whatever happens to replicas.

A run stays in the log until every replica has acknowledged one that synchronised it. After a fault
the replicas reconfigure at one point, and the runs after that point are issued again.
"""

from __future__ import annotations

import logging
import time
from typing import Any

from opmesh._training.controller.dispatch import Pending, Portion, latest, portions
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.controller.run import Run
from opmesh._training.controller.squad import Squad
from opmesh._training.controller.stalls import StallPolicy
from opmesh._training.controller.watchdog import Watchdog
from opmesh._training.protocol.failures import Halt, own_error, too_few, too_many_losses
from opmesh._training.protocol.messages import StepDone, StepRequest
from opmesh._training.protocol.run_log import RunLog
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import CancelledError, OpmeshError

_log = logging.getLogger("opmesh")

#: A run that was in flight at this many losses in a row is reported instead of tried again.
STRIKES = 3
#: How often a wait looks at the answers so far.
LOOK_SECONDS = 0.1
# When a wait suspects that a replica waits in vain.
_SUSPICION_SECONDS = 2.0


class Driver:
    """Its controller's lock guards it. A method that waits for replicas may raise `Halt`."""

    def __init__(self, squad: Squad, log: RunLog) -> None:
        self._squad, self._log = squad, log
        self._stalls = StallPolicy()
        self._watchdog = Watchdog(squad.id, log, squad.selector.timeout, self._stalls)
        self._formed = False
        self._suspect: Run | None = None  # The run that the latest loss stopped.
        self._run_failed = False  # By its own fault, since the last reconfiguration.

    def places(self) -> ReplicaLayout:
        return self._squad.selector.places(self._squad.names)

    def drain(self) -> None:
        self.release()
        while self._log.head() is not None:
            self.advance()

    def restore(self) -> None:
        """With no run pending, brings the replicas to the state after the last, however few."""
        self._formed = self._formed and not self._squad.losses()
        self.form(quorum=False)
        while self._squad.devices and any(run.due or run.calls for run in self._log):
            self._issue_due()
            self._follow()
            self.form(quorum=False)

    def follow_selector(self) -> None:
        """A replica joins between runs, and not in the middle of an accumulation."""
        if self._formed and (self._squad.losses() or self._squad.newcomers()):
            self.drain()
            if self._squad.losses() or not self._log:
                self._formed = False

    def part(self) -> None:
        """One step towards reconfiguration without the leavers: the runs in flight come first."""
        if self._formed and any(run.calls for run in self._log):
            self._follow()
        else:
            self._reconfigure()

    # Issuing.

    def take(self, run: Run) -> None:
        """Issues the log's newest run, or holds it until there are `steps_per_run` to issue."""
        assert run.arguments is not None
        steps = self._squad.selector.steps_per_run
        if steps == 1:
            self._issue([run])
            return
        held = [other for other in self._log if other.held]
        if held and not _go_together(held[-1], run):
            self.release()
            held = []
        run.held = True
        if len(held) + 1 >= steps or not run.arguments.can_wait:
            self.release()
        self._issue_due()

    def release(self) -> None:
        """Has the runs that are held issued by the next `advance`."""
        for run in self._log:
            run.held = False

    def _issue_due(self) -> None:
        steps = self._squad.selector.steps_per_run
        runs: list[Run] = []
        for run in self._log:
            if run.held:
                break
            if run.due and self._make_orders(run):
                if runs and (len(runs) == steps or not _go_together(runs[-1], run)):
                    self._issue(runs)
                    runs = []
                runs.append(run)
        if runs:
            self._issue(runs)

    def _make_orders(self, run: Run) -> bool:
        assert run.arguments is not None
        if run.orders is None:
            try:
                places = self.places()
                orders = run.arguments.orders(self._squad.id, run.number, places, run.forget)
                run.orders = [order._replace(concluded=run.over) for order in orders]
            except OpmeshError as error:
                run.calls, run.due = [error_codec.to_proto(error)], False
                run.last_of_call = run.number
        return run.orders is not None

    def _issue(self, runs: list[Run]) -> None:
        """In one call to each replica."""
        first, number, arguments = self.places().first, runs[0].number, runs[0].arguments
        assert arguments is not None
        # Ctrl-C between two calls leaves it to a reconfiguration to issue the runs again.
        self._formed = False
        table: list[list[StepRequest]] = []
        for run in runs:
            assert run.orders is not None
            table.append(run.orders)
            run.last_of_call = runs[-1].number
            rows = run.orders[0].rows
            run.rows = rows and rows[first : first + len(run.orders)]
            if run.answers is None:
                run.all_rows = rows
        squad, stop = self._squad, self._squad.interrupter.stop
        for manager in arguments.managers:
            if manager.error is not None:  # Some replicas may have joined since it said so.
                squad.interrupter.cancel(manager.key)
        with arguments.modes():
            calls = squad.prepare(arguments.shipment, squad.devices, zip(*table, strict=True))
            # Before they are sent, since the program already has the results of held runs.
            parts = [portions(call, len(runs), lambda at: stop(number + at)) for call in calls]
            for place, run in enumerate(runs):
                run.calls = [part[place] for part in parts]
            squad.send(calls, number)
        self._watchdog.wake()
        for run in runs:
            run.orders, run.due = None, False
        self._formed = True

    # Following.

    def advance(self) -> None:
        self.form(quorum=True)
        self._follow()

    def _follow(self) -> None:
        """Waits for the oldest run in flight, and goes on from what became of it."""
        run = next((run for run in self._log if run.calls), None)
        if run is None:
            return
        answers = self._await(run)
        if all(isinstance(answer, StepDone) for answer in answers):
            self._stalls.finished(run.name, answers[0].seconds)
            run.conclude()
            run.calls = []
            if all(answer.synchronized for answer in answers):
                self._log.commit(run.number)
            return
        self._formed = False
        error = own_error(answers, bool(self._squad.losses()), self.places().first)
        if error is not None:
            self._run_failed = True
            self._recall(run.number)
            given_up = all(each.given_up for each in self._log if not each.over)
            self._log.fail(run, error)
            if given_up and run.ended_by_ctrl_c and error.code == CancelledError.code.value[0]:
                _log.warning("%s", self._log.report())  # The program has had its exception.
        elif self._squad.selector.elastic:
            self._suspect = run
        else:
            raise self._squad.loss_for_good(answers)

    def _await(self, run: Run) -> list[Any]:
        """Replaces each of its calls with the answer."""
        suspicion = time.monotonic() + _SUSPICION_SECONDS
        while True:
            run.calls = list(map(latest, run.calls))
            answers = [(i, c) for i, c in enumerate(run.calls) if not isinstance(c, Pending)]
            if any(not isinstance(answer, StepDone) for _, answer in answers):
                self._squad.interrupter.stop(run.number)
            elif answers and len(answers) < len(run.calls) and time.monotonic() > suspicion:
                index, done = answers[0]
                if any(isinstance(c, Portion) for c in run.calls):
                    self._squad.interrupter.fail_extra_collectives_latest(index)
                else:
                    self._squad.interrupter.fail_extra_collectives(
                        index, run.number, done.collectives
                    )
                suspicion = float("inf")
            if len(answers) == len(run.calls):
                return run.calls
            next(c for c in run.calls if isinstance(c, Pending)).settled.wait(LOOK_SECONDS)

    def _recall(self, first: int) -> None:
        """Stops the runs from that one on, and waits until no call is in flight."""
        if any(run.calls for run in self._log):
            self._squad.interrupter.stop(first)
        for run in self._log:
            self._await(run)

    # Recovering.

    def form(self, quorum: bool) -> None:
        selector, deadline = self._squad.selector, None
        while True:
            if not self._formed:
                self._reconfigure()
            if not quorum:
                return
            if len(self._squad.devices) >= selector.minimum:
                break
            if deadline is None:
                deadline = time.monotonic() + selector.patience
                if selector.patience:
                    _log.warning("%s", too_few(self._squad, waiting=True).message)
            if self._squad.losses() or self._squad.newcomers():
                self._formed = False
            elif (left := deadline - time.monotonic()) > 0:
                selector.await_change(min(left, 1.0))
            else:
                raise Halt(too_few(self._squad, waiting=False))
        self._issue_due()

    def _reconfigure(self) -> None:
        self._recall(self._suspect.number if self._suspect else self._log.point + 1)
        self._formed = False
        failed = self._suspect is not None or self._run_failed
        cause = self._squad.trouble() or ("failure" if failed else None)
        point = self._squad.reconfigure(self._log.point, cause)
        self._run_failed = False
        for run in [run for run in self._log if run.number <= point and not run.over]:
            if (error := own_error(run.calls, lost=True)) is not None:
                self._log.fail(run, error)
                break
            run.conclude()
        self._log.commit(point)
        suspect, self._suspect = self._suspect, None
        if suspect is not None and cause != "departure":
            self._strike(suspect)
        self._log.rewind()
        self._formed = True

    def _strike(self, suspect: Run) -> None:
        """A lost replica does not say how far into a call it had come, so all the rest count."""
        for run in self._log:
            if suspect.number <= run.number <= suspect.last_of_call:
                run.strikes += 1
                if run.strikes >= STRIKES:
                    self._log.fail(run, too_many_losses(run, self._squad))
                    return


def _go_together(earlier: Run, later: Run) -> bool:
    assert earlier.arguments is not None and later.arguments is not None
    if earlier.strikes or later.strikes:  # Alone, a run that kills again shows which it is.
        return False
    return later.number == earlier.number + 1 and earlier.arguments.goes_with(later.arguments)
