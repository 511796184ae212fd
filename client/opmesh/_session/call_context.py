"""Which function's body, and which run of a strategy, the calling code is inside."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable

    from opmesh._session.client import Client
    from opmesh._session.executor import Executor
    from opmesh_runtime.devices.device import Device


class ActiveBody(Protocol):
    """What the layers below `_execution` need of its `BodyContext`."""

    client: Client
    home: str
    device: Device
    core: Device | None
    executor: Executor
    executors: list[Executor]
    read_only: list[Callable[[], bool]]

    def owns(self, lane: int) -> bool: ...


class RunId(NamedTuple):
    """Names one attempt at a run. All its replicas have the same."""

    controller: int
    group: int
    number: int


class ActiveReplica(Protocol):
    """What the layers below `_training` need of its `RunContext`."""

    @property
    def id(self) -> RunId: ...

    @property
    def replica_id(self) -> int: ...

    @property
    def mode(self) -> object: ...

    @property
    def trial(self) -> object | None: ...

    @property
    def borrowed(self) -> bool: ...


# The layers that define those classes have the same two variables under their full types.
current_body: ContextVar[ActiveBody | None] = ContextVar("opmesh_body", default=None)
current_replica: ContextVar[ActiveReplica | None] = ContextVar("opmesh_replica", default=None)


class TrialEnded(BaseException):
    """The end of a step that was only being tried. It passes the step's `except Exception`."""


def leaves_no_trace() -> bool:
    """Whether this is a step's trial, or its run on a borrowed row, whose writes are dropped."""
    run = current_replica.get()
    return run is not None and (run.trial is not None or run.borrowed)


def end_any_trial() -> None:
    """Ends a step's trial before something that could be neither dropped nor taken back."""
    if (run := current_replica.get()) is not None and run.trial is not None:
        raise TrialEnded
