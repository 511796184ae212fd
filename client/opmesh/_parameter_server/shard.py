"""One server's part of a bundle."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from opmesh._parameter_server.journal import Entry, Journal
from opmesh._parameter_server.ledger import Ledger
from opmesh._parameter_server.messages import Key, News, Outcome, Step, Turn, Update, Write
from opmesh._parameter_server.receipts import receipt_for
from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import WAIT_SLICE


class Shard:
    """Each caller holds `turn()` for its whole call, which guards all the fields."""

    def __init__(
        self,
        tensors: dict[int, torch.Tensor],
        tables: set[int],
        classes: list[type[Optimizer]],
        states: list[dict[int, Any]],
        blueprint: Any,
    ) -> None:
        self._id, self._lock = random_id(), threading.Lock()
        self.tensors, self.blueprint = tensors, blueprint
        #: For each optimizer, the state of each parameter that is here.
        self.states = states
        self._tables, self._classes = tables, classes
        self._cells: dict[Key, bytes] = {}
        self._clock = itertools.count(1)
        self._stamps: dict[Key, int] = dict.fromkeys(tensors.keys() - tables, 0)
        self._journal, self._ledger = Journal(), Ledger()
        self._account()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=WAIT_SLICE):
            check_cancelled()
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                yield
        finally:
            self._lock.release()

    def read(
        self, known: dict[Key, int], turn: Turn | None, keys: Iterable[Key] | None = None
    ) -> News:
        """What differs from the `known` stamps, as it was before that turn. Never a table."""
        earlier = self._journal.before(turn)
        news: News = {}
        for key in self._stamps if keys is None else keys:
            stamp, value = earlier[key] if key in earlier else self._present(key)
            if value is not None and stamp != known.get(key):
                news[key] = stamp, value
        return news

    def cells(self) -> News:
        return self.read({}, None, self._cells)

    def rows(
        self, slot: int, ids: torch.Tensor, turn: Turn | None, limit: tuple[float, float] | None
    ) -> torch.Tensor:
        """`ids` are sorted. `limit` has a `max_norm`, which a lookup imposes, and its type."""
        table = self.tensors[slot]
        if limit is not None and not self._journal.has_passed(turn):
            torch.embedding_renorm_(table, ids, *limit)
        return self._journal.rows_before(turn, slot, ids, table[ids])

    def update(self, update: Update, known: dict[Key, int], wanted: list[int]) -> Outcome:
        """Applies it, unless its turn has been had. The news is of the `wanted` slots after it."""
        turn = update.turn
        if turn is None:
            self._journal.clear()
            return self._apply(update, known, wanted, Entry(None))
        if turn.scheduled:
            return self._update_once(update, known, wanted)
        self._journal.forget(update.oldest)
        if not self._journal.has_passed(turn):
            entry = Entry(turn)
            entry.settings = self._apply(update, known, [], entry).settings
            self._journal.add(entry)
        news = self.read(known, Turn(turn.run, turn.write + 1), wanted)
        return Outcome(news, settings=self._journal.settings(turn))

    def touch(self) -> None:
        """Its tensors have been written through handles."""
        self._journal.clear()
        for slot in self.tensors.keys() - self._tables:
            self._stamps[slot] = next(self._clock)

    def _update_once(self, update: Update, known: dict[Key, int], wanted: list[int]) -> Outcome:
        """A scheduled function's, which an earlier attempt may have made."""
        turn, step = update.turn, update.step
        assert turn is not None and update.ticket is not None
        receipt = receipt_for(update.ticket, self._id)
        if turn.write >= receipt.applied:
            self._journal.make_room(turn)
            outcome = self._apply(update, known, [], entry := Entry(turn))
            if outcome.conflict:
                return outcome
            self._journal.add(entry)
            receipt.applied = turn.write + 1
            if step is not None:
                receipt.settings[step.optimizer] = outcome.settings
        news = self.read(known, turn._replace(write=turn.write + 1), wanted)
        return Outcome(news, settings=step and receipt.settings.get(step.optimizer))

    def _apply(
        self, update: Update, known: dict[Key, int], wanted: list[int], entry: Entry
    ) -> Outcome:
        cells, racing = update.cells or {}, entry.turn is None or entry.turn.scheduled
        if racing and any(self._stamps.get(cell) != known.get(cell) for cell in cells):
            return Outcome(self.read(known, None, self._cells), conflict=True)
        for slot, write in (update.writes or {}).items():
            self._write(slot, write, entry)
        for cell, data in cells.items():
            self._stamp(cell, entry)
            self._cells[cell] = data
        if update.assignment is not None:
            slot, method, operand = update.assignment
            self._stamp(slot, entry)
            getattr(self.tensors[slot], method)(operand)
        for optimizer, state in (update.states or {}).items():
            self.states[optimizer] = state
        settings = update.step and self._step(update.step, entry)
        self._account()
        return Outcome(self.read(known, None, wanted), settings=settings)

    def _account(self) -> None:
        states = [state for optimizer in self.states for state in optimizer.values()]
        self._ledger.enter([*self.tensors.values(), *tree_leaves(states)])

    def _write(self, slot: int, write: Write, entry: Entry) -> None:
        tensor, overtaken = self.tensors[slot], self._stamps[slot] != write.stamp
        self._stamp(slot, entry)
        if (tensor.shape, tensor.dtype) != (write.value.shape, write.value.dtype):
            self.tensors[slot] = write.value.clone()
        elif overtaken and write.difference is not None:
            # A change from or to an infinity is no increment, so there the later write wins.
            tensor.copy_(
                (tensor + write.difference).where(write.difference.isfinite(), write.value)
            )
        else:
            tensor.copy_(write.value)

    def _step(self, step: Step, entry: Entry) -> list[dict[str, Any]]:
        """The optimizer is made for this step, from the caller's settings and the state here."""
        slots = [slot for group in step.groups for slot in group["params"]]
        parameters = {slot: torch.nn.Parameter(self.tensors[slot]) for slot in slots}
        states = self.states[step.optimizer]
        for slot, gradient in step.gradients.items():
            parameters[slot].grad = gradient
            if slot in self._tables:
                entry.keep_rows(
                    slot, self.tensors[slot], [gradient, *states.get(slot, {}).values()]
                )
            else:
                self._stamp(slot, entry)
        groups = [{**g, "params": [parameters[slot] for slot in g["params"]]} for g in step.groups]
        state = collections.defaultdict(
            dict, {parameters[s]: states[s] for s in states.keys() & slots}
        )
        kind = self._classes[step.optimizer]
        optimizer = kind.__new__(kind)
        Optimizer.__setstate__(
            optimizer, {**step.attributes, "param_groups": groups, "state": state}
        )
        before = [dict(settings) for settings in (*groups, vars(optimizer))]
        optimizer.step()
        for slot, parameter in parameters.items():
            self.tensors[slot] = parameter.detach()  # It may have assigned to `.data`.
            if parameter in optimizer.state:
                states[slot] = optimizer.state[parameter]
        return [
            {name: value for name, value in new.items() if old.get(name, old) is not value}
            for old, new in zip(before, (*groups, vars(optimizer)), strict=True)
        ]

    def _present(self, key: Key) -> tuple[int, Any]:
        value = self.tensors[key] if isinstance(key, int) else self._cells.get(key)
        return self._stamps.get(key, 0), value

    def _stamp(self, key: Key, entry: Entry) -> None:
        """Before the key is written."""
        entry.keep(key, *self._present(key))
        self._stamps[key] = next(self._clock)
