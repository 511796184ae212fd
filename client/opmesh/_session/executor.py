"""Executors: each is one order of work, with a lane on every device that it uses."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from opmesh._session.lane import Lane, WaitLimit, closed_error
from opmesh._session.peer import PeerDevice
from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import check_cancelled
from opmesh_runtime.transport.link import PendingReply

# How many other lanes are looked at for each that is opened, on average.
_LOOKS_PER_LANE = 16

_serials = itertools.count()


class Executor:
    """An order of work. Its ops run in order on each device, and never wait for another's.

    Each thread has a default executor. Choose another with `om.executor_scope`.

    Args:
        enable_async: With streaming off, the caller still goes on while the work runs, one item
            at a time across all devices.
        enable_streaming_enqueue: Send each op before the last has finished. With both off, every
            op finishes, or raises, at its call.
    """

    def __init__(self, enable_async: bool = False, enable_streaming_enqueue: bool = True) -> None:
        self._serial = next(_serials)
        self._streaming = enable_streaming_enqueue
        self._blocking = not (enable_async or enable_streaming_enqueue)
        self._wait_limit: WaitLimit | None = None
        self._pending_work: Collection[PendingWork] = ()
        self._lock = threading.RLock()  # Guards changes to the fields below.
        self._lanes: dict[PeerDevice, Lane] = {}
        self._opened = 0  # How many, since it last dropped those of lost devices.
        self._latest: Sequence[Lane] = ()  # With streaming off, where the last item went.
        # Of calls, until they are reported or their context closes.
        self._cancellations: dict[object, tuple[PeerDevice, OpmeshError]] = {}
        self._abandoned = False

    def __del__(self) -> None:
        for lane in getattr(self, "_lanes", {}).values():
            lane.peer.dropped_lanes.append(lane)

    def __repr__(self) -> str:
        enable_async = not self._blocking and not self._streaming
        return f"Executor({enable_async=}, enable_streaming_enqueue={self._streaming})"

    def wait(self) -> None:
        """Waits for all that has been queued, and raises what has failed and not been reported."""
        _raise_first(self._settle(list(self._lanes.values())))

    def clear_error(self) -> None:
        """Waits for all that has been queued, and discards its failures."""
        self._settle(list(self._lanes.values()))

    # The rest is for opmesh's own modules. It has underscores because the class is public.

    def _has_lane(self, id: int) -> bool:
        return any(lane.id == id for lane in self._lanes.values())

    def _may_have_work(self) -> bool:
        """False if a wait would have nothing to wait for or to report."""
        return bool(self._lanes or self._cancellations or self._pending_work)

    def _limit_here(self) -> WaitLimit:
        """A limit at the place that its work has come to."""
        return WaitLimit(self._serial, self._lanes.values())

    def _include(self, work: PendingWork) -> None:
        """Has its waits include that work too."""
        if work not in self._pending_work:
            with self._lock:
                self._pending_work = weakref.WeakSet([*self._pending_work, work])

    def _defer_cancellation(self, call: object, device: PeerDevice, error: OpmeshError) -> None:
        """Has its next wait report that call's cancellation, unless that is dropped first."""
        with self._lock:
            self._cancellations[call] = device, error

    def _drop_cancellation(self, call: object) -> None:
        with self._lock:
            self._cancellations.pop(call, None)

    def _drain(self) -> None:
        """Waits for all that has been queued, and leaves its failures to be reported later."""
        for work in list(self._pending_work):
            work.drain()
        for done in [lane.reached(lane.position) for lane in self._lanes.values()]:
            done.wait()

    def _lane(self, device: PeerDevice) -> Lane:
        """The lane for the next item on that device."""
        if not self._streaming:
            return self._lanes_for([device])[0]
        check_cancelled()
        return self._open(device)

    def _lanes_for(self, devices: Iterable[PeerDevice]) -> list[Lane]:
        """The lanes for the next item, which runs on all those devices at once."""
        check_cancelled()
        lanes = [self._open(device) for device in devices]
        if not self._streaming:
            earlier, self._latest = self._latest, lanes
            for lane in lanes:
                lane.follow((other, other.position) for other in earlier)
        return lanes

    def _issued(self, *lanes: Lane) -> None:
        """Follows each op: waits for it if need be, and else for room."""
        if self._blocking:
            _raise_first(self._settle(lanes, everything=False))
        for lane in lanes:
            lane.make_room()

    def _open(self, device: PeerDevice) -> Lane:
        lane = self._lanes.get(device)
        if device.peer.link.error is not None:
            if lane is not None:
                lane.heard = lane.position
            device.peer.check()
        if lane is not None:
            return lane
        with self._lock:
            if self._abandoned:
                raise closed_error()
            lanes, self._opened = self._lanes.copy(), self._opened + 1
            if self._opened * _LOOKS_PER_LANE >= len(lanes):
                lanes, self._opened = {d: one for d, one in lanes.items() if not _finished(one)}, 0
            if device not in lanes:
                lanes[device] = Lane(device, self._serial, self._wait_limit)
            self._lanes = lanes
            return lanes[device]

    def _settle(self, lanes: Iterable[Lane], everything: bool = True) -> list[BaseException]:
        """Waits for those lanes. Whatever has failed counts as reported by the errors returned."""
        asked = []
        for lane in lanes:
            request = PendingReply()
            unheard = lane.unheard
            position = lane.add(worker_pb2.Item(sync=worker_pb2.Sync()), request=request)
            asked.append((lane, unheard, position, request))
        for *_, request in asked:
            request.wait()
        errors: list[BaseException] = []
        failures: dict[object, list[common_pb2.Error]] = {}
        for lane, unheard, position, request in asked:
            lane.heard = max(lane.heard, position)
            if request.value is not None:
                lane.note_done(position)
                failures.setdefault(lane.peer.client, []).extend(request.value.message.failures)
            elif request.refusal is not None and unheard:  # The device itself has failed.
                failures.setdefault(lane.peer.client, []).append(request.refusal)
            elif request.error is not None and unheard and not lane.peer.client.closed:
                errors.append(error_codec.fresh(request.error))
        for client in {lane.peer.client for lane, *_ in asked if failures.get(lane.peer.client)}:
            errors.insert(0, client.report(failures[client]))
        if everything:
            with self._lock:
                cancelled, self._cancellations = self._cancellations, {}
            errors += [
                error_codec.fresh(e) for at, e in cancelled.values() if not at.peer.client.closed
            ]
            errors += settle(self._pending_work)
        return errors

    def _cancel_lane(self, lane: Lane) -> None:
        """Drops what that lane has yet to do, if it is one of its own."""
        with self._lock:
            if self._lanes.get(lane.device) is not lane:
                return
            self._lanes = {d: other for d, other in self._lanes.items() if other is not lane}
        lane.close(cancel=True)

    def _cancel(self, for_good: bool) -> None:
        """Closes its lanes, for a function that has been cancelled."""
        with self._lock:
            self._abandoned = for_good
            lanes, self._lanes = self._lanes, {}
        for lane in lanes.values():
            lane.close(cancel=True)


def _raise_first(errors: list[BaseException]) -> None:
    if errors:
        for text in list(dict.fromkeys(map(str, errors)))[1:]:
            errors[0].add_note(f"Also: {text}")
        # Popped, because a local that held it would put the caller's frames in a cycle.
        raise errors.pop(0)


def _finished(lane: Lane) -> bool:
    """Its link has ended, and there is nothing left to tell the user."""
    ended = lane.peer.link.error is not None
    return ended and (not lane.unheard or lane.peer.client.closed)


class PendingWork(Protocol):
    """Work that the client keeps queued itself, which waits for an executor must cover too."""

    def drain(self) -> None:
        """Waits for all of it, and leaves its failure to be reported later."""

    def settle(self) -> BaseException | None:
        """Waits for all of it. If a failure has not been reported, the result is its report."""


def settle(pending_work: Iterable[PendingWork]) -> list[BaseException]:
    return [error for work in list(pending_work) if (error := work.settle()) is not None]
