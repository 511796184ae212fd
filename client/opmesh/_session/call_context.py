"""Which function's body, and which run of a strategy, the calling code is inside."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opmesh._execution.body import BodyContext
    from opmesh._training.replica.run_context import RunContext

current_body: ContextVar[BodyContext | None] = ContextVar("opmesh_body", default=None)
current_replica: ContextVar[RunContext | None] = ContextVar("opmesh_replica", default=None)


class TrialEnded(BaseException):
    """Unwinds a step that was only being tried, past any `except Exception` of its own."""


def current_run() -> RunContext:
    run = current_replica.get()
    assert run is not None
    return run


def leaves_no_trace() -> bool:
    """Whether this is a step's trial, or its run on a borrowed row, whose writes are dropped."""
    run = current_replica.get()
    return run is not None and (run.trial is not None or run.borrowed)


def end_any_trial() -> None:
    """Before something that could be neither dropped nor taken back."""
    if (run := current_replica.get()) is not None and run.trial is not None:
        raise TrialEnded
