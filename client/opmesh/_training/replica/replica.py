"""One replica: its objects, and how it runs, fails and reconfigures."""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opmesh._execution.body import BodyContext
from opmesh._execution.exceptions import describe, pickle_exception
from opmesh._serialization import pickling
from opmesh._session.ambient import current_body
from opmesh._session.call_context import current_replica
from opmesh._training.protocol.election import ReplicaProgress, ResumePoint, elect
from opmesh._training.protocol.messages import (
    RankAssignment,
    StepDone,
    StepRaised,
    StepRequest,
    StepStopped,
)
from opmesh._training.replica import results, state_transfer
from opmesh._training.replica.active_run import ActiveRun, Halted
from opmesh._training.replica.replica_group import ReplicaGroup
from opmesh._training.replica.rollback import RollbackPoint
from opmesh._training.replica.run_context import RunContext
from opmesh._training.replica.state_index import StateIndex
from opmesh._training.replica.step import ReplicaCache, Step
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import AbortedError, FailedPreconditionError, OpmeshError
from opmesh_runtime.tensors import allocator

# How many finished runs can be undone. A lost replica's last answers may have died with it.
_HISTORY = 2
# After this many runs an accumulation is averaged anyway, so that the client can let go of them.
_LONGEST_REPLAY = 256
_WRITE_SECONDS = 1.0
# From this size, memory matters more than the time that fresh pages take.
_LARGE_BYTES = 32 << 20

#: By controller and device. Each is kept alive by its client's `Ref`.
_replicas: weakref.WeakValueDictionary[tuple[int, str], Replica] = weakref.WeakValueDictionary()


class Replica:
    """Its client's lane owns it. Other threads only reach its group and its `running`."""

    def __init__(self, controller: int, point: int | None) -> None:
        """A founder starts at a `point`. Any other gets its state when it first reconfigures."""
        body = _body()
        _replicas[controller, body.home] = self
        self.objects: dict[int, Any] = {}
        self.group: ReplicaGroup | None = None
        #: For each group key, the first run to interrupt. It may come ahead of the reconfiguration.
        self.interrupts: dict[int, int] = {}
        self.running: ActiveRun | None = None
        self.cache = ReplicaCache(
            body.client.context.random_stream(body.client.engine.device(body.home))
        )
        #: The last run that it has finished, or None while it has no state.
        self._finished = point
        #: From its last synchronized point, unless it is at that point now.
        self._open: RollbackPoint | None = None
        self._history: deque[RollbackPoint] = deque(maxlen=_HISTORY)
        #: Its objects, while it is being sent others in their place.
        self._shelved: state_transfer.OffloadedState | None = None
        self._halted = True
        #: A call has failed after its runs had finished, as when its XLA graph was launched.
        self._call_failed = False
        self._raised_in = 0

    def execute_all(
        self, function: Callable[..., Any], requests: Sequence[StepRequest]
    ) -> list[StepDone | StepStopped | StepRaised]:
        """Their results are read only after the last, so an accelerator is not waited for."""
        body = _body()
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
        return [_carried(answer) if isinstance(answer, StepDone) else answer for answer in answers]

    def execute(
        self, function: Callable[..., Any], request: StepRequest, place: int | None = None
    ) -> StepDone | StepStopped:
        """With a `place` among the runs of one call, its result is still to be carried."""
        group = self.group
        if (
            self._halted
            or self._call_failed
            or group is None
            or self._finished != request.number - 1
        ):
            return StepStopped(b"")
        self._halted = True
        body = _body()
        if body.call is not None and body.call.link.drain.declared:
            # The client may be many runs ahead. It issues them again, to those that stay.
            return StepStopped(b"")
        group.begin(request.number, body.era)
        if body.call is not None and group.size > 1:
            # If this run kills the process, the last one's results must not die with it.
            body.call.urgent = True
            body.call.link.outbox.wait_until_written(_WRITE_SECONDS)
        running = self.running = ActiveRun(request.number, group, body)
        try:
            done = self._execute(function, request, running, place)
        except BaseException as exception:
            if not running.end():
                raise
            error = running.halted if isinstance(exception, Halted) else None
            if group.failure is None:
                self.note_raised(running)
                if group.assignment.shared:
                    group.exchange_errors(for_the_others(group, error or exception))
                if error is not None:
                    raise error from None
                raise
            done = None
        else:
            if not running.end():
                return StepStopped(b"")
        if done is None:
            assert group.failure is not None
            if group.assignment.shared:
                group.exchange_errors(None)
            return StepStopped(
                error_codec.to_proto(group.failure).SerializeToString(), group.failed_in
            )
        self._finished, self._halted = request.number, False
        body.on_failure = self._note_call_failed
        group.end()
        if done.synchronized:
            rollback, self._open = self._open, None
            # A lone replica never goes back, and a lazy one would have to compute what it kept.
            useful = group.size > 1 or not group.device.lazy
            if useful and rollback is not None and rollback.outlasts_its_run():
                self._history.append(rollback)
            else:
                self._history.clear()
        return done

    def note_raised(self, running: ActiveRun) -> None:
        """Its state may stand for all, unless it was stopped in the middle of an update."""
        self._raised_in = 0 if running.halted and running.updating else running.number

    def reconfigure(self, assignment: RankAssignment, wanted: int) -> int | None:
        """Brings the replicas to one point, and returns that. None if none has a whole state."""
        body, heard, self._halted = _body(), self._halted, True
        self._call_failed = False
        if self.group is not None:
            if assignment.shared and not heard and self._finished is not None:
                # Its client saw a run fail that never began here, as when it could not be loaded.
                error = AbortedError(
                    f"Replica {assignment.rank} could not begin it. Its process says why."
                )
                self.group.fail_run(self._finished + 1, error)
            self.group.interrupt(0)
        group = self.group = ReplicaGroup(assignment, body)
        _use_cores(body, assignment)
        if (first := self.interrupts.pop(assignment.key, None)) is not None:
            group.interrupt(first)
        own = self._standing(wanted)
        row = [self.cache.verdicts.count, own.wanted, own.stuck_in, *own.points]
        rows = group.gather_numbers(row + [-1] * (_HISTORY + 1 - len(own.points)))
        table = [list(map(int, row)) for row in rows]
        choice = elect(
            [ReplicaProgress(r[1], tuple(p for p in r[3:] if p >= 0), r[2]) for r in table]
        )
        if choice is None:
            return None
        self.cache.share_verdicts(group, [row[0] for row in table])
        if holds := assignment.rank in choice.holders:
            if self._shelved is not None:
                self.objects = self._shelved.take_back()
            if not own.stuck_in:
                self._go_back(choice.point)
            self._arrive(choice.point)
        if len(choice.holders) < group.size:
            self._share_state(group, choice, holds, own)
        self.cache.drift.restart(choice.point)
        self._halted = False
        return choice.point

    def _share_state(
        self, group: ReplicaGroup, choice: ResumePoint, holds: bool, own: ReplicaProgress
    ) -> None:
        body, source = _body(), choice.holders[0]
        if holds:
            given = pickling.take_apart(self.objects, _STATE) if group.rank == source else None
            state_transfer.share(group, body, source, given, None)
            return
        if self._open is not None and self._open.point == choice.point:
            self._open.snapshot.rewind_randomness()
        if self.objects:
            # Two states would not fit. But this one is still needed if the source is lost now.
            if own.points:
                self._go_back(max(own.points))
            self._arrive(max(own.points, default=None))
            self.cache.forget_objects()
            self._shelved = (
                state_transfer.OffloadedState(self.objects, _STATE) if own.points else None
            )
            self.objects = {}
            gc.collect()
        parts = state_transfer.share(group, body, source, None, self._note_size)
        self.objects = pickling.put_together(parts, local=False)
        self._arrive(choice.point)

    def _execute(
        self,
        function: Callable[..., Any],
        request: StepRequest,
        running: ActiveRun,
        place: int | None,
    ) -> StepDone:
        body, group, cache = _body(), running.group, self.cache
        _use_cores(body, group.assignment)
        for key in request.forget:
            self.objects.pop(key, None)
        state_index, step = StateIndex(self.objects), Step(function, request, self.objects, cache)
        start = None
        if self._open is None:
            policy = cache.policy_of(step.identity) if group.size > 1 else None
            computed = not (place and group.device.lazy)
            self._open = RollbackPoint(
                request.number - 1, state_index, cache.stream, policy, computed
            )
            start, self._open.earlier = self._open.snapshot, self._history
            self._note_size(self._open.nbytes)
        run = RunContext(group, request.rows, self._open, step)
        run.concluded, running.run = request.concluded, run
        if not step.served:
            step.prepare(run, state_index, start)
        del state_index
        gradients, outer = cache.gradients, current_replica.set(run)
        gradients.in_run = group.size > 1
        try:
            if group.size > 1 and not (place or step.served):
                cache.drift.check_if_due(run)
            result = step.perform(run)
            means = results.means_in(result, run)
            data, contents = results.pack(result, request.signature, defer=place is not None)
            del result
            body.finish()
            run.check_going_on()
            gradients.check_none_escaped()
            overdue = request.number - self._open.point >= _LONGEST_REPLAY
            if (overdue or run.final) and run.passes is not None and not gradients.synchronized:
                run.passes.synchronize(run)
            run.finish()
        finally:
            current_replica.reset(outer)
            gradients.in_run = False
        synchronized, seconds = gradients.synchronized, running.seconds
        return StepDone(synchronized, run.weight, group.count, data, contents, means, seconds)

    def _note_size(self, nbytes: int) -> None:
        if nbytes > _LARGE_BYTES and _body().device.plain:
            allocator.free_eagerly(self)

    def _note_call_failed(self) -> None:
        self._call_failed = True

    def _standing(self, wanted: int) -> ReplicaProgress:
        if self._finished is None:
            return ReplicaProgress(wanted, ())
        if self._open is not None and not self._open.possible:
            return ReplicaProgress(wanted, (), self._raised_in)
        latest = self._finished if self._open is None else self._open.point
        return ReplicaProgress(wanted, (latest, *(rollback.point for rollback in self._history)))

    def _go_back(self, point: int) -> None:
        for rollback in reversed([*self._history, *filter(None, [self._open])]):
            if rollback.point >= point:
                rollback.apply()

    def _arrive(self, point: int | None) -> None:
        self._finished, self._open, self._raised_in, self._shelved = point, None, 0, None
        self._history.clear()
        self.cache.gradients.forget()


_STATE = "A strategy's replicated state"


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


def _body() -> BodyContext:
    body = current_body.get()
    assert body is not None
    return body


def _use_cores(body: BodyContext, assignment: RankAssignment) -> None:
    """Its objects may have tensors on any of them, whether or not this call enters their scopes."""
    for name in assignment.cores[1:]:
        if (core := body.client.engine.devices.get(name)) is not None:
            body.cores.add(core)


def _carried(done: StepDone) -> StepDone:
    return done._replace(contents=results.carry(done.contents))


def for_the_others(group: ReplicaGroup, exception: BaseException) -> OpmeshError:
    where = f"replica {group.rank}, on {group.assignment.devices[group.rank]}"
    trace = f"In {where}:\n{''.join(traceback.format_exception(exception)).rstrip()}"
    error = error_codec.to_proto(OpmeshError(f"{exception!r} was raised in {where}."), trace)
    error.pickled_exception = pickle_exception(exception)
    return error_codec.from_proto(error)
