"""What a strategy reports when a run cannot be applied."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from opmesh._session import client
from opmesh._training.protocol.messages import INTERRUPTED, Activity, StepDone, StepStopped
from opmesh._training.replica.run_context import BUFFERS, ENDING
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError, UnavailableError

if TYPE_CHECKING:
    from opmesh._training.controller.run import Run
    from opmesh._training.controller.squad import Squad

UNAVAILABLE = UnavailableError.code.value[0]


class Halt(Exception):
    """The replicas cannot be brought together, so the runs that wait for them fail."""

    def __init__(self, error: OpmeshError | common_pb2.Error, for_good: bool = False) -> None:
        self.error = error_codec.to_proto(error) if isinstance(error, OpmeshError) else error
        self.for_good = for_good


class RunFailure:
    """A run's, which the runs that were skipped behind it share."""

    def __init__(self, error: common_pb2.Error) -> None:
        self._error = error
        self.skipped = 0

    def befall(self, run: Run) -> None:
        run.failure = self
        run.retire()

    def skip(self, run: Run) -> None:
        self.skipped += 1
        self.befall(run)

    def exception(self) -> BaseException:
        exception = client.exception_for([self._error])
        if not self.skipped:
            return exception
        runs, were = ("run", "was") if self.skipped == 1 else ("runs", "were")
        note = f"{self.skipped} {runs} queued behind it {were} skipped"
        if len(exception.args) == 1 and exception.args[0] == str(exception):
            exception.args = (f"{exception} ({note})",)
            if isinstance(exception, OpmeshError):
                exception.message = exception.args[0]
        if note not in str(exception):
            exception.add_note(f"{note}.")
        return exception


def own_error(answers: Sequence[Any], lost: bool, first: int = 0) -> common_pb2.Error | None:
    """The error among a run's answers that running it again would not mend, if there is one.

    What a function raised comes before what the collectives said. Where a replica has been `lost`,
    that may well be why its function found something unavailable. `first` is the rank of the
    replica whose answer comes first.
    """
    errors = [answer for answer in answers if isinstance(answer, common_pb2.Error)]
    errors = [error for error in errors if not lost or error.code != UNAVAILABLE]
    failed = (error for error in collective_errors(answers) if error.code != UNAVAILABLE)
    return next(itertools.chain(errors, (_explained(e, answers, first) for e in failed)), None)


def collective_errors(answers: Sequence[Any]) -> list[common_pb2.Error]:
    stopped = (answer.error for answer in answers if isinstance(answer, StepStopped))
    return [common_pb2.Error.FromString(error) for error in stopped if error]


def root_cause(errors: Iterable[common_pb2.Error]) -> common_pb2.Error:
    """One replica's failure interrupts the others, whose errors say only that."""
    return min(errors, key=lambda error: (INTERRUPTED in error.message, not error.task))


def too_few(squad: Squad, waiting: bool) -> UnavailableError:
    selector = squad.selector
    state = (
        f"The strategy has {len(squad.devices)} of the {selector.minimum} replicas that it needs"
    )
    if waiting:
        wait = f"{state}, and waits up to {selector.patience:g} s for more workers."
        return UnavailableError(f"{wait} {selector.shortage()}".rstrip())
    advice = (
        f"and no more came in {selector.patience:g} s. Start more workers and go on, or lower"
        if selector.patience
        else "and will get no more. Lower"
    )
    return UnavailableError(f"{state}, {advice} `min_replicas`.", squad.last_lost)


def too_many_losses(run: Run, squad: Squad) -> common_pb2.Error:
    causes = [answer for answer in run.calls if isinstance(answer, common_pb2.Error)]
    causes += collective_errors(run.calls)
    cause = root_cause(causes).message if causes else ""
    return error_codec.to_proto(
        UnavailableError(
            f"A run of {run.name} was in flight at {run.strikes} losses in a row, so it is not "
            "tried again: it may be what kills the workers, as by running out of memory. It was "
            f"not applied, and later runs can go on. {cause}",
            squad.last_lost,
        )
    )


def _explained(error: common_pb2.Error, answers: Sequence[Any], first: int) -> common_pb2.Error:
    """Says what the step did, where the replicas' collectives do not match."""
    if error.code != InvalidArgumentError.code.value[0] or error.pickled_exception:
        return error
    stopped = (a.doing if isinstance(a, StepStopped) else None for a in answers)
    doing = {rank: activity for rank, activity in enumerate(stopped, first) if activity}
    doing |= {
        r: Activity(ENDING, "") for r, a in enumerate(answers, first) if isinstance(a, StepDone)
    }
    forms = [each.buffers for each in doing.values() if each.buffers is not None]
    names = [name for form in forms for name in form if len({f.get(name) for f in forms}) > 1]
    deeds: dict[str, list[int]] = {}
    for rank, each in sorted(doing.items()):
        deeds.setdefault(_deed(each), []).append(rank)
    story = ", and ".join(f"{_replicas(ranks)} {deed}" for deed, ranks in deeds.items())
    if names:
        shapes = " and ".join(sorted({form.get(names[0], "absent") for form in forms}))
        error.message = (
            f"The step has left the buffer {names[0]} as {shapes} on different replicas. A "
            "persistent buffer must keep one shape and dtype on all. If it belongs to one "
            "replica's rows, register it with persistent=False."
        )
    elif len(deeds) > 1 or len(doing) < 2 or forms:
        error.message = (
            f"The replicas took different ways through the step: {story}. Every replica must call "
            "backward(), set_weight, all_reduce, all_gather and batch norm equally often, and in "
            "one order. To skip a batch, decide together, as in "
            '`if om.replica_context().all_reduce(loss.isnan(), op="max"): return`.'
        )
    else:
        error.message = f"The replicas' tensors do not match where {story}. {error.message}"
    return error


def _deed(activity: Activity) -> str:
    if activity.what == ENDING:
        return "had ended the step"
    what = "the end of backward()" if activity.what == BUFFERS else activity.what
    return f"came to {what} at {activity.where}"


def _replicas(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:4])) + ", ..." * (len(ranks) > 4)
    return f"replica{'s' * (len(ranks) > 1)} {listed}"
