"""A worker's copy of a bundle: pulled when a call begins, and pushed as it steps and ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from opmesh._parameter_server import merging, serving
from opmesh._parameter_server.blueprint import Assembly, Blueprint, Slot, settings_of
from opmesh._parameter_server.messages import (
    Address,
    Cell,
    Key,
    News,
    Outcome,
    Step,
    Turn,
    Update,
    Write,
)
from opmesh._parameter_server.serving import Request
from opmesh._parameter_server.shard import Shard
from opmesh._parameter_server.stand_ins import Owner, ServedStateDict, ServedStep, WorkingVariable
from opmesh._parameter_server.table import Table
from opmesh._parameter_server.turns import Turns
from opmesh._tensor.transfer import current_device
from opmesh_runtime.base.cancellation import check_cancelled, current_token
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.tensors.raw import as_bytes

#: The number of a scheduled function's last write, however many steps an attempt has taken.
_LAST_WRITE = 1 << 62


class WorkingCopy:
    """The call that has begun it owns it, until it leaves."""

    def __init__(self, blueprint: Blueprint, find: Callable[[Address], Any]) -> None:
        self.blueprint, self._slots = blueprint, blueprint.slots
        #: Those of the call that owns it.
        self.turns: Turns | None = None
        self._owner = Owner(self)
        self.assembly = Assembly(blueprint, self._make, find)
        for index, optimizer in enumerate(self.assembly.optimizers):
            vars(optimizer)["step"] = ServedStep(self._owner, index)
            vars(optimizer)["state_dict"] = ServedStateDict(self._owner, index)
        estimates = merging.estimates_in(self.assembly.objects)
        self._estimates = {self.assembly.slot_of.get(id(tensor)) for tensor in estimates}
        #: The stamp and value of each dense tensor as last pulled, which show what a call changes.
        self._pulled: dict[int, tuple[int, torch.Tensor]] = {}
        #: The cells that the last call pushed. None if it failed, and may have changed any.
        self._pushed: Collection[Cell] | None = ()
        self._generation: int | None = None
        #: How many writes a scheduled function has made to it.
        self._count = 0
        self._merger: merging.Merger | None = None

    def begin(self, turns: Turns) -> list[Request]:
        """Returns its pulls, whose answers are for `take`."""
        if (unfinished := self._merger) is not None:
            self._merger = None
            unfinished.end()
        if self._pushed is None or self._generation not in (None, turns.generation):
            self.assembly.cells.forget_all()
            self._pulled.clear()
        else:
            self.assembly.cells.forget(self._pushed)
        self.turns, self._generation, self._pushed = turns, turns.generation, None
        self._count = 0
        return self._pulls()

    def take(self, news: News) -> None:
        self.assembly.cells.take(news)
        for slot, (stamp, value) in news.items():
            if isinstance(slot, int):
                tensor = self.assembly.tensors[slot]
                self._pulled[slot] = stamp, (value := value.to(tensor.device))
                if _alike(tensor, value):
                    tensor.data.copy_(value)
                else:
                    tensor.data = value.clone()

    def watch(self) -> None:
        """After a scheduled function's first pull: notes how it changes the Python state."""
        self._merger = merging.Merger(self.assembly.cells, self.assembly.objects)

    def refresh(self) -> None:
        if self._turns.now() is None and not self._writes(self._slots):
            for news in serving.ask(self._pulls()):
                self.take(news)

    def assign(self, value: torch.Tensor, method: str) -> None:
        update = self._numbered(self._turns.take())._replace(assignment=(0, method, value))
        self._push({self._slots[0].server: update}, [0])

    def step(self, index: int) -> None:
        optimizer, blank = self.assembly.optimizers[index], self._numbered(self._turns.take())
        groups = [{**g, "params": self._slots_of(g["params"])} for g in optimizer.param_groups]
        slots = [slot for group in groups for slot in group["params"]]
        updates = {}
        for server in self.blueprint.address.servers:
            own = {slot for slot in slots if self._slots[slot].server == server}
            gradients = {s: g for s in own if (g := self.assembly.tensors[s].grad) is not None}
            if gradients:
                gradients = {
                    s: (g.coalesce() if g.is_sparse else g).detach() for s, g in gradients.items()
                }
                its = [{**g, "params": [s for s in g["params"] if s in own]} for g in groups]
                step = Step(index, its, settings_of(optimizer), gradients)
                updates[server] = blank._replace(step=step)
        self._add_loaded_states(updates, blank)
        stepped = [slot for slot in slots if self._slots[slot].server in updates]
        for outcome in self._push(updates, stepped):
            holders = (*optimizer.param_groups, vars(optimizer))
            for holder, settings in zip(holders, outcome.settings or (), strict=False):
                holder.update(settings)

    def finish(self, blank: Update) -> None:
        """Pushes whatever else the call has changed."""
        cells, first = self.assembly.cells, self.blueprint.address.servers[0]
        self._count = _LAST_WRITE
        blank, merger, self._merger = self._numbered(blank), self._merger, None
        if merger is not None:
            merger.end()
        changes, writes = cells.changes(), self._writes(self._slots)
        updates = {self._slots[slot].server: blank for slot in writes}
        if changes:
            updates[first] = blank._replace(cells=changes)
        self._add_loaded_states(updates, blank)
        outcomes = self._send(updates, writes, [])
        while conflict := next((outcome for outcome in outcomes if outcome.conflict), None):
            assert merger is not None
            merger.rebase(changes, conflict.news)
            changes = cells.changes()
            outcomes = self._send({first: updates[first]._replace(cells=changes)}, writes, [])
        self._pushed = changes

    @property
    def _turns(self) -> Turns:
        assert self.turns is not None
        return self.turns

    def _now(self) -> Turn | None:
        ticket = self._turns.ticket
        return self._turns.now() if ticket is None else Turn(ticket.job, self._count, True)

    def _numbered(self, blank: Update) -> Update:
        """A run's comes with its turn. A scheduled function's gets one here."""
        if self._turns.ticket is not None:
            blank = blank._replace(turn=self._now(), ticket=self._turns.ticket)
            self._count += 1
        return blank

    def _make(self, index: int, slot: Slot) -> torch.Tensor:
        if slot.kind == "table":
            source = functools.partial(_rows, self._owner, index)
            return Table(slot.shape, slot.dtype, current_device(), source)
        tensor = torch.empty_strided(
            slot.shape, slot.strides, dtype=slot.dtype, device=current_device()
        )
        if self.blueprint.variable is None:
            return tensor.zero_()
        variable: WorkingVariable = torch.Tensor._make_subclass(WorkingVariable, tensor)
        variable._name, variable.aggregation = self.blueprint.variable
        variable._owner = self._owner
        return variable

    def _slots_of(self, parameters: list[torch.Tensor]) -> list[int]:
        if any(id(parameter) not in self.assembly.slot_of for parameter in parameters):
            raise InvalidArgumentError(
                "This optimizer has been given a parameter that is not on the parameter servers. "
                "Pass all its parameters to strategy.replicate together with it."
            )
        return [self.assembly.slot_of[id(parameter)] for parameter in parameters]

    def _add_loaded_states(self, updates: dict[str, Update], blank: Update) -> None:
        """An optimizer has state here only if the call has given it some, by `load_state_dict`."""
        for index, optimizer in enumerate(self.assembly.optimizers):
            if state := {p: entry for p, entry in optimizer.state.items() if entry}:
                entries = list(zip(self._slots_of(list(state)), state.values(), strict=True))
                for server in self.blueprint.address.servers:
                    update = updates.get(server, blank)
                    its = {s: entry for s, entry in entries if self._slots[s].server == server}
                    updates[server] = update._replace(states={**(update.states or {}), index: its})
            optimizer.state.clear()

    def _writes(self, slots: Collection[int]) -> dict[int, Write]:
        """By comparing, since a write through `.data`, or by batch norm, leaves no other trace."""
        writes = {}
        for slot in self._pulled.keys() & slots:
            (stamp, old), new = self._pulled[slot], self.assembly.tensors[slot].detach()
            alike = _alike(new, old)
            if not (alike and torch.equal(as_bytes(new), as_bytes(old))):
                adds = alike and slot not in self._estimates and new.dtype is not torch.bool
                racing = adds and self._turns.now() is None
                writes[slot] = Write(
                    new, stamp, (new - old).where(new != old, 0) if racing else None
                )
        return writes

    def _known(self, server: str) -> dict[Key, int]:
        known: dict[Key, int] = {
            s: stamp for s, (stamp, _) in self._pulled.items() if self._slots[s].server == server
        }
        if self.blueprint.variable is not None:
            known = {}  # Its component, an om.Variable, can be written without a new stamp.
        first = server == self.blueprint.address.servers[0]
        return known | self.assembly.cells.stamps if first else known

    def _pulls(self) -> list[Request]:
        (bundle, servers), turn = self.blueprint.address, self._now()
        return [Request(s, bundle, Shard.read, (self._known(s), turn)) for s in servers]

    def _push(self, updates: dict[str, Update], slots: list[int]) -> list[Outcome]:
        """Sends the updates after the call's own writes to the slots, and pulls those again."""
        dense = [slot for slot in slots if self._slots[slot].kind != "table"]
        outcomes = self._send(updates, self._writes(dense), dense)
        for outcome in outcomes:
            self.take(outcome.news)
            # So that autograd refuses a graph from before, as it would in one process.
            written = [self.assembly.tensors[s] for s in outcome.news if isinstance(s, int)]
            torch.autograd.graph.increment_version(written)
        return outcomes

    def _send(
        self, updates: dict[str, Update], writes: dict[int, Write], wanted: list[int]
    ) -> list[Outcome]:
        for slot in writes:
            self._pulled.pop(slot, None)
        requests = []
        for server, update in updates.items():
            own = {s: write for s, write in writes.items() if self._slots[s].server == server}
            back = [slot for slot in wanted if self._slots[slot].server == server]
            args = (update._replace(writes=own), self._known(server), back)
            requests.append(Request(server, self.blueprint.address.id, Shard.update, args))
        # Once begun it is not cancelled, or only some servers might get their part.
        check_cancelled()
        outer = current_token.set(None)
        try:
            return serving.ask(requests)
        finally:
            current_token.reset(outer)


def _rows(owner: Owner, slot: int, ids: torch.Tensor, limit: Any) -> torch.Tensor:
    copy = owner()
    server, args = copy._slots[slot].server, (slot, ids, copy._now(), limit)
    (rows,) = serving.ask([Request(server, copy.blueprint.address.id, Shard.rows, args)])
    return rows  # type: ignore[no-any-return]


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)
