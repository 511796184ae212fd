"""One server's part of a server state, and the log of what has been overwritten in it."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from opmesh._parameter_server.exactly_once import progress_of
from opmesh._parameter_server.messages import (
    Delta,
    Key,
    OptimizerStep,
    ShardUpdate,
    TensorWrite,
    UpdateResult,
    WriteId,
)
from opmesh._session.ambient import current_client
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import WAIT_SLICE, check_cancelled
from opmesh_runtime.compat.dispatch import no_autocast
from opmesh_runtime.compat.pytree import tree_leaves
from opmesh_runtime.compat.tensor import sparse_indices
from opmesh_runtime.engine.handles import HandleTable

#: How much the undo log keeps of a scheduled function's writes before its latest.
_EARLIER_BYTES = 16 << 20
_EARLIER_WRITES = 64


class ServerShard:
    """Some tensors of a server state, their optimizer state, and perhaps its Python state.

    Each caller holds `locked()` for its whole call, which guards all the attributes.
    """

    def __init__(
        self,
        tensors: dict[int, torch.Tensor],
        tables: set[int],
        classes: list[type[Optimizer]],
        states: list[dict[int, Any]],
        skeleton: Any,
    ) -> None:
        self._id, self._lock = random_id(), threading.Lock()
        self.tensors, self.skeleton = tensors, skeleton
        #: For each optimizer, the state of each parameter that is here.
        self.states = states
        self._tables, self._classes = tables, classes
        self._fields: dict[Key, bytes] = {}
        self._clock = itertools.count(1)
        self._versions: dict[Key, int] = dict.fromkeys(tensors.keys() - tables, 0)
        self._undo_log, self._memory = UndoLog(), _MemoryAccount()
        self._account()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=WAIT_SLICE):
            check_cancelled()
        try:
            with torch.no_grad(), no_autocast():
                yield
        finally:
            self._lock.release()

    def read(
        self, known: dict[Key, int], write_id: WriteId | None, keys: Iterable[Key] | None = None
    ) -> Delta:
        """What differs from the `known` versions, as it was before that write. Never a table."""
        earlier = self._undo_log.before(write_id)
        delta: Delta = {}
        for key in self._versions if keys is None else keys:
            version, value = earlier[key] if key in earlier else self._current(key)
            if value is not None and version != known.get(key):
                delta[key] = version, value
        return delta

    def fields(self) -> Delta:
        return self.read({}, None, self._fields)

    def rows(
        self,
        slot: int,
        ids: torch.Tensor,
        write_id: WriteId | None,
        limit: tuple[float, float] | None,
    ) -> torch.Tensor:
        """A table's rows at the sorted `ids`. `limit` is the lookup's `max_norm` and its type."""
        table = self.tensors[slot]
        if limit is not None and not self._undo_log.has_passed(write_id):
            torch.embedding_renorm_(table, ids, *limit)
        return self._undo_log.rows_before(write_id, slot, ids, table[ids])

    def update(self, update: ShardUpdate, known: dict[Key, int], wanted: list[int]) -> UpdateResult:
        """Applies the update unless it is a repeat, and then reads the `wanted` slots."""
        write_id = update.write_id
        if write_id is None:
            self._undo_log.clear()
            return self._apply(update, known, wanted, UndoRecord(None))
        if write_id.scheduled:
            return self._update_once(update, known, wanted)
        self._undo_log.forget(update.oldest)
        if not self._undo_log.has_passed(write_id):
            entry = UndoRecord(write_id)
            entry.settings = self._apply(update, known, [], entry).settings
            self._undo_log.add(entry)
        delta = self.read(known, WriteId(write_id.run, write_id.write + 1), wanted)
        return UpdateResult(delta, settings=self._undo_log.settings(write_id))

    def touch(self) -> None:
        """Notes that the tensors have been written through handles."""
        self._undo_log.clear()
        for slot in self.tensors.keys() - self._tables:
            self._versions[slot] = next(self._clock)

    def _update_once(
        self, update: ShardUpdate, known: dict[Key, int], wanted: list[int]
    ) -> UpdateResult:
        """Applies a scheduled function's update, unless an earlier attempt has made it."""
        write_id, step = update.write_id, update.step
        assert write_id is not None and update.attempt is not None
        progress = progress_of(update.attempt, self._id)
        if write_id.write >= progress.applied:
            self._undo_log.make_room(write_id)
            outcome = self._apply(update, known, [], entry := UndoRecord(write_id))
            if outcome.conflict:
                return outcome
            self._undo_log.add(entry)
            progress.applied = write_id.write + 1
            if step is not None:
                progress.settings[step.optimizer] = outcome.settings
        delta = self.read(known, write_id._replace(write=write_id.write + 1), wanted)
        return UpdateResult(delta, settings=step and progress.settings.get(step.optimizer))

    def _apply(
        self, update: ShardUpdate, known: dict[Key, int], wanted: list[int], entry: UndoRecord
    ) -> UpdateResult:
        fields, racing = update.fields or {}, entry.write_id is None or entry.write_id.scheduled
        if racing and any(self._versions.get(field) != known.get(field) for field in fields):
            return UpdateResult(self.read(known, None, self._fields), conflict=True)
        for slot, write in (update.writes or {}).items():
            self._write(slot, write, entry)
        for field, data in fields.items():
            self._bump_version(field, entry)
            self._fields[field] = data
        if update.assignment is not None:
            slot, method, operand = update.assignment
            self._bump_version(slot, entry)
            getattr(self.tensors[slot], method)(operand)
        for optimizer, state in (update.states or {}).items():
            self.states[optimizer] = state
        settings = update.step and self._step(update.step, entry)
        self._account()
        return UpdateResult(self.read(known, None, wanted), settings=settings)

    def _account(self) -> None:
        states = [state for optimizer in self.states for state in optimizer.values()]
        self._memory.track([*self.tensors.values(), *tree_leaves(states)])

    def _write(self, slot: int, write: TensorWrite, entry: UndoRecord) -> None:
        tensor, overtaken = self.tensors[slot], self._versions[slot] != write.version
        self._bump_version(slot, entry)
        if (tensor.shape, tensor.dtype) != (write.value.shape, write.value.dtype):
            self.tensors[slot] = write.value.clone()
        elif overtaken and write.difference is not None:
            # A change from or to an infinity is no increment, so there the later write wins.
            finite = write.difference.isfinite()
            tensor.copy_((tensor + write.difference).where(finite, write.value))
        else:
            tensor.copy_(write.value)

    def _step(self, step: OptimizerStep, entry: UndoRecord) -> list[dict[str, Any]]:
        """Steps a new optimizer that has the caller's settings and this shard's state."""
        slots = [slot for group in step.groups for slot in group["params"]]
        parameters = {slot: torch.nn.Parameter(self.tensors[slot]) for slot in slots}
        states = self.states[step.optimizer]
        for slot, gradient in step.gradients.items():
            parameters[slot].grad = gradient
            if slot in self._tables:
                movers = [gradient, *states.get(slot, {}).values()]
                entry.keep_rows(slot, self.tensors[slot], movers)
            else:
                self._bump_version(slot, entry)
        groups = [{**g, "params": [parameters[slot] for slot in g["params"]]} for g in step.groups]
        known = {parameters[slot]: states[slot] for slot in states.keys() & slots}
        state = collections.defaultdict(dict, known)
        kind = self._classes[step.optimizer]
        optimizer = kind.__new__(kind)
        attributes = {**step.attributes, "param_groups": groups, "state": state}
        Optimizer.__setstate__(optimizer, attributes)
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

    def _current(self, key: Key) -> tuple[int, Any]:
        value = self.tensors[key] if isinstance(key, int) else self._fields.get(key)
        return self._versions.get(key, 0), value

    def _bump_version(self, key: Key, entry: UndoRecord) -> None:
        """Logs the key's value and gives it a new version. Call it before writing the key."""
        entry.keep(key, *self._current(key))
        self._versions[key] = next(self._clock)


class UndoRecord:
    """What one update has overwritten. It keeps nothing for an update with no `WriteId`."""

    def __init__(self, write_id: WriteId | None) -> None:
        self.write_id = write_id
        self.values: Delta = {}
        #: For each table, sorted ids and their rows.
        self.rows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.settings: list[dict[str, Any]] | None = None

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the record, which must be complete."""
        kept = [value for _, value in (*self.values.values(), *self.rows.values())]
        return sum(each.nbytes if torch.is_tensor(each) else len(each or b"") for each in kept)

    def keep(self, key: Key, version: int, value: Any) -> None:
        if self.write_id is not None and key not in self.values:
            self.values[key] = version, value.clone() if isinstance(value, torch.Tensor) else value

    def keep_rows(self, slot: int, table: torch.Tensor, movers: list[Any]) -> None:
        """A step moves the rows of its gradient, and those of any sparse momentum."""
        if self.write_id is not None:
            sparse = [t for t in movers if isinstance(t, torch.Tensor) and t.is_sparse]
            ids = torch.cat([sparse_indices(tensor)[0] for tensor in sparse]).unique()
            self.rows[slot] = ids, table[ids]


class UndoLog:
    """What a shard's latest runs, or the latest scheduled function to write, have overwritten.

    A run that is replayed, or a replica that is behind the others, may find some of the run's
    writes applied already. It reads the values from before them, so it works out the same writes,
    and each server takes those that it still lacks. A scheduled function that runs again does the
    same, unless another has written since, and then no single process's result is there to match.

    The shard's lock guards the log.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[WriteId, UndoRecord]] = []
        self._latest = WriteId(0, 0)

    def add(self, entry: UndoRecord) -> None:
        assert entry.write_id is not None
        self._entries.append((entry.write_id, entry))
        if not entry.write_id.scheduled:
            self._latest = entry.write_id

    def has_passed(self, write_id: WriteId | None) -> bool:
        return write_id is not None and not write_id.scheduled and write_id <= self._latest

    def forget(self, oldest: int) -> None:
        """Drops all but the records of the runs from `oldest` on. Call it before a run's write."""
        self._entries = [(t, e) for t, e in self._entries if not t.scheduled and t.run >= oldest]

    def make_room(self, write_id: WriteId) -> None:
        """Keeps only this function's latest records. Call it before a scheduled write."""
        own = [(t, e) for t, e in self._entries if t.scheduled and t.run == write_id.run]
        self._entries = own[-_EARLIER_WRITES:]
        while sum(entry.nbytes for _, entry in self._entries) > _EARLIER_BYTES:
            del self._entries[0]

    def clear(self) -> None:
        self._entries = []

    def settings(self, write_id: WriteId) -> list[dict[str, Any]] | None:
        return next((entry.settings for its, entry in self._entries if its == write_id), None)

    def before(self, write_id: WriteId | None) -> Delta:
        return {key: old for entry in self._since(write_id) for key, old in entry.values.items()}

    def rows_before(
        self, write_id: WriteId | None, slot: int, ids: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """Takes the present `rows` of the sorted `ids` back in time."""
        for entry in self._since(write_id):
            if slot in entry.rows:
                moved, old = entry.rows[slot]
                rows[torch.isin(ids, moved)] = old[torch.isin(moved, ids)]
        return rows

    def _since(self, write_id: WriteId | None) -> list[UndoRecord]:
        """The records of that write and of later ones, the latest first."""
        return [e for its, e in reversed(self._entries) if write_id and _is_from(its, write_id)]


def _is_from(write_id: WriteId, start: WriteId) -> bool:
    if write_id.scheduled != start.scheduled or (write_id.scheduled and write_id.run != start.run):
        return False
    return write_id >= start


class _MemoryAccount:
    """Makes a shard's memory count in `opmesh status` and the metrics, which see only handles.

    It enters the tensors in the context's table until it is freed. The shard's lock guards it.
    """

    def __init__(self) -> None:
        client = current_client()
        self._table, self._peer = client.context.table, client.peer(client.engine.endpoint)
        self._ids: list[int] = []
        weakref.finalize(self, _release, self._table, self._ids, 0).atexit = False

    def track(self, values: Iterable[object]) -> None:
        """The tensors among the values replace those that were tracked before."""
        layouts = (torch.strided, torch.sparse_coo)
        tensors = [v for v in values if isinstance(v, torch.Tensor) and v.layout in layouts]
        _release(self._table, self._ids, len(tensors))
        self._ids += [self._peer.new_id() for _ in tensors[len(self._ids) :]]
        self._table.tensors.update(zip(self._ids, tensors, strict=True))


def _release(table: HandleTable, ids: list[int], keep: int) -> None:
    while len(ids) > keep:
        table.tensors.pop(ids.pop(), None)
