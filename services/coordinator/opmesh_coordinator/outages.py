"""Tells when the coordinator itself is out of touch. A state machine: no I/O, lock or clock."""

from __future__ import annotations


class OutageDetector:
    """Streams that break while the coordinator is frozen or cut off say nothing of their callers.

    It takes itself for cut off when several callers all keep silent, although it asks them to
    speak. A single silent caller is as likely to be at fault, and gets the blame.

    Attributes:
        now: As of the latest event.
        cause: While the coordinator is out of touch, a clause that says how it knows.
    """

    def __init__(self, stall: float, now: float) -> None:
        self._stall = stall
        self.now = self._heard = now
        self.cause = ""

    @property
    def wants_roll_call(self) -> bool:
        """Whether it is time to ask some callers for a sign of life."""
        return self.now - self._heard > self._stall / 10

    def advance(self, now: float, callers: int) -> None:
        """Precedes every event. `callers` counts the workers and clients that are connected."""
        gap, self.now = now - self.now, now
        if gap > self._stall:
            self.cause, self._heard = self.cause or f"did not run for {gap:.1f} s", now
        elif not self.cause and callers < 2:
            self._heard = now
        elif not self.cause and now - self._heard > self._stall:
            self.cause = f"has heard from nobody for {now - self._heard:.1f} s"

    def hear(self) -> None:
        """A request has arrived."""
        self.cause, self._heard = "", self.now
