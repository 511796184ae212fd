"""How one call's reads and writes are ordered among those of other calls."""

from __future__ import annotations

import torch

from opmesh._parameter_server.messages import Turn, Update
from opmesh._parameter_server.receipts import Ticket
from opmesh._session.inside import end_any_trial
from opmesh._training.replica.context import ReplicaContext
from opmesh._training.replica.run_context import RunContext


class Turns:
    """A scheduled function's have no order among others': it reads the present."""

    #: Changes when a working copy may have been rolled back behind its own back.
    generation = 0
    #: A scheduled function's, under which its working copies number their writes.
    ticket: Ticket | None = None

    def now(self) -> Turn | None:
        return None

    def take(self) -> Update:
        """An empty update, for the next write."""
        return Update()


class ScheduledTurns(Turns):
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket


class RunTurns(Turns):
    """Every replica makes each of a run's writes, and a server applies the first that comes.

    So nothing after the gradients' averaging needs another replica, and the loss of one cannot
    stop an update half-way.
    """

    def __init__(self, context: RunContext, run: int, oldest: int) -> None:
        self.generation = context.group.assignment.key
        self._context, self._run, self._oldest = context, run, oldest
        self._writes = 0

    def now(self) -> Turn:
        return Turn(self._run, self._writes)

    def take(self) -> Update:
        end_any_trial()
        group = self._context.group
        if group.size > 1 and not group.count:
            # A write lets the servers forget earlier runs, so all must have finished those.
            ReplicaContext(self._context).all_reduce(torch.zeros(()))
        turn = self.now()
        self._writes += 1
        return Update(turn, self._oldest)
