"""`om.CancellationManager`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from opmesh._functions.function import Bound, Function, ManagerToken, function

T = TypeVar("T")


class CancellationManager:
    """Ends a set of calls at once.

    Example:
        >>> manager = om.CancellationManager()
        >>> future = manager.cancelable(time.sleep).submit(3600)
        >>> manager.cancel()
    """

    def __init__(self) -> None:
        self._token = ManagerToken()

    def __repr__(self) -> str:
        return f"<CancellationManager{', cancelled' if self._token.error else ''}>"

    def cancelable(self, f: Callable[..., T]) -> Function[T]:
        """An `om.function` whose calls, and the calls that those make, `cancel` ends."""
        return Bound(function(f), (), (self._token,))

    def cancel(self) -> None:
        """Makes every waiter raise CancelledError now. Later calls never start."""
        self._token.end()
