"""Ends the collectives that the replicas of one reconfiguration would wait in for ever."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opmesh._functions.calls import Call
from opmesh._session.peer import PeerDevice
from opmesh._training.controller.calls import shipment_of
from opmesh._training.replica import cancelling, service
from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import host_of
from opmesh_runtime.base.errors import OpmeshError


class Interrupter:
    """Links' readers use it too, so it has a lock of its own and never waits or fails."""

    def __init__(self, controller: int, key: int, devices: Sequence[PeerDevice]) -> None:
        """`key` is that of the assignments of the replicas on those devices."""
        self._controller, self._key, self._devices = controller, key, devices
        self._lock = threading.Lock()  # Guards the fields below.
        self._cancelled: set[int] = set()  # The managers that the replicas have been told of.
        self._first = math.inf  # The earliest run that it has been told to stop at.

    def stop(self, first: int) -> None:
        """Ends the collectives of the runs from `first` on."""
        with self._lock:
            was, self._first = self._first, min(self._first, first)
        if first < was:
            for device in self._devices:
                self._notify(service.interrupt, device, first)

    def fail_extra_collectives(self, index: int, number: int, collectives: int) -> None:
        """Has that replica, which has finished the run, fail any collective that waits for it."""
        self._notify(service.fail_extra_collectives, self._devices[index], number, collectives)

    def fail_extra_collectives_latest(self, index: int) -> None:
        """The same, for the last run that it has finished."""
        self._notify(service.fail_extra_collectives_latest, self._devices[index])

    def cancel(self, manager: int) -> None:
        """Fails the steps that the manager with that key covers."""
        with self._lock:
            if manager in self._cancelled:
                return
            self._cancelled.add(manager)
        for device in self._devices:
            _send(cancelling.cancel, device, manager)

    def _notify(self, entry: Callable[..., Any], device: PeerDevice, *args: Any) -> None:
        _send(entry, device, device.name, self._controller, self._key, *args)


def _send(entry: Callable[..., Any], device: PeerDevice, *args: Any) -> None:
    """To the host, since a call on a lazy device would cut the graph of the run in progress."""

    def send() -> None:
        with contextlib.suppress(OpmeshError):
            host = device.peer.device(host_of(device.name))
            Call(shipment_of(entry), args, {}, host).run_outside_lanes(math.inf)

    threads.spawn(send, "opmesh-strategy")
