"""`om.replicate_dataset`."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from opmesh._serialization import snapshots
from opmesh._session.ambient import home_name
from opmesh._session.handle import Handle
from opmesh._tensor import scope
from opmesh._training.data import residents
from opmesh._training.data.multi_device import resolve_all
from opmesh._training.protocol.structure import snapshot
from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.promise import WAIT_SLICE
from opmesh_runtime.engine.invocation import users_code

T = TypeVar("T")


def replicate_dataset(
    iterable: Iterable[Any], devices: Iterable[str | DeviceSpec]
) -> dict[str | DeviceSpec, DatasetCopy]:
    """Gives each device a copy of a picklable iterable, which lives and runs there.

    Variables and queues that it has captured stay shared. The keys are the devices as given.
    """
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"om.replicate_dataset takes an iterable, not a {type(iterable).__name__}.")
    names = resolve_all(devices, "replicate_dataset")
    with scope.entered(None):
        parts = snapshots.take_apart(iterable, "The dataset")
    return {
        given: DatasetCopy(residents.call(scope.resolve(name), _install, parts))
        for given, name in names.items()
    }


class DatasetCopy:
    """An iterable on a device. Iterate it anywhere: its elements' tensors are on that device."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<dataset on {self._handle.device.name}>"

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(_on_its_device(_iterate, self._handle))

    def __len__(self) -> int:
        if (length := _on_its_device(_length, self._handle)) is None:
            raise TypeError("This dataset has no len(), because its original has none.")
        return length

    def __bool__(self) -> bool:
        return True


class DatasetIterator:
    """One pass over a copy. It stays on the device, so functions that are given it share it."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> Any:
        return next(iter(_on_its_device(_advance, self._handle)))

    def get_next_as_optional(self) -> Any:
        """The next element, or None at the end."""
        return next(self, None)


def _on_its_device(function: Callable[[Handle], T], handle: Handle) -> T:
    if handle.device.name != home_name():
        return residents.call(handle.device, function, handle)
    with scope.entered(None):
        return function(handle)


def _install(parts: snapshots.Parts) -> Handle:
    return residents.keep(snapshots.put_together(snapshots.freeze(parts), local=True))


def _length(handle: Handle) -> int | None:
    dataset = residents.find(handle)
    return len(dataset) if isinstance(dataset, Sized) else None


def _iterate(handle: Handle) -> Handle:
    return residents.keep((threading.Lock(), iter(residents.find(handle))))


def _advance(handle: Handle) -> list[Any]:
    """One element or none. It is a copy, since the dataset may reuse its buffers."""
    turn: threading.Lock
    iterator: Iterator[Any]
    turn, iterator = residents.find(handle)
    while not turn.acquire(timeout=WAIT_SLICE):
        check_cancelled()
    try:
        return list(map(snapshot, users_code(list, (itertools.islice(iterator, 1),), {})))
    finally:
        turn.release()
