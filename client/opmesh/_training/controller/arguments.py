"""What a run or a scheduled function is given, as it was at the call."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch

from opmesh._execution import modes
from opmesh._functions.function import ManagerToken
from opmesh._functions.serialized import SerializedFunction
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session.handle import Handle
from opmesh._state.packed import PackedTensor
from opmesh._tensor import remote
from opmesh._training.controller.per_replica import PerReplica, ReplicaLayout, Scattered
from opmesh._training.protocol.messages import StepRequest


class _RunPacker(PayloadPickler):
    """Leaves a slot for each argument that differs among replicas, or lives on them."""

    for_a_run = read_only = defers_hook_errors = True

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, PackedTensor):
            return self.handle(obj)
        return super().reducer_override(obj)


class RunArguments:
    """As they were at the call, whatever their caller does to them later. Immutable."""

    def __init__(
        self,
        shipment: SerializedFunction,
        args: Any,
        kwargs: dict[str, Any],
        managers: Sequence[ManagerToken] = (),
    ) -> None:
        """`managers` are those that cover the function."""
        if any(type(item) is remote.RemoteTensor for item in shipment.captures):
            shipment = copy.copy(shipment)
            shipment.captures = list(map(_frozen_if_remote, shipment.captures))
        self.shipment, self.managers = shipment, managers
        pickler = _RunPacker()
        self._pickle = pickler.pack((args, kwargs), f"An argument of {shipment.name}")
        self._items = [_frozen(item) for item in pickler.items]
        #: Also keeps the handles alive, since dropping a handle drops its object.
        self.stateful = shipment.stateful + pickler.stateful
        #: They may have to be waited for, which a replay cannot do.
        self.per_replica = [item for item in self._items if isinstance(item, PerReplica)]
        self.nbytes = len(self._pickle) + sum(map(_size, (*self._items, *shipment.captures)))
        # Only the user's function has inference mode, by its shipment: a replica's state must not.
        self._modes = modes.present(True)._replace(inference_mode=False)
        #: As in its `StepRequest`. Its maker sets it, before anything else has it.
        self.settings: Sequence[Any] = ()

    @property
    def can_wait(self) -> bool:
        """False if it refers to something that the program could change before it is sent."""
        return not self.shipment.captures and not any(map(_is_reference, self._items))

    def goes_with(self, other: RunArguments) -> bool:
        """Whether one call can run both, since a call has one function and one set of modes."""
        same = self.shipment.digest == other.shipment.digest and self.can_wait and other.can_wait
        return same and self._modes == other._modes

    def orders(
        self, controller: int, number: int, places: ReplicaLayout, forget: Sequence[int]
    ) -> list[StepRequest]:
        deals = [_scatter(item, places) for item in self._items]
        batches = [deal for deal in deals if deal.rows is not None]
        rows = min(batches, key=lambda deal: deal.inherited).rows if batches else None
        handles = [each for each in self.stateful if hasattr(each, "_opmesh_replicated")]
        dealt = (i for i, x in enumerate(self._items) if isinstance(x, PerReplica | PackedTensor))
        order = StepRequest(
            *(controller, number, self.shipment.name, rows, self._pickle, [], (*forget,)),
            given=tuple(getattr(handle, "_key", 0) for handle in handles),
            dealt=tuple((slot, deals[slot].axes) for slot in dealt),
            has_copies=len(handles) < len(self.stateful),
            settings=self.settings,
        )
        ranks = range(len(places.devices))
        return [order._replace(contents=[deal.values[i] for deal in deals]) for i in ranks]

    def modes(self) -> contextlib.AbstractContextManager[None]:
        """A scope whose calls take along the modes and settings that the caller had."""
        return self._modes.recalled()


def _frozen_if_remote(item: Any) -> Any:
    """The copy stays on its device. A variable is shared, and is not copied."""
    return item.detach().clone() if type(item) is remote.RemoteTensor else item


def _frozen(item: Any) -> Any:
    if isinstance(item, remote.RemoteTensor):
        return _frozen_if_remote(item)
    plain = isinstance(item, torch.Tensor) and not isinstance(item, PackedTensor)
    return item.detach().clone() if plain else item


def _is_reference(item: Any) -> bool:
    if isinstance(item, PerReplica):
        return item._by_reference()
    return isinstance(item, remote.RemoteTensor | PackedTensor | Handle)


def _size(item: Any) -> int:
    if isinstance(item, PerReplica):
        return item._nbytes
    return (
        item.nbytes
        if type(item) in (torch.Tensor, remote.RemoteTensor) and not item.is_sparse
        else 0
    )


def _scatter(item: Any, places: ReplicaLayout) -> Scattered:
    if isinstance(item, PerReplica):
        return item._scatter(places)
    if isinstance(item, PackedTensor):
        return Scattered([remote.component(item, name) for name in places.devices])
    return Scattered([item] * len(places.devices))
