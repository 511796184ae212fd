"""Starts the collectives that share an ordering token in the order of their arrival."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.promise import Promise


class Turn:
    def __init__(self, lines: Lines, key: Hashable) -> None:
        self._lines = lines
        self.key = key
        #: Resolves once all the turns before it have ended.
        self.up: Promise[None] = Promise()
        self.ended = False

    def end(self) -> None:
        """May be called before it is up, and again."""
        self._lines.end(self)


class Place(NamedTuple):
    """A collective's two turns. Neither lasts until an earlier one has *finished*, so members may
    issue different instances in different orders.
    """

    #: Among all that share the token. It ends once the member has asked to join, or announced.
    start: Turn
    #: Among those that have its keys too, since the order of their announcements pairs them.
    announcement: Turn

    def leave(self) -> None:
        self.start.end()
        self.announcement.end()


class Lines:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards `_lines`, and each turn's `ended`.
        self._lines: dict[Hashable, deque[Turn]] = {}

    def reserve(self, context: int, device: str, spec: CollectiveSpec) -> Place | None:
        if not spec.ordering_token:
            return None
        line = (context, device, spec.ordering_token)
        place = Place(Turn(self, line), Turn(self, (line, spec.group_key, spec.instance_key)))
        with self._lock:
            for turn in place:
                waiting = self._lines.setdefault(turn.key, deque())
                waiting.append(turn)
                if len(waiting) == 1:
                    turn.up.resolve(None)
        return place

    def end(self, turn: Turn) -> None:
        with self._lock:
            if turn.ended:
                return
            turn.ended = True
            waiting = self._lines[turn.key]
            while waiting and waiting[0].ended:
                waiting.popleft()
            if waiting:
                waiting[0].up.resolve(None)
            else:
                del self._lines[turn.key]
