"""One replica: how it executes a run, has one ended from outside, and reconfigures."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opmesh._execution.body import BodyContext, current_body, present_body
from opmesh._execution.exceptions import describe, pickle_exception
from opmesh._training.protocol.messages import (
    RankAssignment,
    StepDone,
    StepRaised,
    StepRequest,
    StepStatus,
    StepStopped,
)
from opmesh._training.protocol.progress import HISTORY, ReplicaProgress, StepHistory, elect
from opmesh._training.replica import results
from opmesh._training.replica.current import current_replica
from opmesh._training.replica.replica_group import ReplicaGroup
from opmesh._training.replica.rollback import RollbackPoint
from opmesh._training.replica.run_context import RunContext
from opmesh._training.replica.state import ReplicaState
from opmesh._training.replica.state_index import StateIndex
from opmesh._training.replica.step import ReplicaCache, Step
from opmesh_runtime.base import clock, error_codec
from opmesh_runtime.base.errors import AbortedError, FailedPreconditionError, OpmeshError
from opmesh_runtime.base.threads import frame_of
from opmesh_runtime.engine.randomness import RandomStream
from opmesh_runtime.engine.report import format_stack

# After this many runs an accumulation is summed anyway, so that the client can let go of them.
_LONGEST_REPLAY = 256
_WRITE_SECONDS = 1.0

#: By controller and device. Each is kept alive by its client's `Ref`.
_replicas: weakref.WeakValueDictionary[tuple[int, str], Replica] = weakref.WeakValueDictionary()

# How long a step gets to unwind, and an optimizer or an import to finish first, in seconds.
_GRACE_SECONDS, _FINISH_SECONDS = 1.0, 10.0
_LOOK_SECONDS = 0.05


class Replica:
    """A strategy's replica on one device. Its lane owns it, but for `group` and `running`."""

    def __init__(
        self, controller: int, step: int | None, state: Callable[[RandomStream], ReplicaState]
    ) -> None:
        """With no `step` to start at, it gets its state when it first reconfigures."""
        body = present_body()
        _replicas[controller, body.home] = self
        stream = body.client.context.random_stream(body.client.engine.device(body.home))
        self.state, self.cache = state(stream), ReplicaCache(stream)
        self.group: ReplicaGroup | None = None
        #: For each group key, the first run to interrupt. It may come ahead of the reconfiguration.
        self.interrupts: dict[int, int] = {}
        self.running: ActiveRun | None = None
        #: Kept from run to run while it holds. Whatever else may change the state must drop it.
        self.index: StateIndex | None = None
        self._history = StepHistory[RollbackPoint](step)
        #: A call has failed after its runs had finished, as when its lazy graph was launched.
        self._call_failed = False

    def execute_all(
        self, function: Callable[..., Any], requests: Sequence[StepRequest]
    ) -> list[StepDone | StepStopped | StepRaised]:
        """Their results are read only after the last, so an accelerator is not waited for."""
        body = present_body()
        assert body.call is not None
        answers: list[StepDone | StepStopped | StepRaised] = []
        grad_enabled = torch.is_grad_enabled()
        for request in requests:
            # As in a call of its own. Autocast would reuse its casts of the weights before a step.
            torch.set_grad_enabled(grad_enabled)
            torch.clear_autocast_cache()
            try:
                function = body.unchanged_function().args[0] if answers else function
                answers.append(self.execute(function, request, len(answers)))
            except BaseException as exception:
                if body.call.token.error is not None:
                    raise
                with contextlib.suppress(Exception):
                    body.unwind()
                answers.append(StepRaised(describe(exception, body.call).SerializeToString()))
        return [results.carry(each) if isinstance(each, StepDone) else each for each in answers]

    def execute(
        self, function: Callable[..., Any], request: StepRequest, place: int | None = None
    ) -> StepDone | StepStopped:
        """With a `place` among the runs of one call, its result is still to be carried."""
        body, group, history = present_body(), self.group, self._history
        if self._call_failed or group is None or not history.begin(request.number):
            return StepStopped(b"")
        if body.call is not None and body.call.link.drain.declared:
            # The client may be many runs ahead. It issues them again, to those that stay.
            return StepStopped(b"")
        if group.failure is not None:  # Beginning would cost it the way back from its last run.
            return _stopped(group, group.failure)
        group.begin(request.number, body.era)
        if body.call is not None and group.size > 1:
            # If this run kills the process, the last one's results must not die with it.
            body.call.urgent = True
            body.call.link.wait_until_sent(_WRITE_SECONDS)
        running = self.running = ActiveRun(request.number, group, body)
        try:
            done = self._run_step(function, request, running, place)
        except BaseException as exception:
            if not running.end():
                raise
            if group.failure is not None:
                return _stopped(group, group.failure)
            error = running.aborted if isinstance(exception, RunAborted) else None
            self._note_raised(running, error or exception)
            if error is not None:
                raise error from None
            raise
        if not running.end():
            return StepStopped(b"")
        body.on_failure = self._note_call_failed
        group.end()
        # A lone replica never goes back, and a lazy one would have to compute what it kept.
        history.finish(request.number, done.synchronized, group.size > 1 or not group.device.lazy)
        return done

    def _run_step(
        self,
        function: Callable[..., Any],
        request: StepRequest,
        running: ActiveRun,
        place: int | None,
    ) -> StepDone:
        body, group, state, history = present_body(), running.group, self.state, self._history
        _use_cores(body, group.assignment)
        for key in request.frees:
            state.objects.pop(key, None)
        state_index, self.index = self.index, None
        if state_index is None or not state_index.recheck():
            del state_index  # It may hold what has been dropped.
            state_index = StateIndex(state.objects)
            state_index.recheck()
        step = Step(function, request, state, self.cache)
        start = None
        if history.open is None:
            identity = step.identity if group.size > 1 else None
            computed = not (place and group.device.lazy)
            history.open = state.rollback_point(request.number - 1, state_index, identity, computed)
            start, history.open.earlier = history.open.snapshot, history.earlier
        run = running.run = RunContext(group, request.rows, history.open, step)
        gradients, outer = step.gradients, current_replica.set(run)
        try:
            if not step.served:
                step.prepare(run, state_index, start)
                if group.size > 1 and not place:
                    self.cache.drift.check_if_due(run)
            result = step.perform(run)
            means = results.means_in(result, run)
            data, contents = results.pack(result, request.name, defer=place is not None)
            del result
            body.finish()
            run.check_going_on()
            unchanged = state_index.recheck()
            gradients.end_run(failed=False)
            overdue = request.number - run.rollback.step >= _LONGEST_REPLAY
            if (overdue or run.final) and run.passes is not None and gradients.unsynchronized:
                run.passes.synchronize(run)
            run.finish()
        except BaseException:
            gradients.end_run(failed=True)
            raise
        finally:
            current_replica.reset(outer)
            run.release()
        self.index = state_index if unchanged and not run.abandoned else None
        synchronized = not gradients.unsynchronized
        return StepDone(
            synchronized,
            run.weight,
            data,
            contents,
            means,
            running.seconds,
            group.waited,
            run.reports,
        )

    def abort(self, number: int, error: OpmeshError) -> None:
        """From another thread. Fails the run with that number, if the replica is still in it."""
        running = self.running
        if running is not None and running.number == number and not running.abort(error):
            self.state.abandon_thread(running.thread)
            self._note_raised(running, error)
            running.abandon()

    def reconfigure(self, assignment: RankAssignment, committed: int) -> int | None:
        """Brings the replicas to one step, and returns that. None if none has a whole state."""
        history, group, self.index = self._history, self._join(assignment), None
        own = history.progress(committed)
        row = [self.cache.trials.count, own.committed, own.stuck_in, *own.steps]
        rows = group.gather_numbers(row + [-1] * (HISTORY + 1 - len(own.steps)))
        table = [list(map(int, row)) for row in rows]
        everyone = [ReplicaProgress(r[1], tuple(s for s in r[3:] if s >= 0), r[2]) for r in table]
        if (resume := elect(everyone, self.state.partial)) is None:
            return None
        self.cache.share_trials(group, [row[0] for row in table])
        if history.open is not None and history.open.step == resume.step:
            history.open.snapshot.rewind_randomness()  # No other replica could send it that.
        history.roll_back(own, resume, group.rank)
        self.state.redistribute(group, resume, whole=bool(own.steps))
        history.hold(resume.step)
        self.state.rebalance(group)
        history.resume()
        self.cache.drift.restart(resume.step)
        return resume.step

    def _join(self, assignment: RankAssignment) -> ReplicaGroup:
        """Leaves its group for a new one."""
        body, history = present_body(), self._history
        heard, history.stopped, self._call_failed = history.stopped, True, False
        if self.group is not None:
            if assignment.shared and not heard and history.finished is not None:
                # Its client saw a run fail that never began here, as when it could not be loaded.
                why = f"Replica {assignment.rank} could not begin it. Its process says why."
                self.group.fail_run(history.finished + 1, AbortedError(why))
            self.group.interrupt(0)
        group = self.group = ReplicaGroup(assignment, body)
        if not assignment.shared:  # Its key is never used again.
            weakref.finalize(group, body.client.engine.collectives.forget, assignment.key)
        _use_cores(body, assignment)
        if (first := self.interrupts.pop(assignment.key, None)) is not None:
            group.interrupt(first)
        return group

    def _note_raised(self, running: ActiveRun, exception: BaseException) -> None:
        """Its state may stand for all, unless it was stopped in the middle of an update."""
        torn = running.updating and (running.aborted or self.state.partial)
        self._history.raised_in = 0 if torn else running.number
        if running.group.assignment.shared:
            running.group.exchange_errors(_for_the_others(running.group, exception))

    def _note_call_failed(self) -> None:
        self._call_failed = True


def replica_of(controller: int, device: str | None = None) -> Replica:
    """The one on that device, or else on that of the calling function."""
    body = current_body.get()
    replica = None if body is None else _replicas.get((controller, device or body.home))
    if replica is None:
        raise FailedPreconditionError(
            "A replicated object can be used only by the strategy that made it, in `strategy.run`. "
            "For a copy, call om.fetch on its handle."
        )
    return replica


def _stopped(group: ReplicaGroup, failure: OpmeshError) -> StepStopped:
    if group.assignment.shared:
        group.exchange_errors(None)  # It may learn of a better reason.
    error = error_codec.to_proto(group.failure or failure)
    return StepStopped(error.SerializeToString(), group.failed_in)


def _use_cores(body: BodyContext, assignment: RankAssignment) -> None:
    """Its objects may have tensors on any of them, whether or not this call enters their scopes."""
    for name in assignment.cores[1:]:
        if (core := body.client.engine.devices.get(name)) is not None:
            body.cores.add(core)


def _for_the_others(group: ReplicaGroup, exception: BaseException) -> OpmeshError:
    where = f"replica {group.rank}, on {group.assignment.devices[group.rank]}"
    trace = f"In {where}:\n{''.join(traceback.format_exception(exception)).rstrip()}"
    error = error_codec.to_proto(OpmeshError(f"{exception!r} was raised in {where}."), trace)
    error.pickled_exception = pickle_exception(exception)
    return error_codec.from_proto(error)


class RunAborted(BaseException):
    """Is raised in a step that has to end, past any `except Exception` of its own."""


class ActiveRun:
    """The run that a replica is in. It ends once: by its own thread, or by an abort."""

    def __init__(self, number: int, group: ReplicaGroup, body: BodyContext) -> None:
        """On the run's thread."""
        self.number, self.group, self._call = number, group, body.call
        self.run: RunContext | None = None
        #: Why it has been told to end.
        self.aborted: OpmeshError | None = None
        #: Whether an optimizer was at work when it ended.
        self.updating = False
        self.thread, self._started = threading.get_ident(), clock.now()
        self._lock = threading.Lock()  # Guards `_over`, which one thread gets to set.
        self._over = False

    @property
    def seconds(self) -> float:
        return clock.now() - self._started

    def status(self) -> StepStatus | None:
        stack = format_stack(frame_of(self.thread))
        status = StepStatus(self.number, self.group.rank, self.seconds, self.group.waits, stack)
        return None if self._over else status

    def end(self) -> bool:
        """False if another thread has ended it, and has answered for it."""
        with self._lock:
            first, self._over = not self._over, True
            if first:
                self.updating, self.run = self._is_updating(), None
            return first

    def abort(self, error: OpmeshError) -> bool:
        """Waits for its thread to end it. False if that does not, and it is now over."""
        assert self._call is not None
        self.aborted, started = error, time.monotonic()
        while self._is_updating() or self._call.is_importing():
            if time.monotonic() > started + _FINISH_SECONDS:
                break
            time.sleep(_LOOK_SECONDS)
        deadline, told = time.monotonic() + _GRACE_SECONDS, False
        while not self._over and time.monotonic() < deadline:
            with self._lock:
                if not (told or self._over):
                    told = self._call.raise_in_body(RunAborted)
                if not (told or self._over) and self.group.waits:
                    told = True
                    self.group.abort(error)
            time.sleep(_LOOK_SECONDS / 10)
        run = self.run
        if (abandoned := self.end()) and run is not None:
            run.abandoned = True
        return not abandoned

    def abandon(self) -> None:
        """Gives the lane a new thread. The old one is stuck in C code, or will not stop."""
        assert self._call is not None and self.aborted is not None
        self._call.cancel(self.aborted)

    def _is_updating(self) -> bool:
        return (run := self.run) is not None and run.updating
