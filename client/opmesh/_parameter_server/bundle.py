"""The objects of one `replicate` call, as the client has them: placed, read and loaded whole."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from opmesh._parameter_server import serving
from opmesh._parameter_server.blueprint import Assembly, Blueprint, Drawing, Slot
from opmesh._parameter_server.messages import Address, Update
from opmesh._parameter_server.serving import Request
from opmesh._parameter_server.shard import Shard
from opmesh._parameter_server.spreading import spread
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.base.ids import random_id


class Bundle:
    """Immutable. Its shards are freed with it."""

    def __init__(
        self,
        objects: Sequence[Any],
        loads: dict[str, int],
        on_drop: Callable[[int], object],
        variable: tuple[str | None, str] | None = None,
    ) -> None:
        """`loads` has the bytes on each server so far."""
        self.id = random_id()
        self._on_drop = partial(on_drop, self.id)
        drawing = Drawing(objects)
        contents = spread(drawing, loads)
        homes = {content.server for content in contents if isinstance(content, Slot)}
        servers = tuple(s for s in loads if s in homes) or (min(loads, key=loads.__getitem__),)
        self.blueprint = Blueprint(Address(self.id, servers), drawing.data, contents, variable)
        self.slots = self.blueprint.slots
        self._variables = {
            address: item
            for address, item in zip(contents, drawing.items, strict=True)
            if isinstance(address, Address)
        }
        tables = {index for index, slot in self.slots.items() if slot.kind == "table"}
        self._shards = [
            serving.found(server, self.id, drawing.shard(self._on(server)), tables, blueprint)
            for server in servers
            for blueprint in [self.blueprint if server == servers[0] else None]
        ]

    __del__ = property(attrgetter("_on_drop"))  # It runs no Python code, as for a tensor's handle.

    def fetch(self, indexes: Sequence[int]) -> list[Any]:
        """Those objects, with only the tensors that they reach brought here."""
        sketch = self._assemble((), states=False)
        reached = StateIndex([sketch.objects[index] for index in indexes])
        slots = {sketch.slot_of.get(id(tensor), -1) for tensor in reached.tensors}
        objects = self._assemble(slots, states=bool(reached.optimizers)).objects
        return [objects[index] for index in indexes]

    def view(self) -> Assembly:
        """The objects around remote tensors, which are the servers' own memory."""
        return self._assemble(self.slots, states=True, leave=True)

    def store(self, view: Assembly, index: int) -> None:
        """Makes the truth of what has been loaded into one object of a view."""
        changed = {id(optimizer) for optimizer in StateIndex(view.objects[index]).optimizers}
        servers, requests = self.blueprint.address.servers, []
        for server in servers:
            own = {slot: view.tensors[slot] for slot in self._on(server)}
            states = {
                number: {
                    slot: optimizer.state[t] for slot, t in own.items() if t in optimizer.state
                }
                for number, optimizer in enumerate(view.optimizers)
                if id(optimizer) in changed
            }
            cells = view.cells.changes() if server == servers[0] else {}
            requests.append(Request(server, self.id, serving.overwrite, (cells, states)))
        serving.ask(requests)

    def read(self) -> torch.Tensor:
        """The value of a bundle that is a variable."""
        request = Request(self.slots[0].server, self.id, serving.contents_of, ([0], False))
        return serving.ask([request])[0][0][0]  # type: ignore[no-any-return]

    def assign(self, value: torch.Tensor, method: str) -> None:
        args: Any = (Update(assignment=(0, method, value)), {}, [])
        serving.ask([Request(self.slots[0].server, self.id, Shard.update, args)])

    def _on(self, server: str) -> list[int]:
        return [index for index, slot in self.slots.items() if slot.server == server]

    def _assemble(self, wanted: Collection[int], states: bool, leave: bool = False) -> Assembly:
        servers, requests = self.blueprint.address.servers, []
        for server in servers:
            slots = [slot for slot in self._on(server) if slot in wanted]
            if slots or server == servers[0]:
                requests.append(Request(server, self.id, serving.contents_of, (slots, states)))
        answers = serving.ask(requests, leave)
        tensors = collections.ChainMap(*(answer[0] for answer in answers))

        def make(index: int, slot: Slot) -> torch.Tensor:
            if index in tensors:
                return tensors[index]  # type: ignore[no-any-return]
            return torch.zeros((), dtype=slot.dtype).expand(slot.shape).detach()

        with torch.inference_mode(False):
            assembly = Assembly(
                self.blueprint, make, lambda held: self._variables[held]._bundle.read()
            )
        assembly.cells.take(answers[0][2])
        for number, optimizer in enumerate(assembly.optimizers if states else ()):
            found = collections.ChainMap(*(answer[1][number] for answer in answers))
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if (slot := assembly.slot_of[id(parameter)]) in found:
                    optimizer.state[parameter] = found[slot]
        return assembly


def living(bundles: weakref.WeakValueDictionary[int, Bundle]) -> list[Bundle]:
    """Unlike iterating over them, this is safe while another thread adds one."""
    return [bundle for reference in bundles.valuerefs() if (bundle := reference()) is not None]
