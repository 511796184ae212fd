"""A worker's copy of a bundle: pulled when a call begins, and pushed as it steps and ends."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any, Self

import torch

from opmesh._parameter_server import server_calls, state_merger
from opmesh._parameter_server.exactly_once import AttemptToken
from opmesh._parameter_server.messages import (
    Delta,
    Field,
    Key,
    OptimizerStep,
    ShardUpdate,
    StateAddress,
    TensorWrite,
    UpdateResult,
    WriteId,
)
from opmesh._parameter_server.server_calls import ServerRequest
from opmesh._parameter_server.server_shard import ServerShard
from opmesh._parameter_server.skeleton import AssembledObjects, Skeleton, TensorSlot, settings_of
from opmesh._parameter_server.sparse_table import SparseTable
from opmesh._session.call_context import current_replica
from opmesh._tensor.transfer import current_device
from opmesh._training.replica import copies
from opmesh._training.replica.untraced import untraced
from opmesh._training.replica.variable import ReplicaVariable
from opmesh_runtime.base.cancellation import check_cancelled, current_token
from opmesh_runtime.base.errors import FailedPreconditionError, InvalidArgumentError
from opmesh_runtime.tensors.raw import as_bytes

#: The number of a scheduled function's last write, however many steps an attempt has taken.
_LAST_WRITE = 1 << 62


class WriteOrder:
    """A scheduled function's have no order among others': it reads the present."""

    #: Changes when a working copy may have been rolled back behind its own back.
    generation = 0
    #: A scheduled function's, under which its working copies number their writes.
    attempt: AttemptToken | None = None

    def now(self) -> WriteId | None:
        return None

    def take(self) -> ShardUpdate:
        """An empty update, for the next write."""
        return ShardUpdate()


class ScheduledWriteOrder(WriteOrder):
    def __init__(self, attempt: AttemptToken) -> None:
        self.attempt = attempt


class WorkingCopy:
    """The call that has begun it owns it, until it leaves."""

    def __init__(self, skeleton: Skeleton, find: Callable[[StateAddress], Any]) -> None:
        self.skeleton, self._slots = skeleton, skeleton.slots
        #: Those of the call that owns it.
        self.write_order: WriteOrder | None = None
        self._copy_ref = _CopyRef(self)
        self.assembled = AssembledObjects(skeleton, self._make, find)
        for index, optimizer in enumerate(self.assembled.optimizers):
            vars(optimizer)["step"] = _ServerStep(self._copy_ref, index)
            vars(optimizer)["state_dict"] = _ServerStateDict(self._copy_ref, index)
        estimates = state_merger.estimates_in(self.assembled.objects)
        self._estimates = {self.assembled.slot_of.get(id(tensor)) for tensor in estimates}
        #: The stamp and value of each dense tensor as last pulled, which show what a call changes.
        self._pulled: dict[int, tuple[int, torch.Tensor]] = {}
        #: The cells that the last call pushed. None if it failed, and may have changed any.
        self._pushed: Collection[Field] | None = ()
        self._generation: int | None = None
        #: How many writes a scheduled function has made to it.
        self._count = 0
        self._merger: state_merger.StateMerger | None = None

    def begin(self, write_order: WriteOrder) -> list[ServerRequest]:
        """Returns its pulls, whose answers are for `take`."""
        if (unfinished := self._merger) is not None:
            self._merger = None
            unfinished.end()
        if self._pushed is None or self._generation not in (None, write_order.generation):
            self.assembled.fields.forget_all()
            self._pulled.clear()
        else:
            self.assembled.fields.forget(self._pushed)
        self.write_order, self._generation, self._pushed = write_order, write_order.generation, None
        self._count = 0
        return self._pulls()

    def take(self, delta: Delta) -> None:
        self.assembled.fields.take(delta)
        for slot, (version, value) in delta.items():
            if isinstance(slot, int):
                tensor = self.assembled.tensors[slot]
                self._pulled[slot] = version, (value := value.to(tensor.device))
                if _alike(tensor, value):
                    tensor.data.copy_(value)
                else:
                    tensor.data = value.clone()

    def watch(self) -> None:
        """After a scheduled function's first pull: notes how it changes the Python state."""
        self._merger = state_merger.StateMerger(self.assembled.fields, self.assembled.objects)

    def refresh(self) -> None:
        if self._write_order.now() is None and not self._writes(self._slots):
            for delta in server_calls.call_servers(self._pulls()):
                self.take(delta)

    def assign(self, value: torch.Tensor, method: str) -> None:
        update = self._numbered(self._write_order.take())._replace(assignment=(0, method, value))
        self._push({self._slots[0].server: update}, [0])

    def step(self, index: int) -> None:
        optimizer, blank = (
            self.assembled.optimizers[index],
            self._numbered(self._write_order.take()),
        )
        groups = [{**g, "params": self._slots_of(g["params"])} for g in optimizer.param_groups]
        slots = [slot for group in groups for slot in group["params"]]
        updates = {}
        for server in self.skeleton.address.servers:
            own = {slot for slot in slots if self._slots[slot].server == server}
            gradients = {s: g for s in own if (g := self.assembled.tensors[s].grad) is not None}
            if gradients:
                gradients = {
                    s: (g.coalesce() if g.is_sparse else g).detach() for s, g in gradients.items()
                }
                its = [{**g, "params": [s for s in g["params"] if s in own]} for g in groups]
                step = OptimizerStep(index, its, settings_of(optimizer), gradients)
                updates[server] = blank._replace(step=step)
        self._add_loaded_states(updates, blank)
        stepped = [slot for slot in slots if self._slots[slot].server in updates]
        for outcome in self._push(updates, stepped):
            holders = (*optimizer.param_groups, vars(optimizer))
            for holder, settings in zip(holders, outcome.settings or (), strict=False):
                holder.update(settings)

    def finish(self, blank: ShardUpdate) -> None:
        """Pushes whatever else the call has changed."""
        fields, first = self.assembled.fields, self.skeleton.address.servers[0]
        self._count = _LAST_WRITE
        blank, merger, self._merger = self._numbered(blank), self._merger, None
        if merger is not None:
            merger.end()
        changes, writes = fields.changes(), self._writes(self._slots)
        updates = {self._slots[slot].server: blank for slot in writes}
        if changes:
            updates[first] = blank._replace(fields=changes)
        self._add_loaded_states(updates, blank)
        outcomes = self._send(updates, writes, [])
        while conflict := next((outcome for outcome in outcomes if outcome.conflict), None):
            assert merger is not None
            merger.rebase(changes, conflict.delta)
            changes = fields.changes()
            outcomes = self._send({first: updates[first]._replace(fields=changes)}, writes, [])
        self._pushed = changes

    @property
    def _write_order(self) -> WriteOrder:
        assert self.write_order is not None
        return self.write_order

    def _now(self) -> WriteId | None:
        attempt = self._write_order.attempt
        return (
            self._write_order.now() if attempt is None else WriteId(attempt.call, self._count, True)
        )

    def _numbered(self, blank: ShardUpdate) -> ShardUpdate:
        """A run's comes with its turn. A scheduled function's gets one here."""
        if self._write_order.attempt is not None:
            blank = blank._replace(write_id=self._now(), attempt=self._write_order.attempt)
            self._count += 1
        return blank

    def _make(self, index: int, slot: TensorSlot) -> torch.Tensor:
        if slot.kind == "table":
            source = functools.partial(_rows, self._copy_ref, index)
            return SparseTable(slot.shape, slot.dtype, current_device(), source)
        tensor = torch.empty_strided(
            slot.shape, slot.strides, dtype=slot.dtype, device=current_device()
        )
        if self.skeleton.variable is None:
            return tensor.zero_()
        variable: WorkingVariable = torch.Tensor._make_subclass(WorkingVariable, tensor)
        variable._name, variable.aggregation = self.skeleton.variable
        variable._copy_ref = self._copy_ref
        return variable

    def _slots_of(self, parameters: list[torch.Tensor]) -> list[int]:
        if any(id(parameter) not in self.assembled.slot_of for parameter in parameters):
            raise InvalidArgumentError(
                "This optimizer has been given a parameter that is not on the parameter servers. "
                "Pass all its parameters to strategy.replicate together with it."
            )
        return [self.assembled.slot_of[id(parameter)] for parameter in parameters]

    def _add_loaded_states(self, updates: dict[str, ShardUpdate], blank: ShardUpdate) -> None:
        """An optimizer has state here only if the call has given it some, by `load_state_dict`."""
        for index, optimizer in enumerate(self.assembled.optimizers):
            if state := {p: entry for p, entry in optimizer.state.items() if entry}:
                entries = list(zip(self._slots_of(list(state)), state.values(), strict=True))
                for server in self.skeleton.address.servers:
                    update = updates.get(server, blank)
                    its = {s: entry for s, entry in entries if self._slots[s].server == server}
                    updates[server] = update._replace(states={**(update.states or {}), index: its})
            optimizer.state.clear()

    def _writes(self, slots: Collection[int]) -> dict[int, TensorWrite]:
        """By comparing, since a write through `.data`, or by batch norm, leaves no other trace."""
        writes = {}
        for slot in self._pulled.keys() & slots:
            (version, old), new = self._pulled[slot], self.assembled.tensors[slot].detach()
            alike = _alike(new, old)
            if not (alike and torch.equal(as_bytes(new), as_bytes(old))):
                adds = alike and slot not in self._estimates and new.dtype is not torch.bool
                racing = adds and self._write_order.now() is None
                writes[slot] = TensorWrite(
                    new, version, (new - old).where(new != old, 0) if racing else None
                )
        return writes

    def _known(self, server: str) -> dict[Key, int]:
        known: dict[Key, int] = {
            s: version
            for s, (version, _) in self._pulled.items()
            if self._slots[s].server == server
        }
        if self.skeleton.variable is not None:
            known = {}  # Its component, an om.Variable, can be written without a new stamp.
        first = server == self.skeleton.address.servers[0]
        return known | self.assembled.fields.versions if first else known

    def _pulls(self) -> list[ServerRequest]:
        (state_id, servers), write_id = self.skeleton.address, self._now()
        return [
            ServerRequest(s, state_id, ServerShard.read, (self._known(s), write_id))
            for s in servers
        ]

    def _push(self, updates: dict[str, ShardUpdate], slots: list[int]) -> list[UpdateResult]:
        """Sends the updates after the call's own writes to the slots, and pulls those again."""
        dense = [slot for slot in slots if self._slots[slot].kind != "table"]
        outcomes = self._send(updates, self._writes(dense), dense)
        for outcome in outcomes:
            self.take(outcome.delta)
            # So that autograd refuses a graph from before, as it would in one process.
            written = [self.assembled.tensors[s] for s in outcome.delta if isinstance(s, int)]
            torch.autograd.graph.increment_version(written)
        return outcomes

    def _send(
        self, updates: dict[str, ShardUpdate], writes: dict[int, TensorWrite], wanted: list[int]
    ) -> list[UpdateResult]:
        for slot in writes:
            self._pulled.pop(slot, None)
        requests = []
        for server, update in updates.items():
            own = {s: write for s, write in writes.items() if self._slots[s].server == server}
            back = [slot for slot in wanted if self._slots[slot].server == server]
            args = (update._replace(writes=own), self._known(server), back)
            requests.append(
                ServerRequest(server, self.skeleton.address.id, ServerShard.update, args)
            )
        # Once begun it is not cancelled, or only some servers might get their part.
        check_cancelled()
        outer = current_token.set(None)
        try:
            return server_calls.call_servers(requests)
        finally:
            current_token.reset(outer)


def _rows(copy_ref: _CopyRef, slot: int, ids: torch.Tensor, limit: Any) -> torch.Tensor:
    copy = copy_ref()
    server, args = copy._slots[slot].server, (slot, ids, copy._now(), limit)
    (rows,) = server_calls.call_servers(
        [ServerRequest(server, copy.skeleton.address.id, ServerShard.rows, args)]
    )
    return rows  # type: ignore[no-any-return]


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


class _CopyRef:
    """Gives the working copy, during a call that has its handle. It does not keep it alive."""

    def __init__(self, copy: WorkingCopy) -> None:
        self._copy = weakref.ref(copy)

    def idle(self) -> WorkingCopy:
        """Also between calls, for what does not reach the servers."""
        return self._copy() or self()

    def __call__(self) -> WorkingCopy:
        copy = self._copy()
        if copy is None or copy.write_order is None:
            raise FailedPreconditionError(
                "This replicated object was kept from an earlier call. Pass its handle to each "
                "function that uses it."
            )
        return copy


class _ServerStep:
    """`optimizer.step`. The closure and the hooks run here, and the rest on the servers."""

    _wrapped_by_lr_sched = True  # It does all that a scheduler's wrapper would.

    def __init__(self, copy_ref: _CopyRef, index: int) -> None:
        self._copy_ref, self._index = copy_ref, index

    @untraced
    def _step(self) -> None:
        self._copy_ref().step(self._index)

    def __call__(self, closure: Callable[[], Any] | None = None) -> Any:
        optimizer: Any = self._copy_ref().assembled.optimizers[self._index]
        vars(optimizer)["_opt_called"] = True
        for hook in optimizer._optimizer_step_pre_hooks.values():
            hook(optimizer, (optimizer,), {})
        with torch.enable_grad():
            loss = None if closure is None else closure()
        copies.before_update(optimizer)
        if (run := current_replica.get()) is not None:
            run.before_update(optimizer)
        if run is None or run.trial is None:
            self._step()
        if run is not None:
            run.updating = False
        for hook in optimizer._optimizer_step_post_hooks.values():
            hook(optimizer, (optimizer,), {})
        return loss


class _ServerStateDict:
    """`optimizer.state_dict`, which fetches the state from the servers."""

    def __init__(self, copy_ref: _CopyRef, index: int) -> None:
        self._copy_ref, self._index = copy_ref, index

    def __call__(self) -> dict[str, Any]:
        copy = self._copy_ref()
        optimizer = copy.assembled.optimizers[self._index]
        if any(optimizer.state.values()):  # The call has loaded it, and not yet pushed it.
            return type(optimizer).state_dict(optimizer)
        state_id, servers = copy.skeleton.address
        requests = [
            server_calls.ServerRequest(s, state_id, server_calls.contents_of, ([], True))
            for s in servers
        ]
        try:
            for _, states, _ in server_calls.call_servers(requests):
                for slot, state in states[self._index].items():
                    optimizer.state[copy.assembled.tensors[slot]] = state
            return type(optimizer).state_dict(optimizer)
        finally:
            optimizer.state.clear()

    def __reduce__(self) -> Any:
        """A run's result is pickled after its working copy has been left."""
        optimizer = self._copy_ref.idle().assembled.optimizers[self._index]
        return functools.partial, (type(optimizer).state_dict, optimizer)


class WorkingVariable(ReplicaVariable):
    """As an operand, it has its value as of the call's start, or of its last read or assignment."""

    _copy_ref: _CopyRef

    @untraced
    def read_value(self) -> torch.Tensor:
        self._copy_ref().refresh()
        return super().read_value()

    @untraced
    def _update(self, value: torch.Tensor, method: str) -> Self:
        self._copy_ref().assign(value, method)
        return self
