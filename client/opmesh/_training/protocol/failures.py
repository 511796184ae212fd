"""Tells a step's own failure from a loss, and words the errors that a strategy reports."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from opmesh._training.protocol.messages import (
    BUFFERS,
    ENDING,
    INTERRUPTED,
    Activity,
    StepDone,
    StepStopped,
)
from opmesh._training.protocol.run_log import LogEntry
from opmesh_protos.v1.common_pb2 import Error
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import without_advice
from opmesh_runtime.base.errors import (
    CancelledError,
    DataLossError,
    InvalidArgumentError,
    OpmeshError,
    ResourceExhaustedError,
    UnavailableError,
)

UNAVAILABLE, CANCELLED = UnavailableError.code.value[0], CancelledError.code.value[0]
DATA_LOSS, NO_ROOM = DataLossError.code.value[0], ResourceExhaustedError.code.value[0]


def own_error(answers: Sequence[Any], lost: bool, first: int = 0) -> Error | None:
    """The error among a run's answers that running it again would not mend, if there is one.

    What a function raised comes before what the collectives said. Where a replica has been `lost`,
    that may well be why its function found something unavailable. `first` is the rank of the
    replica whose answer comes first.
    """
    errors = [answer for answer in answers if isinstance(answer, Error)]
    errors = [error for error in errors if not lost or error.code != UNAVAILABLE]
    failed = (error for error in collective_errors(answers) if error.code != UNAVAILABLE)
    return next(itertools.chain(errors, (_explained(e, answers, first) for e in failed)), None)


def collective_errors(answers: Sequence[Any]) -> list[Error]:
    stopped = (answer.error for answer in answers if isinstance(answer, StepStopped))
    return [Error.FromString(error) for error in stopped if error]


def root_cause(errors: Iterable[Error]) -> Error:
    """One replica's failure interrupts the others, whose errors say only that."""
    return min(errors, key=lambda error: (INTERRUPTED in error.message, not error.task))


def too_few(count: int, minimum: int, waited: float, last_lost: str | None) -> Error:
    advice = (
        f"and no more came in {waited:g} s. Start more workers and go on, or lower"
        if waited
        else "and will get no more. Lower"
    )
    return _unavailable(f"{shortfall(count, minimum)}, {advice} `min_replicas`.", last_lost)


def shortfall(count: int, minimum: int) -> str:
    return f"The strategy has {count} of the {minimum} replicas that it needs"


def too_many_losses(run: LogEntry, last_lost: str | None) -> Error:
    causes = [answer for answer in run.answers if isinstance(answer, Error)]
    causes += collective_errors(run.answers)
    cause = root_cause(causes).message if causes else ""
    return _unavailable(
        f"A run of {run.name} was in flight at {run.failure_count} losses in a row, so it is not "
        "tried again: it may be what kills the workers, as by running out of memory. It was "
        f"not applied, and later runs can go on. {cause}",
        last_lost,
    )


def shards_lost(cause: Error, redundancy: int, last_lost: str | None) -> Error:
    return _unavailable(
        f"{cause.message} The strategy has redundancy={redundancy}, so it can lose {redundancy} "
        f"worker{'s' * (redundancy != 1)} at once, and no more. Make a new strategy, and restore a "
        "checkpoint.",
        last_lost,
    )


def no_state(last_lost: str | None, sharded: bool) -> Error:
    if sharded:
        return _unavailable(
            "The replicas were stopped in the middle of an update that cannot be undone, so the "
            "model is not used. Make a new strategy, and restore a checkpoint.",
            last_lost,
        )
    return _unavailable(
        "No replica with a whole state is left: each was lost, or was stopped after its step had "
        "changed the parameters. Make a new strategy, and restore a checkpoint.",
        last_lost,
    )


def fatal_loss(
    losses: Sequence[OpmeshError], answers: Sequence[Any], elastic: bool, advice: str
) -> Error:
    """For a loss that the strategy cannot go on from. An empty `advice` stands for the usual."""
    errors = [*map(error_codec.to_proto, losses), *collective_errors(answers)]
    errors += [answer for answer in answers if isinstance(answer, Error)]
    error = Error()
    error.CopyFrom(root_cause(errors))
    if error.code == UNAVAILABLE:
        why = "Every replica is lost" if elastic else "This strategy is not elastic"
        usual = f"{why}, so it cannot go on: make a new one, and restore a checkpoint."
        error.message = f"{advice or usual} {without_advice(error.message)}"
    return error


def _unavailable(message: str, task: str | None) -> Error:
    return error_codec.to_proto(UnavailableError(message, task))


def _explained(error: Error, answers: Sequence[Any], first: int) -> Error:
    """Says what the step did, where the replicas' collectives do not match."""
    if error.code != InvalidArgumentError.code.value[0] or error.pickled_exception:
        return error
    stopped = (a.doing if isinstance(a, StepStopped) else None for a in answers)
    doing = {rank: activity for rank, activity in enumerate(stopped, first) if activity}
    doing |= {
        r: Activity(ENDING, "") for r, a in enumerate(answers, first) if isinstance(a, StepDone)
    }
    forms = [each.buffers for each in doing.values() if each.buffers is not None]
    known = dict.fromkeys(name for form in forms for name in form)
    names = [name for name in known if len({form.get(name) for form in forms}) > 1]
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
