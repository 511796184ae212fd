"""`scheduler.per_worker`: an object that each worker makes for itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from opmesh._functions.serialized import SerializedFunction
from opmesh._parameter_server import desk
from opmesh._serialization.pickling import Packer
from opmesh._session.peer import Device
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.data.pipeline import InputContext
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.ids import random_id

T = TypeVar("T")


class PerWorker(Generic[T]):
    """A resource that each worker makes for itself, from `scheduler.per_worker`.

    In a scheduled function, as an argument or captured, it is that worker's own object.
    `iter(resource)` is another resource: on each worker, an iterator over this one.
    """

    _opmesh_replicated = True  # So that a queued function keeps it alive.

    def __init__(
        self,
        scheduler: int,
        fn: Callable[[InputContext], T],
        shipment: SerializedFunction,
        per_worker: Callable[[Any], PerWorker[Any]],
    ) -> None:
        self._id, self._scheduler = random_id(), scheduler
        self._fn = fn  # For the handles that it holds.
        self._shipment, self._per_worker = shipment, per_worker

    def __repr__(self) -> str:
        return f"<PerWorker resource of {self._shipment.name}>"

    def __iter__(self) -> PerWorker[Any]:
        return self._per_worker(_Iterator(self))

    def __next__(self) -> NoReturn:
        raise TypeError(
            "A per-worker resource is on the workers. Pass it to a scheduled function, and call "
            "next() on it there."
        )

    def __deepcopy__(self, memo: Any) -> PerWorker[T]:
        return self

    def _arguments(self, device: Device) -> RunArguments:
        return RunArguments(self._shipment, (_context_of(device),), {})

    def _opmesh_reduce(self, packer: Packer) -> Any:
        packer.varies = True
        return desk.look_up, (self._scheduler, self._id)


class _Iterator:
    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable

    def __call__(self, context: InputContext) -> Any:
        return iter(self._iterable)


def _context_of(device: Device) -> InputContext:
    """Each device is a worker. Lost ones count too, so that a restart changes no one's pipeline."""
    own = DeviceSpec.from_string(device.name)
    mine = (own.task or 0, own.device_index or 0)
    places = {mine}
    for name, info in device.peer.client.tasks().items():
        if (task := DeviceSpec.from_string(name)).job == own.job:
            specs = map(DeviceSpec.from_string, info.devices)
            indices = [s.device_index or 0 for s in specs if s.device_type == own.device_type]
            # A task that no process has held yet will bring at least one.
            places.update((task.task or 0, index) for index in (indices if info.devices else [0]))
    return InputContext(sorted(places).index(mine), len(places), len(places))
