"""One call of `strategy.run`, as the client keeps it until it can no longer be replayed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.dispatch import awaited
from opmesh._training.controller.per_replica import (
    PerReplica,
    ReplicaLayout,
    ReplicaValue,
    Scattered,
)
from opmesh._training.controller.reducing import with_means
from opmesh._training.protocol.failures import RunFailure
from opmesh._training.protocol.messages import StepDone, StepRequest
from opmesh._training.replica import results
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.tensors.trees import tree_leaves


class Run:
    """Its controller's lock guards it, until it has an outcome."""

    def __init__(self, arguments: RunArguments, timed: bool = False) -> None:
        self.name = arguments.shipment.name
        #: Whether the strategy's timeout applies, and whether Ctrl-C has ended a wait for it.
        self.timed, self.given_up = timed, False
        #: It has then been told to end. The watchdog's thread sets this.
        self.ended_by_ctrl_c = False
        #: None once it cannot be replayed.
        self.arguments: RunArguments | None = arguments
        self.nbytes = arguments.nbytes
        self.number = 0
        #: The keys of the objects that it frees before it begins.
        self.forget: Sequence[int] = ()
        #: It waits to be issued, or to be issued again.
        self.due = True
        #: It is due, but waits for more runs to be issued with.
        self.held = False
        #: Its orders, from when it is submitted until it is issued or the replicas change.
        self.orders: list[StepRequest] | None = None
        #: While it is in flight, what is `Pending` for each replica, and then the answer.
        self.calls: list[Any] = []
        #: The rows of this process's replicas when it was last issued, if it has a batch.
        self.rows: Sequence[int] | None = None
        #: The same for the replicas of all processes. It stays as of its answers.
        self.all_rows: tuple[int, ...] | None = None
        #: The number of the last run of the call in which it was last issued.
        self.last_of_call = 0
        #: How many losses in a row have stopped it.
        self.strikes = 0
        #: Its outcome is one of these two. A replay does not change it.
        self.answers: list[tuple[StepDone, bool]] | None = None
        self.failure: RunFailure | None = None
        #: Whether it was applied, but a lost replica has taken its part of the result with it.
        self.partial = False

    @property
    def over(self) -> bool:
        return self.answers is not None or self.failure is not None

    @property
    def answered(self) -> bool:
        return not self.held and not any(map(awaited, self.calls))

    def conclude(self) -> None:
        """Takes the answers of the replicas that have finished it."""
        if self.answers is None:
            pairs = list(zip(self.calls, self.rows or itertools.repeat(1), strict=False))
            self.partial = any(rows and not isinstance(done, StepDone) for done, rows in pairs)
            self.answers = [(done, not rows) for done, rows in pairs if isinstance(done, StepDone)]

    def retire(self) -> None:
        self.arguments, self.orders, self.calls = None, None, []


class RunResult(PerReplica):
    """What `strategy.run` returns."""

    def __init__(self, run: Run, wait: Callable[[Run], None]) -> None:
        self._run, self._wait = run, wait
        self._unpacked: list[ReplicaValue] | None = None

    def __repr__(self) -> str:
        if self._run.answers is not None and not self._run.partial:
            return f"PerReplica({self.values!r})"
        run = self._run
        state = "failed" if run.over else "ended" if run.calls and run.answered else "pending"
        return f"<PerReplica of {run.name}: {state}. Read its .values>"

    def _await(self) -> None:
        if self._run.answers is None:
            self._wait(self._run)

    def _by_reference(self) -> bool:
        return True  # It deals the very objects that `values` returns.

    def _scatter(self, places: ReplicaLayout) -> Scattered:
        """What was computed from a batch weighs as that batch did."""
        self._check_whole()
        deal, rows = super()._scatter(places), self._run.all_rows
        if rows is None:
            return deal
        if len(self._parts()) == len(places.devices):
            return deal._replace(rows=rows if len(rows) == places.total else None, inherited=True)
        firsts = (next(iter(tree_leaves(value)), ()) for value in deal.values)
        rows = tuple(map(len, firsts))  # It has been split again, among other replicas.
        pairs = zip(deal.values, rows, strict=True)
        return Scattered([value if count else deal.values[0] for value, count in pairs], rows, True)

    def _check_whole(self) -> None:
        self._await()
        if self._run.partial:
            raise UnavailableError(
                f"This run of {self._run.name} was applied whole, but a replica was lost before it "
                "had sent its part of the result, and the update cannot be taken back to compute "
                'that again. strategy.reduce(result, op="mean") covers the other replicas\' rows. '
                "For a total that no loss can cut short, use a replicated metric, or "
                "om.replica_context().all_reduce(x) in the step."
            )

    def _values(self) -> list[Any]:
        """What was made of a borrowed row is left out."""
        self._check_whole()
        return [part.value for part in self._parts() if not part.void]

    def _parts_to_combine(self) -> list[ReplicaValue]:
        parts = self._parts()
        assert self._run.answers is not None
        pairs = zip(parts, self._run.answers, strict=True)
        return [
            part._replace(value=with_means(part.value, done.means)) for part, (done, _) in pairs
        ]

    def _parts(self) -> list[ReplicaValue]:
        if self._unpacked is None:
            self._await()
            assert self._run.answers is not None
            self._unpacked = [
                ReplicaValue(results.unpack(done.result, done.contents), done.weight, void)
                for done, void in self._run.answers
            ]
        return self._unpacked
