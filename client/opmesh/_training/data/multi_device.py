"""`om.MultiDeviceIterator`."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from opmesh._session.ambient import home_name
from opmesh._session.handle import Handle
from opmesh._tensor import scope
from opmesh._training.data import residents
from opmesh._training.data.batch import copy_to
from opmesh._training.data.puller import Order, Puller, collect
from opmesh._training.data.reading import END
from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import InvalidArgumentError, OutOfRangeError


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
        given = resolve_all(devices, "MultiDeviceIterator")
        # In a function, a name with no job would mean a device of that function's task.
        self._names = {str(name): full for name, full in given.items()}
        with scope.entered(None):
            self._handle = residents.keep(_Dealer(iter(iterable), list(given.values()), prefetch))

    def __repr__(self) -> str:
        return f"<MultiDeviceIterator for {', '.join(self._names.values())}>"

    def get_next(self, device: str | DeviceSpec) -> Any:
        """That device's next element, with its tensors there.

        If the wait is cancelled, the element is skipped.

        Raises:
            OutOfRangeError: There is none left for it.
        """
        for element in self._next(device):
            return element
        raise OutOfRangeError(f"End of sequence: the iterator has no element left for {device}.")

    def get_next_as_optional(self, device: str | DeviceSpec) -> Any:
        """The same, but None at the end."""
        return next(iter(self._next(device)), None)

    def _next(self, device: str | DeviceSpec) -> list[Any]:
        name = self._names.get(str(device)) or scope.resolve(device).name
        if name not in self._names.values():
            names = ", ".join(self._names.values())
            raise InvalidArgumentError(f"{device} is not among this iterator's devices: {names}.")
        handle = self._handle
        if residents.is_here(handle):
            found = _deal(handle, name)
        else:
            found = residents.call(handle.device, _deal, handle, name)
        # A tensor is plain on the device of the code that holds it, and remote elsewhere.
        if home_name() == handle.device.name or name not in (home_name(), handle.device.name):
            return found
        with scope.entered(None):
            return [copy_to(element, name) for element in found]


def resolve_all(devices: Iterable[str | DeviceSpec], what: str) -> dict[str | DeviceSpec, str]:
    """Each device as it was named, with its full name."""
    if isinstance(devices, str | DeviceSpec):
        raise TypeError(f"om.{what} takes a list of devices, not {devices!r} alone.")
    given = list(devices)
    names = [scope.resolve(device).name for device in given]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"om.{what} needs one or more devices, each named once, not {names}.")
    return dict(zip(given, names, strict=True))


class _Dealer:
    def __init__(self, iterator: Iterator[Any], names: list[str], depth: int) -> None:
        self._iterator, self._depth, self._puller = iterator, depth, Puller()
        self._lock = threading.Lock()  # Guards the two fields below.
        self._turns = itertools.cycle(names)
        self._orders: dict[str, deque[Order]] = {name: deque() for name in names}
        self._order(names[-1], depth)

    def claim(self, name: str) -> Order:
        with self._lock:
            self._order(name, self._depth + 1)
            return self._orders[name].popleft()

    def _order(self, name: str, count: int) -> None:
        while len(self._orders[name]) < count:
            turn = next(self._turns)
            pull = functools.partial(_pull, self._iterator, turn)
            self._orders[turn].append(self._puller.order(pull))


def _pull(iterator: Iterator[Any], name: str) -> list[Any]:
    element = next(iterator, END)
    return [] if element is END else [copy_to(element, name)]


def _deal(handle: Handle, name: str) -> list[Any]:
    check_cancelled()
    found: list[Any] = collect(residents.find(handle).claim(name))
    return found
