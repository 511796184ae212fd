"""Work that the client keeps queued itself, which waits for an executor must cover too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol


class Backlog(Protocol):
    def drain(self) -> None:
        """Waits for all of it, and leaves its failure to be reported later."""

    def settle(self) -> BaseException | None:
        """Waits for all of it. If a failure has not been reported, the result is its report."""


def settle(backlogs: Iterable[Backlog]) -> list[BaseException]:
    return [error for backlog in list(backlogs) if (error := backlog.settle()) is not None]
