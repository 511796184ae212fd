"""The runs that a strategy may still have to issue again."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

from opmesh._training.protocol.messages import Answer, StepDone
from opmesh_protos.v1.common_pb2 import Error

#: How far the client may be ahead of the replicas, in runs and in bytes of arguments.
WINDOW = 64
_WINDOW_BYTES = 256 << 20


@dataclasses.dataclass(eq=False)
class RunFailure:
    """Why a run was not applied. The runs that were skipped behind it share it."""

    error: Error
    skipped: int = 0
    #: How many runs of an accumulation had given results, and were lost because a replay failed.
    undone: int = 0

    @property
    def note(self) -> str:
        """What to add to the error's message, if anything."""
        runs, were = ("run", "was") if self.skipped == 1 else ("runs", "were")
        notes = [f"{self.skipped} {runs} queued behind it {were} skipped"] * bool(self.skipped)
        undone = f"this was in a replay, so the last {self.undone} finished run(s) did not count"
        return ", and ".join(notes + [undone] * bool(self.undone))


class LogEntry:
    """One run, as far as recovery is concerned. It is due, or in flight, or neither."""

    def __init__(self, name: str, nbytes: int = 0, call_key: Hashable | None = None) -> None:
        """Consecutive runs with equal `call_key`s may share one call. None shares with no run."""
        self.name, self.nbytes, self.call_key = name, nbytes, call_key
        #: Runs count from 1.
        self.number = 0
        #: The keys of the replicated objects that it frees before it begins.
        self.frees: tuple[int, ...] = ()
        #: Whether it waits to be issued, for the first time or again.
        self.due = True
        #: Whether it is due, but waits for more runs to share its call.
        self.held = False
        #: While it is in flight, each replica's answer, or None for one that is still to come.
        self.answers: list[Answer | None] = []
        #: What the caller has sent for those answers. It is dropped with them.
        self.calls: list[Any] = []
        #: The number of the last run of the call in which it was last issued.
        self.last_of_call = 0
        #: How many losses in a row have stopped it.
        self.failure_count = 0
        #: Whether Ctrl-C has ended a wait for it, and whether it was then told to end.
        self.given_up = self.ended_by_ctrl_c = False
        #: Its outcome is one of these two, or both if its replay has failed. A result is None for
        #: a replica that was lost before it had answered.
        self.results: list[StepDone | None] | None = None
        self.failure: RunFailure | None = None

    @property
    def over(self) -> bool:
        """Whether its outcome is known."""
        return self.results is not None or self.failure is not None

    def conclude(self) -> None:
        """Takes its present answers as its outcome, unless it has one."""
        if self.results is None:
            self.results = [each if isinstance(each, StepDone) else None for each in self.answers]

    def rewind(self, number: int) -> None:
        """Makes it due again, under that number."""
        self.number, self.answers, self.calls, self.due = number, [], [], True

    def retire(self) -> None:
        """Lets go of all that only a replay would need."""
        self.answers, self.calls = [], []


R = TypeVar("R", bound=LogEntry)


class RunLog(Generic[R]):
    """The runs after the committed step, in order.

    Ctrl-C may end any method wherever it makes a call, so each first records its decision in plain
    assignments, and `tidy` finishes what is left.
    """

    def __init__(self) -> None:
        #: The number of the last run that no recovery will issue again.
        self.committed = 0
        #: Until it has been reported, later runs are skipped.
        self.failure: RunFailure | None = None
        self._runs: list[R] = []
        self._failing: list[R] = []  # Those that have left the log, and are yet to be told why.
        self._unfreed: tuple[int, ...] = ()  # Dropped objects that no run in the log is to free.

    def __iter__(self) -> Iterator[R]:
        return iter(self._runs.copy())

    def __len__(self) -> int:
        return len(self._runs)

    def head(self) -> R | None:
        """The oldest run whose outcome is not known."""
        return next((run for run in self._runs if not run.over), None)

    def oldest_in_flight(self) -> R | None:
        return next((run for run in self._runs if run.answers), None)

    def has_room(self, run: R, steps_per_run: int) -> bool:
        head = self.head()  # Outcomes become known in order.
        pending = [other.nbytes for other in self._runs[self._runs.index(head) :]] if head else []
        fits = not pending or sum(pending) + run.nbytes <= _WINDOW_BYTES
        return fits and len(pending) < max(WINDOW, 2 * steps_per_run)

    def prepare(self, run: R, dropped: list[int]) -> None:
        """Numbers it as the next. If it is then not appended, the one after frees those objects."""
        self._unfreed += tuple(dropped)
        run.number, run.frees = self.committed + len(self._runs) + 1, self._unfreed

    def append(self, run: R) -> None:
        self._runs, self._unfreed = [*self._runs, run], ()

    def skip(self, run: R) -> bool:
        """Instead of `append`, behind a failure. False once that has to be reported instead.

        Otherwise a loop that reads no result would never hear of it.
        """
        assert self.failure is not None
        if self.failure.skipped >= WINDOW - 1:
            return False
        self.failure.skipped += 1
        run.failure = self.failure
        run.retire()
        return True

    def release(self) -> None:
        """Has the runs that are held issued without waiting for more."""
        for run in self._runs:
            run.held = False

    def commit(self, step: int) -> None:
        self.committed = step
        self.tidy()

    def rewind(self) -> None:
        """The replicas are at the committed step, so every run is to be issued again."""
        for number, run in enumerate(self._runs, self.committed + 1):
            run.rewind(number)

    def fail(self, first: R | None, error: Error) -> None:
        """Takes out that run and all later ones. An earlier failure is still reported first."""
        start = len(self._runs) if first is None else self._runs.index(first)
        kept, undone = self._runs[:start], self._runs[start:]
        pending = sum(not run.over for run in undone)
        unfreed = (*self._unfreed, *(key for run in undone for key in run.frees))
        failure = self.failure or RunFailure(error)
        skipped, finished = max(pending - 1, 0), len(undone) - pending
        failure.skipped, failure.undone = failure.skipped + skipped, failure.undone + finished
        self.failure, self._runs, self._failing, self._unfreed = failure, kept, undone, unfreed
        self.tidy()

    def take_failure(self) -> RunFailure:
        """The failure counts as reported from now on."""
        self.tidy()
        failure, self.failure = self.failure, None
        assert failure is not None
        return failure

    def tidy(self) -> None:
        while self._runs and self._runs[0].number <= self.committed:
            self._runs[0].retire()
            del self._runs[0]
        while self._failing:
            self._failing[-1].failure = self.failure
            self._failing[-1].retire()
            del self._failing[-1]
