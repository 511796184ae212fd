"""The runs that a strategy may still have to issue again. It makes no call and never waits."""

from __future__ import annotations

from collections.abc import Iterator

from opmesh._training.controller.run import Run
from opmesh._training.protocol.failures import RunFailure
from opmesh_protos.v1 import common_pb2

#: How far the client may be ahead of the replicas, in runs and in bytes of arguments.
WINDOW = 64
_WINDOW_BYTES = 256 << 20


class RunLog:
    """Its controller's lock guards it, and its runs."""

    def __init__(self, steps_per_run: int = 1) -> None:
        self._window = max(WINDOW, 2 * steps_per_run)
        #: The number of the last run that has left it applied.
        self.point = 0
        #: Until it is reported, later runs are skipped.
        self.failure: RunFailure | None = None
        self._runs: list[Run] = []
        self._unforgotten: list[int] = []  # Dropped objects that none of its runs is to free.

    def __iter__(self) -> Iterator[Run]:
        return iter(list(self._runs))

    def __len__(self) -> int:
        return len(self._runs)

    def head(self) -> Run | None:
        """The oldest run whose outcome is not known."""
        return next((run for run in self._runs if not run.over), None)

    def has_room(self, run: Run) -> bool:
        pending = [other.nbytes for other in self._runs if not other.over]
        return len(pending) < self._window and sum(pending) + run.nbytes <= _WINDOW_BYTES

    def prepare(self, run: Run, dropped: list[int]) -> None:
        """Makes it the next. If it is then not appended, the one after frees those objects."""
        self._unforgotten += dropped
        run.number, run.forget = self.point + len(self._runs) + 1, tuple(self._unforgotten)

    def append(self, run: Run) -> None:
        self._runs.append(run)
        self._unforgotten = []

    def skip(self, run: Run) -> None:
        """Instead of `append`, behind a failure. A loop that reads no result must still hear."""
        assert self.failure is not None
        if self.failure.skipped >= WINDOW - 1:
            raise self.report()
        self.failure.skip(run)

    def commit(self, point: int) -> None:
        self.point = point  # First, so that Ctrl-C cannot leave it before a run that is gone.
        while self._runs and self._runs[0].number <= point:
            self._runs.pop(0).retire()

    def rewind(self) -> None:
        """The replicas are at its point, so every run is to be issued again."""
        for number, run in enumerate(self._runs, self.point + 1):
            run.number, run.orders, run.calls, run.due = number, None, [], True

    def fail(self, first: Run | None, error: common_pb2.Error) -> None:
        """Takes out that run and all later ones."""
        failure = self.failure = self.failure or RunFailure(error)
        if first is not None:
            start = self._runs.index(first)
            undone, self._runs = self._runs[start:], self._runs[:start]
            self._unforgotten += [key for run in undone for key in run.forget]
            undone = [run for run in undone if not run.over]
            for run in undone[:1]:
                failure.befall(run)
            for run in undone[1:]:
                failure.skip(run)

    def report(self) -> BaseException:
        failure, self.failure = self.failure, None
        assert failure is not None
        return failure.exception()
