"""The pacing of every retry loop and polling loop."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

from opmesh_runtime.base.promise import Promise


class Backoff:
    """The pauses between the attempts of one loop, which one thread at a time may use.

    A pause is a `Promise.wait`, so it raises on Ctrl-C and when the current token is cancelled.

    Args:
        first: The first pause, in seconds.
        longest: The pause doubles up to this. By default it stays the same.
        timeout: No pause goes on past this many seconds from now.
        stop: The loop ends as soon as this settles.

    Example:
        for _ in Backoff(0.05, 1.0, timeout=10):
            if is_up():
                break
        else:
            raise TimeoutError
    """

    def __init__(
        self,
        first: float,
        longest: float = 0.0,
        *,
        timeout: float = math.inf,
        stop: Promise[Any] | None = None,
    ) -> None:
        self._first, self._longest = first, max(first, longest)
        self._stop = stop or Promise()
        self.reset(timeout)

    def reset(self, timeout: float = math.inf) -> None:
        """Starts again from the first pause, with a new timeout."""
        self._pause, self._deadline = self._first, time.monotonic() + timeout

    @property
    def remaining(self) -> float:
        """The seconds until the timeout, or 0 once it has passed."""
        return max(self._deadline - time.monotonic(), 0.0)

    def wait(self) -> bool:
        """Pauses, and says whether to make another attempt. The last one is at the timeout."""
        if not (remaining := self.remaining):
            return False
        pause, self._pause = self._pause, min(2 * self._pause, self._longest)
        return not self._stop.wait(min(pause, remaining))

    def __iter__(self) -> Iterator[None]:
        """Yields before each attempt. The first is made at once, whatever the timeout."""
        yield
        while self.wait():
            yield
