"""One epoch of one pipeline, as the client follows it from host to host."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from opmesh._serialization import snapshots
from opmesh._session.handle import Handle
from opmesh._session.peer import Device
from opmesh._tensor import scope
from opmesh._training.controller.values import Places
from opmesh._training.data import pipeline, residents
from opmesh._training.data.pipeline import InputContext, Made, Step
from opmesh._training.data.puller import Order, Puller, collect
from opmesh._training.data.reading import Position, latest_jumps
from opmesh_runtime.base.device_spec import host_of
from opmesh_runtime.base.errors import UnavailableError


class Plan(NamedTuple):
    """What one pipeline is asked for."""

    context: InputContext
    #: How many replicas it feeds.
    feeds: int


class Held:
    """An element that has been handed out. While this lives, a lost element is made again."""

    def __init__(self, track: Track, made: Made, since: dict[str, Any]) -> None:
        """`since` is the position before its step."""
        self.track, self.since, self.outline = track, since, made.outline
        self.rows, self.weight, self.columns = made.rows, made.weight, made.columns
        self.handle = made.handle  # Its track's lock guards changes.


class Record:
    """All that it takes to make a pipeline again where it was. Its track's lock guards it."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.plan = Plan(InputContext(*saved["context"]), saved["feeds"])
        self.origin, self.position, self.now = saved["origin"], saved["position"], saved["now"]

    @classmethod
    def fresh(cls, plan: Plan) -> Record:
        context, position = list(vars(plan.context).values()), Position().state()
        return cls(
            {"context": context, "feeds": plan.feeds, "origin": {}, "position": position, "now": {}}
        )

    def state(self) -> dict[str, Any]:
        return {
            "context": list(vars(self.plan.context).values()),
            "feeds": self.plan.feeds,
            "origin": self.origin,
            "position": self.position,
            "now": self.now,
        }


class Track:
    """It never calls the strategy, so it can be used under the crew's lock."""

    def __init__(self, fn: snapshots.Parts, record: Record, depth: int, peers: Peers) -> None:
        self.record, self._fn, self._depth, self._peers = record, fn, depth, peers
        self._lock = threading.RLock()  # Guards the fields below.
        #: Its pipeline and its pass. None until it has a host.
        self.pipeline: Handle | None = None
        self._pass: Handle | None = None
        self.ended = False
        self._puller = Puller()
        self._ahead: deque[Order] = deque()
        self._held: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()
        peers.add(self)

    @property
    def lost(self) -> bool:
        return self._pass is None or residents.is_lost(self._pass.device)

    def begin(self, built: Handle) -> None:
        """Starts an epoch of that pipeline, and asks for its first step."""
        with self._lock:
            self._pass, self.record.origin = residents.call(built.device, pipeline.begin, built)
            self.pipeline = built
            self._order(1)

    def take(self) -> list[Held]:
        """The next step's elements. Raises UnavailableError if its host is lost first."""
        with self._lock:
            if self.ended:
                return []
            self._order(1)
            self._ahead[0].wait()
            step: Step = collect(self._ahead.popleft())
            since = self.record.position
            start = step.position["start"] or since["start"]
            jumps = latest_jumps(since.get("jumps", {}) | step.position["jumps"])
            self.record.position = {**step.position, "start": start, "jumps": jumps}
            held = {made.place: Held(self, made, since) for made in step.elements}
            self._held.update(held)
            if step.now is None:
                self._order(self._depth)
            else:
                self.ended, self.record.now = True, step.now
            return list(held.values())

    def mend(self, places: Places) -> None:
        """If it has no host, makes it again on a live one, with the elements that are still held.

        That borrows the host's global generators, so no run should be in flight.
        """
        while self._stranded(places):
            host = self._peers.choose_host(places)
            with self._lock:
                try:
                    if self._stranded(places):
                        self._move(host)
                except UnavailableError:
                    if not residents.is_lost(host):
                        raise

    def _stranded(self, places: Places) -> bool:
        """A host that is leaving may go at any moment, once the strategy has let go of it."""
        if self._pass is None or self.lost:
            return True
        host = self._pass.device
        return host.peer.leaving and host_of(host.name) not in map(host_of, places.devices)

    def _move(self, host: Device) -> None:
        record, held = self.record, dict(self._held)
        wanted, now = sorted(held), {} if record.position["taken"] else record.now
        context = record.plan.context
        built = residents.call(host, pipeline.build, self._fn, context, record.origin, now)
        positions = (held[wanted[0]].since if wanted else record.position, record.position)
        resumed, handles = residents.call(host, pipeline.resume, built, *positions, wanted)
        for place, handle in zip(wanted, handles, strict=True):
            held[place].handle = handle
        self._ahead.clear()
        self.pipeline, self._pass = built, resumed

    def _order(self, count: int) -> None:
        assert self._pass is not None
        arguments = (self._pass.device, pipeline.step, self._pass, self.record.plan.feeds)
        while len(self._ahead) < count:
            self._ahead.append(self._puller.order(functools.partial(residents.call, *arguments)))


class Peers:
    """The tracks of one input that are still in use. Each operation on the set is atomic."""

    def __init__(self) -> None:
        self._tracks: weakref.WeakValueDictionary[int, Track] = weakref.WeakValueDictionary()

    def add(self, track: Track) -> None:
        self._tracks[id(track)] = track

    def choose_host(self, places: Places) -> Device:
        """The live host with the fewest pipelines, once those have stopped reading."""
        hosts = live_hosts(places)
        passes = {t: t._pass.device for t in self._all() if t._pass is not None and not t.ended}
        load = Counter(passes.values())
        host = min(hosts, key=load.__getitem__)
        self.settle([host])
        return host

    def settle(self, hosts: Sequence[Device]) -> None:
        for track in self._all():
            if track._pass is not None and track._pass.device in hosts:
                for order in track._ahead.copy():
                    order.wait()

    def _all(self) -> list[Track]:
        return [track for ref in self._tracks.valuerefs() if (track := ref()) is not None]


def live_hosts(places: Places) -> list[Device]:
    hosts, error = [], UnavailableError("No worker is left to run the input's pipelines.")
    for name in dict.fromkeys(map(host_of, places.devices)):
        try:
            hosts.append(scope.resolve(name))
        except UnavailableError as lost:
            error = lost
    if not hosts:
        raise error
    return hosts
