"""Starts the collectives that share an ordering token in the order of their arrival."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.promise import Promise


class OrderingTurn:
    def __init__(self, queues: OrderingQueues, key: Hashable) -> None:
        self._queues = queues
        self.key = key
        #: Resolves once all the turns before it have ended.
        self.up: Promise[None] = Promise()
        self.ended = False

    def end(self) -> None:
        """May be called before it is up, and again."""
        self._queues.end(self)


class OrderingSlot(NamedTuple):
    """A collective's two turns. Neither lasts until an earlier one has *finished*, so members may
    issue different instances in different orders.
    """

    #: Among all that share the token. It ends once the member has asked to join, or announced.
    start: OrderingTurn
    #: Among those that have its keys too, since the order of their announcements pairs them.
    announcement: OrderingTurn

    def leave(self) -> None:
        self.start.end()
        self.announcement.end()


class OrderingQueues:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards `_queues`, and each turn's `ended`.
        self._queues: dict[Hashable, deque[OrderingTurn]] = {}

    def reserve(self, context: int, device: str, spec: CollectiveSpec) -> OrderingSlot | None:
        if not spec.ordering_token:
            return None
        line = (context, device, spec.ordering_token)
        slot = OrderingSlot(
            OrderingTurn(self, line), OrderingTurn(self, (line, spec.group_key, spec.instance_key))
        )
        with self._lock:
            for turn in slot:
                waiting = self._queues.setdefault(turn.key, deque())
                waiting.append(turn)
                if len(waiting) == 1:
                    turn.up.resolve(None)
        return slot

    def end(self, turn: OrderingTurn) -> None:
        with self._lock:
            if turn.ended:
                return
            turn.ended = True
            waiting = self._queues[turn.key]
            while waiting and waiting[0].ended:
                waiting.popleft()
            if waiting:
                waiting[0].up.resolve(None)
            else:
                del self._queues[turn.key]
