"""Which clients' contexts are live. A state machine: no I/O, no lock and no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass

from opmesh_runtime.base.errors import FailedPreconditionError, NotFoundError, UnavailableError
from opmesh_runtime.base.ids import RecentIds
from opmesh_runtime.membership.view import namespace_of


@dataclass(frozen=True)
class AnnounceContexts:
    """Tell every worker which contexts are live, and which have just ended."""

    live: tuple[int, ...]
    ended: tuple[int, ...] = ()


@dataclass(frozen=True)
class ConfirmAttach:
    """Tell the stream that its context is listed."""

    stream: int


@dataclass(frozen=True)
class EndStream:
    """End the stream, because its context has ended or has another stream."""

    stream: int
    superseded: bool


@dataclass(frozen=True)
class EndNamespace:
    """The namespace's last context has ended."""

    namespace: str


Action = AnnounceContexts | ConfirmAttach | EndStream | EndNamespace


@dataclass
class ContextRecord:
    namespace: str
    lease: float
    #: Which program it is, for people.
    client: str
    #: The id of the submitted job whose client it is, if any.
    job: str = ""
    #: Exactly one of these two is in force.
    stream: int | None = None
    expires: float = math.inf


class Contexts:
    """The state machine of live contexts.

    Each event returns the actions to take, in order. One that raises has changed nothing.
    """

    def __init__(self) -> None:
        self.records: dict[int, ContextRecord] = {}
        self.ended = RecentIds()
        self._grace_ends = -math.inf

    @property
    def live(self) -> tuple[int, ...]:
        return tuple(self.records)

    @property
    def deadline(self) -> float:
        """When `tick` next has something to do."""
        first = min((context.expires for context in self.records.values()), default=math.inf)
        return max(first, self._grace_ends)

    def attach(
        self, stream: int, id: int, lease: float, namespace: str, client: str = "", job: str = ""
    ) -> list[Action]:
        self._check_not_ended(id)
        actions: list[Action] = []
        context = self.records.get(id)
        if context is None:
            context = self.records[id] = ContextRecord(
                namespace_of(id, namespace), lease, client, job
            )
            actions.append(AnnounceContexts(self.live))
        elif context.stream is not None:
            actions.append(EndStream(context.stream, superseded=True))
        context.stream, context.expires, context.lease = stream, math.inf, lease
        return [*actions, ConfirmAttach(stream)]

    def disconnect(self, stream: int, now: float) -> None:
        for context in self.records.values():
            if context.stream == stream:
                context.stream, context.expires = None, now + context.lease

    def detach(self, id: int) -> list[Action]:
        # Workers are told even of an unknown one, which an earlier coordinator may have listed.
        return [] if id in self.ended else self._end([id])

    def end_job(self, job: str) -> list[Action]:
        ids = [id for id, context in self.records.items() if context.job == job]
        return self._end(ids) if ids else []

    def stall(self, recovery_ends: float) -> None:
        """The coordinator was out of touch for a while, in which no client could come back."""
        self._grace_ends = recovery_ends

    def tick(self, now: float) -> list[Action]:
        if now < self._grace_ends:
            return []
        expired = [id for id, context in self.records.items() if context.expires <= now]
        return self._end(expired) if expired else []

    def stream_of(self, id: int, recovering: bool) -> int:
        """The stream on which the context's client listens."""
        self._check_not_ended(id)
        context = self.records.get(id)
        if context is None and not recovering:
            raise NotFoundError(
                f"The coordinator knows no context {id:x}, so it cannot reach that client. "
                f"A client must be connected with `om.connect` for workers to reach it."
            )
        if context is None or context.stream is None:
            raise UnavailableError(
                f"The client of context {id:x} is not connected to the coordinator now. "
                f"Check that it is still running."
            )
        return context.stream

    def _end(self, ids: list[int]) -> list[Action]:
        ended = [self.records.pop(id) for id in ids if id in self.records]
        for id in ids:
            self.ended.add(id)
        emptied = {c.namespace for c in ended} - {c.namespace for c in self.records.values()}
        return [
            AnnounceContexts(self.live, tuple(ids)),
            *(EndStream(c.stream, superseded=False) for c in ended if c.stream is not None),
            *map(EndNamespace, sorted(emptied)),
        ]

    def _check_not_ended(self, id: int) -> None:
        if id in self.ended:
            raise FailedPreconditionError(
                f"Context {id:x} has ended: it was closed, or its client was away for longer than "
                f"its lease. Its tensors are gone. Call `om.reset()`, and connect again."
            )
