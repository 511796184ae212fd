"""`om.replicate_dataset` and `om.MultiDeviceIterator`: input for programs with no strategy."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from opmesh._functions import internal
from opmesh._serialization import pickling
from opmesh._session.ambient import home_name
from opmesh._session.peer import Handle
from opmesh._tensor import scope
from opmesh._training.data.batch import copy_to
from opmesh._training.data.iterators import (
    END,
    Pending,
    Prefetcher,
    RemoteIterator,
    calls,
    collect,
    read_next,
)
from opmesh._training.protocol.structure import snapshot
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import InvalidArgumentError, OutOfRangeError
from opmesh_runtime.base.promise import WAIT_SLICE, check_cancelled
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
    names = _resolve_all(devices, "replicate_dataset")
    with scope.entered(None):
        parts = pickling.take_apart(iterable, "The dataset")
    return {
        given: DatasetCopy(calls.run(scope.resolve(name), _install, parts))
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

    def __init__(self, iterator: RemoteIterator) -> None:
        self._iterator = iterator

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> Any:
        with scope.entered(None):
            element = self._iterator.take(inline=self._iterator.device.name == home_name())
        if element is END:
            raise StopIteration
        return element

    def get_next_as_optional(self) -> Any:
        """The next element, or None at the end."""
        return next(self, None)


def _on_its_device(function: Callable[[Handle], T], handle: Handle) -> T:
    if handle.device.name != home_name():
        return calls.run(handle.device, function, handle)
    with scope.entered(None):
        return function(handle)


def _install(parts: pickling.Parts) -> Handle:
    return internal.keep(pickling.put_together(pickling.freeze(parts), local=True))


def _length(handle: Handle) -> int | None:
    dataset = internal.find(handle)
    return len(dataset) if isinstance(dataset, Sized) else None


def _iterate(handle: Handle) -> RemoteIterator:
    iterator = iter(internal.find(handle))
    return RemoteIterator(functools.partial(_take_copy, threading.Lock(), iterator))


def _take_copy(lock: threading.Lock, iterator: Iterator[Any]) -> Any:
    """The element is a copy, since the dataset may reuse its buffers."""
    while not lock.acquire(timeout=WAIT_SLICE):
        check_cancelled()
    try:
        element = users_code(next, (iterator, END), {})
        return element if element is END else snapshot(element)
    finally:
        lock.release()


class MultiDeviceIterator:
    """Deals an iterable's elements to devices in turn. Any thread or function may use it.

    The iterable stays in this process, where a thread reads it.

    Args:
        iterable: Its elements are tensors, or any structures or values.
        devices: The first gets element 0, the second element 1, and so on around.
        prefetch: How many elements are kept ready on each device.
    """

    def __init__(
        self, iterable: Iterable[Any], devices: Iterable[str | DeviceSpec], prefetch: int = 1
    ) -> None:
        if operator.index(prefetch) < 0:
            raise ValueError(f"prefetch is a number of elements, 0 or more, not {prefetch}.")
        given = _resolve_all(devices, "MultiDeviceIterator")
        # In a function, a name with no job would mean a device of that function's task.
        self._names = {str(name): full for name, full in given.items()}
        with scope.entered(None):
            source = _RoundRobin(iter(iterable), list(given.values()), prefetch)
            self._iterator = RemoteIterator(source.take)

    def __repr__(self) -> str:
        return f"<MultiDeviceIterator for {', '.join(self._names.values())}>"

    def get_next(self, device: str | DeviceSpec) -> Any:
        """That device's next element, with its tensors there.

        If the wait is cancelled, the element is skipped.

        Raises:
            OutOfRangeError: There is none left for it.
        """
        if (element := self._next(device)) is not END:
            return element
        raise OutOfRangeError(f"End of sequence: the iterator has no element left for {device}.")

    def get_next_as_optional(self, device: str | DeviceSpec) -> Any:
        """The same, but None at the end."""
        element = self._next(device)
        return None if element is END else element

    def _next(self, device: str | DeviceSpec) -> Any:
        name = self._names.get(str(device)) or scope.resolve(device).name
        if name not in self._names.values():
            names = ", ".join(self._names.values())
            raise InvalidArgumentError(f"{device} is not among this iterator's devices: {names}.")
        source = self._iterator.device
        element = self._iterator.take(name, inline=internal.is_local(source))
        # A tensor is plain on the device of the code that holds it, and remote elsewhere.
        if element is END or home_name() == source.name or name not in (home_name(), source.name):
            return element
        with scope.entered(None):
            return copy_to(element, name)


def _resolve_all(devices: Iterable[str | DeviceSpec], what: str) -> dict[str | DeviceSpec, str]:
    """Each device as it was named, with its full name."""
    if isinstance(devices, str | DeviceSpec):
        raise TypeError(f"om.{what} takes a list of devices, not {devices!r} alone.")
    given = list(devices)
    names = [scope.resolve(device).name for device in given]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"om.{what} needs one or more devices, each named once, not {names}.")
    return dict(zip(given, names, strict=True))


class _RoundRobin:
    """Prefetches an iterator's elements onto devices in turn, with a queue for each device."""

    def __init__(self, iterator: Iterator[Any], names: list[str], depth: int) -> None:
        self._iterator, self._depth, self._prefetcher = iterator, depth, Prefetcher()
        self._lock = threading.Lock()  # Guards the two fields below.
        self._turns = itertools.cycle(names)
        self._queues: dict[str, deque[Pending]] = {name: deque() for name in names}
        self._fill(names[-1], depth)

    def take(self, name: str) -> Any:
        check_cancelled()
        return collect(self._claim(name))

    def _claim(self, name: str) -> Pending:
        with self._lock:
            self._fill(name, self._depth + 1)
            return self._queues[name].popleft()

    def _fill(self, name: str, count: int) -> None:
        while len(self._queues[name]) < count:
            turn = next(self._turns)
            move = functools.partial(copy_to, name=turn)
            produce = functools.partial(read_next, self._iterator, move)
            self._queues[turn].append(self._prefetcher.submit(produce))
