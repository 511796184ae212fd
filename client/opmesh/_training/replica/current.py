"""The run of a replica that the calling code is inside, under its full type."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

from opmesh._session import call_context

if TYPE_CHECKING:
    from opmesh._training.replica.run_context import RunContext

current_replica = cast("ContextVar[RunContext | None]", call_context.current_replica)


def current_run() -> RunContext:
    run = current_replica.get()
    assert run is not None
    return run
