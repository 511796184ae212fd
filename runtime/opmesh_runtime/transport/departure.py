"""The going of either end of a link: by a loss, or in order."""

from __future__ import annotations

from collections.abc import Callable

from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import Promise, after_all

#: Why a worker that has left in order is gone, as a clause.
TOLD_TO_STOP = "it was told to stop"


def lost_error(task: str, reason: str) -> UnavailableError:
    hint = "" if reason == TOLD_TO_STOP else " Its log may say why."
    return UnavailableError(
        f"{short_task(task)} was lost ({reason}), and all that it held with it.{hint} "
        "Once it is back, or on another task, make the values again.",
        task,
    )


class DrainState:
    """It has no lock, since each access is atomic.

    Attributes:
        announced: Fails, with the error that will end the link, once the other end has said that
            it is leaving. Until then the link works as ever.
        declared: Whether this end has said so.
    """

    def __init__(self) -> None:
        self.announced: Promise[None] = Promise()
        self.declared = False
        self._holds: set[Promise[None]] = set()

    def hold(self) -> Promise[None]:
        """Asks the other end, should it be leaving, to stay until the result is resolved."""
        hold: Promise[None] = Promise()
        self._holds.add(hold)
        hold.on_done(self._holds.discard)
        return hold

    def hold_for(self, work: Callable[[], object]) -> None:
        """If the other end ever says that it is leaving, has it stay for that work."""

        def begin(_: object) -> None:
            hold = self.hold()

            def run() -> None:
                try:
                    work()
                finally:
                    hold.resolve(None)

            threads.spawn(run, "opmesh-drain")

        self.announced.on_done(begin)

    def after_holds(self, callback: Callable[[], object]) -> None:
        """The callback must not block."""
        after_all(list(self._holds), callback)
