"""Keeps count of the callers that have not shown the token, and picks which one has to go."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Strangers(Generic[T]):
    """A bounded set, which its owner guards.

    A newcomer always gets a place, or whoever filled the set first would lock everyone out. It
    takes that of the oldest from the host that has most, so a flood displaces only itself.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._hosts: dict[T, str] = {}
        self._by_host: dict[str, dict[T, None]] = {}

    def add(self, stranger: T, host: str) -> T | None:
        """Returns the one that has lost its place, if any. The caller must end that one."""
        displaced = None
        if len(self._hosts) >= self._most:
            displaced = next(iter(max(self._by_host.values(), key=len)))
            self.discard(displaced)
        self._hosts[stranger] = host
        self._by_host.setdefault(host, {})[stranger] = None
        return displaced

    def discard(self, stranger: T) -> None:
        if (host := self._hosts.pop(stranger, None)) is not None:
            del self._by_host[host][stranger]
            if not self._by_host[host]:
                del self._by_host[host]
