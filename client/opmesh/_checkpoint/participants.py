"""Gives every live thing in a state the two methods of a `Participant`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any, Protocol

import torch

from opmesh._checkpoint import state_loader, state_tree
from opmesh._checkpoint.state_tree import Gradients, ObjectState
from opmesh._functions.calls import Call
from opmesh._functions.reference import Ref
from opmesh._functions.serialized import SerializedFunction
from opmesh._session.inside import current_replica
from opmesh._tensor import remote
from opmesh._training.controller.arguments import Arguments
from opmesh._training.controller.crew import Crew
from opmesh._training.controller.roster import Roster
from opmesh._training.replica import entries
from opmesh._training.strategies.handles import Replicated
from opmesh._training.strategies.variable import MirroredVariable
from opmesh_runtime.base.errors import InvalidArgumentError


def participant(key: state_tree.Key, value: Any) -> Participant:
    if hasattr(type(value), "_opmesh_snapshot"):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Replicated):
        return Mirrored(value)
    if isinstance(value, Ref):
        return Placed(value)
    if isinstance(value, torch.Tensor | torch.Generator) or hasattr(value, "load_state_dict"):
        return Local(value)
    raise InvalidArgumentError(
        f"{state_tree.name_of(key)!r} cannot be in a checkpoint: an object of type "
        f"{type(value).__name__} needs state_dict() and load_state_dict(). Save its value instead."
    )


def crews_in(state: Any) -> list[Crew]:
    """Those whose replicas hold part of it, in the order in which to pause them."""
    found = (leaf for _, leaf in state_tree.leaves(state) if isinstance(leaf, Replicated))
    crews = {handle._crew for handle in found if not hasattr(type(handle), "_opmesh_snapshot")}
    return sorted(crews, key=lambda crew: crew.id)


def settle(crews: Iterable[Crew]) -> None:
    """Waits for the queued runs, and raises a failure that has not been reported."""
    for crew in crews:
        crew.ask(entries.nothing)


def conclude(crews: Iterable[Crew]) -> None:
    """Averages what `no_sync` has left, so that every replica has the whole gradient.

    No run before this one is ever replayed, so a restore can change the replicas outside a run.
    """
    for crew in crews:
        shipment = SerializedFunction(partial(entries.execute, end_accumulation), "a checkpoint")
        crew.wait(crew.submit(Arguments(shipment, (), {})))


def end_accumulation() -> None:
    context = current_replica.get()
    assert context is not None
    context.final = True


def check_alike(state: Any) -> None:
    """Raises if replicas have drifted apart, since one's copy is about to stand for all."""
    found = [leaf for _, leaf in state_tree.leaves(state) if isinstance(leaf, Replicated)]
    for crew in crews_in(state):
        crew.check_alike([handle for handle in found if handle._crew is crew])


def shared_roster(crews: Iterable[Crew]) -> Roster | None:
    """That of a multi-worker script, all of whose processes are making this call."""
    return next((crew.roster for crew in crews if crew.roster.shared), None)


class Local:
    """An object of this process. Its tensors may be anywhere."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def _opmesh_snapshot(self, copy: bool) -> ObjectState:
        return state_tree.capture(self.obj, copy)

    def _opmesh_load(self, saved: Any, gradients: Gradients) -> None:
        state_loader.load_with_gradients(self.obj, saved, gradients)


class Placed:
    """An object that a `Ref` stands for."""

    def __init__(self, ref: Ref[Any]) -> None:
        self._ref = ref

    def _opmesh_snapshot(self, copy: bool) -> ObjectState:
        return Call(SerializedFunction(state_tree.capture, "om.save"), (self._ref, copy), {}).run()  # type: ignore[no-any-return]

    def _opmesh_load(self, saved: Any, gradients: Gradients) -> None:
        Call(
            SerializedFunction(state_loader.load_with_gradients, "om.restore"),
            (self._ref, saved, gradients),
            {},
        ).run()

    def versions(self) -> list[int]:
        return Call(SerializedFunction(state_tree.versions, "om.save"), (self._ref,), {}).run()  # type: ignore[no-any-return]


class Mirrored:
    """An object that every replica has."""

    def __init__(self, handle: Replicated[Any]) -> None:
        self._handle, self._crew = handle, handle._crew

    def _opmesh_snapshot(self, copy: bool) -> ObjectState:
        return self._crew.ask(state_tree.capture, self._handle, copy)[0]  # type: ignore[no-any-return]

    def _opmesh_load(self, saved: Any, gradients: Gradients) -> None:
        """It is no run, so nothing is kept to undo it. After a loss it is simply done again."""
        self._crew.ask(
            state_loader.load_with_gradients, self._handle, saved, gradients, everywhere=True
        )

    def views(self, loads: Counter[Any] | None) -> ObjectState:
        """The replicas' own memory, so no run may begin until it has been read.

        With `loads`, the bytes that each task has to write so far, what is the same on all replicas
        is shared out among them.
        """
        each: list[ObjectState] = self._crew.ask(
            state_tree.capture, self._handle, False, everywhere=True
        )
        first = each[0]
        if isinstance(self._handle, MirroredVariable):
            return first._replace(components=[snapshot.value for snapshot in each])
        if loads is None or first.kind not in ("module", "optimizer"):
            return first
        others = [
            dict(state_tree.leaves([snapshot.value, snapshot.gradients])) for snapshot in each
        ]
        chosen: dict[Hashable, torch.Tensor] = {}

        def choose(key: state_tree.Key, leaf: Any) -> Any:
            if type(leaf) is not remote.RemoteTensor or "_extra_state" in str(key[1:2]):
                return leaf
            if (same := state_tree.identity(leaf)) not in chosen:
                found = (other.get(key) for other in others)
                twins = [t for t in found if type(t) is remote.RemoteTensor]
                twin = chosen[same] = min(twins, key=lambda t: loads[t._handle.device.peer])
                loads[twin._handle.device.peer] += twin._handle.meta.nbytes
            return chosen[same]

        value, gradients = state_tree.walk([first.value, first.gradients], choose)
        return first._replace(value=value, gradients=gradients)


class Participant(Protocol):
    """Both methods are called in the client, with no device scope and no grad."""

    def _opmesh_snapshot(self, copy: bool) -> ObjectState:
        """Waits for the work that is queued on the object, and returns its state.

        With `copy`, the tensors will be read later, so they must be copies if anything may write
        them meanwhile. Without it, only their shapes and dtypes are looked at.
        """

    def _opmesh_load(self, saved: Any, gradients: Gradients) -> None:
        """Takes a state that has been checked against its snapshot, and returns once it is loaded.

        `saved` is like `ObjectState.value`, with a small `StoredTensor` in place of each tensor,
        which has `.shape` and `.dtype`. Send any part of it to any task as a function's argument.
        There, `stored.read(part)` gives it with plain tensors, read by that task, and
        `loading.load(obj, part)` loads it into a real module, optimizer, tensor or other object.
        `load_gradients` does that for the gradients.
        """
