"""The host's side of `distribute_from_function`: pipelines, and the elements that they made."""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opmesh._serialization import pickling
from opmesh._session.handle import Handle
from opmesh._session.peer import PeerDevice
from opmesh._tensor import scope
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.data import loader_state, loaders, residents
from opmesh._training.data.batch import RowSplitter
from opmesh._training.data.cursor import (
    END,
    Cursor,
    Position,
    iterator_at,
    latest_jumps,
    read_again,
    skip,
)
from opmesh._training.data.iterators import Pending, Prefetcher, collect
from opmesh._training.protocol.structure import Columns
from opmesh_runtime.base.device_spec import host_of
from opmesh_runtime.base.errors import FailedPreconditionError, UnavailableError


@dataclasses.dataclass(frozen=True)
class InputContext:
    """What the function of `distribute_from_function` is told.

    Attributes:
        input_pipeline_id: Which pipeline it is to make, from 0.
        num_input_pipelines: How many there are: one for each host.
        num_replicas: How many replicas all the pipelines feed.
    """

    input_pipeline_id: int
    num_input_pipelines: int
    num_replicas: int


class ElementInfo(NamedTuple):
    """What the client learns of an element."""

    handle: Handle
    #: Its place in the epoch, from 0.
    place: int
    #: As in its `Layout`. It needs no rows as long as it need not be cut.
    rows: int | None
    weight: int | None
    columns: Columns
    #: Its structure, without its leaves.
    outline: Any


class PipelineStep(NamedTuple):
    """What a pipeline gives for one step. Fewer elements than were asked for mean its end."""

    elements: list[ElementInfo]
    #: The state of its `Position`. Only the first step's has the `start`, and each has its own
    #: `jumps`.
    position: dict[str, Any]
    #: At its end, what will decide the next epoch.
    now: loader_state.States | None


class _Pipeline:
    """Its client calls it from one thread at a time."""

    def __init__(self, fn: pickling.Parts, context: InputContext) -> None:
        self._fn, self._context = pickling.put_together(fn, local=True), context
        self.loader = self._call()
        self._used = False

    def for_an_epoch(self) -> Iterable[Any]:
        if self._used and isinstance(self.loader, Iterator):
            self.loader = self._call()
        self._used = True
        return self.loader

    def _call(self) -> Iterable[Any]:
        before, marks = loader_state.global_states(), loader_state.global_marks()
        loader: Iterable[Any] = self._fn(self._context)
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(
                "The function of distribute_from_function must return an iterable of batches, "
                f"not a {type(loader).__name__}."
            )
        #: The global generators that the function drew from, as they were before it did.
        self.origin = {name: before[name] for name in loader_state.drawn_since(marks)}
        loader_state.watch_attributes(loader)
        return loader


class _PipelineEpoch:
    """One epoch of a pipeline. Its client calls it from one thread at a time."""

    def __init__(self, loader: Iterable[Any], position: Position) -> None:
        self.loader, self.reading = loader, Cursor(loader, RowSplitter, 0, position)
        self.made: list[ElementInfo] = []  # Of a step that an exception has cut short.
        self.start_sent = bool(position.taken)


def build(
    fn: pickling.Parts,
    context: InputContext,
    origin: loader_state.States,
    now: loader_state.States,
) -> Handle:
    """With an `origin` and a `now`, it makes again a pipeline that has given those."""
    if origin:
        with loader_state.globals_as(origin):
            pipeline = _Pipeline(fn, context)
    else:
        pipeline = _Pipeline(fn, context)
    loader_state.set_own(pipeline.loader, now)
    return residents.keep(pipeline)


def begin(handle: Handle) -> tuple[Handle, loader_state.States]:
    """Returns a pass, and the pipeline's origin."""
    pipeline: _Pipeline = residents.find(handle)
    return residents.keep(_PipelineEpoch(pipeline.for_an_epoch(), Position())), pipeline.origin


def resume(
    handle: Handle, since: Mapping[str, Any], saved: Mapping[str, Any], wanted: list[int]
) -> tuple[Handle, list[Handle]]:
    """Returns a pass at the saved position, and the elements at the wanted places before it.

    None of those comes before the position `since`.
    """
    position, elements = Position(saved), []
    resumed = _PipelineEpoch(residents.find(handle).for_an_epoch(), position)
    if position.taken:
        loader, earlier = resumed.loader, Position({**since, "start": position.start})
        clues = loaders.clues(loader, position.roles)
        with loader_state.globals_as(position.start):
            iterator, at = iterator_at(loader, earlier), earlier.taken
            for place in wanted:
                skip(iterator, at, place, position)
                if (batch := read_again(iterator, place, position)) is END:
                    raise FailedPreconditionError(
                        f"A pipeline that was made again has no batch {place + 1}. The function "
                        "of distribute_from_function must give the same batches for the same ctx."
                    )
                elements.append(residents.keep(RowSplitter(batch, clues)))
                at = place + 1
            skip(iterator, at, position.taken, position)
        resumed.reading.iterator, position.first = iterator, earlier.first
    return residents.keep(resumed), elements


def step(handle: Handle, count: int) -> PipelineStep:
    current: _PipelineEpoch = residents.find(handle)
    reading = current.reading
    while len(current.made) < count and (element := reading.take()) is not END:
        found = (element.rows, element.weight, element.columns, _outline(element.whole))
        current.made.append(
            ElementInfo(residents.keep(element), reading.position.taken - 1, *found)
        )
        reading.position.mark(current.loader)
    made, current.made = current.made, []
    position = copy.copy(reading.position)
    if current.start_sent:
        position.start = {}
    current.start_sent, reading.position.jumps = True, {}
    now = loader_state.own_states(current.loader) if len(made) < count else None
    return PipelineStep(made, position.state(), now)


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items()}
    return [_outline(item) for item in value] if isinstance(value, list | tuple) else None


class PipelineSpec(NamedTuple):
    """What one pipeline is asked for."""

    context: InputContext
    #: How many replicas it feeds.
    feeds: int


class HostedElement:
    """An element that has been handed out. While this lives, a lost element is made again."""

    def __init__(self, track: PipelineReader, made: ElementInfo, since: dict[str, Any]) -> None:
        """`since` is the position before its step."""
        self.track, self.since, self.outline = track, since, made.outline
        self.rows, self.weight, self.columns = made.rows, made.weight, made.columns
        self.handle = made.handle  # Its track's lock guards changes.


class PipelineState:
    """All that it takes to make a pipeline again where it was. Its track's lock guards it."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.plan = PipelineSpec(InputContext(*saved["context"]), saved["feeds"])
        self.origin, self.position, self.now = saved["origin"], saved["position"], saved["now"]

    @classmethod
    def fresh(cls, plan: PipelineSpec) -> PipelineState:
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


class PipelineReader:
    """It never calls the strategy, so it can be used under the controller's lock."""

    def __init__(
        self, fn: pickling.Parts, record: PipelineState, depth: int, peers: ReaderPool
    ) -> None:
        self.record, self._fn, self._depth, self._peers = record, fn, depth, peers
        self._lock = threading.RLock()  # Guards the fields below.
        #: Its pipeline and its pass. None until it has a host.
        self.pipeline: Handle | None = None
        self._pass: Handle | None = None
        self.ended = False
        self._puller = Prefetcher()
        self._ahead: deque[Pending] = deque()
        self._held: weakref.WeakValueDictionary[int, HostedElement] = weakref.WeakValueDictionary()
        peers.add(self)

    @property
    def lost(self) -> bool:
        return self._pass is None or residents.is_lost(self._pass.device)

    def begin(self, built: Handle) -> None:
        """Starts an epoch of that pipeline, and asks for its first step."""
        with self._lock:
            self._pass, self.record.origin = residents.call(built.device, begin, built)
            self.pipeline = built
            self._order(1)

    def take(self) -> list[HostedElement]:
        """The next step's elements. Raises UnavailableError if its host is lost first."""
        with self._lock:
            if self.ended:
                return []
            self._order(1)
            self._ahead[0].wait()
            step: PipelineStep = collect(self._ahead.popleft())
            since = self.record.position
            start = step.position["start"] or since["start"]
            jumps = latest_jumps(since.get("jumps", {}) | step.position["jumps"])
            self.record.position = {**step.position, "start": start, "jumps": jumps}
            held = {made.place: HostedElement(self, made, since) for made in step.elements}
            self._held.update(held)
            if step.now is None:
                self._order(self._depth)
            else:
                self.ended, self.record.now = True, step.now
            return list(held.values())

    def mend(self, places: ReplicaLayout) -> None:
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

    def _stranded(self, places: ReplicaLayout) -> bool:
        """A host that is leaving may go at any moment, once the strategy has let go of it."""
        if self._pass is None or self.lost:
            return True
        host = self._pass.device
        return host.peer.leaving and host_of(host.name) not in map(host_of, places.devices)

    def _move(self, host: PeerDevice) -> None:
        record, held = self.record, dict(self._held)
        wanted, now = sorted(held), {} if record.position["taken"] else record.now
        context = record.plan.context
        built = residents.call(host, build, self._fn, context, record.origin, now)
        positions = (held[wanted[0]].since if wanted else record.position, record.position)
        resumed, handles = residents.call(host, resume, built, *positions, wanted)
        for place, handle in zip(wanted, handles, strict=True):
            held[place].handle = handle
        self._ahead.clear()
        self.pipeline, self._pass = built, resumed

    def _order(self, count: int) -> None:
        assert self._pass is not None
        arguments = (self._pass.device, step, self._pass, self.record.plan.feeds)
        while len(self._ahead) < count:
            self._ahead.append(self._puller.order(functools.partial(residents.call, *arguments)))


class ReaderPool:
    """The tracks of one input that are still in use. Each operation on the set is atomic."""

    def __init__(self) -> None:
        self._tracks: weakref.WeakValueDictionary[int, PipelineReader] = (
            weakref.WeakValueDictionary()
        )

    def add(self, track: PipelineReader) -> None:
        self._tracks[id(track)] = track

    def choose_host(self, places: ReplicaLayout) -> PeerDevice:
        """The live host with the fewest pipelines, once those have stopped reading."""
        hosts = live_hosts(places)
        passes = {t: t._pass.device for t in self._all() if t._pass is not None and not t.ended}
        load = Counter(passes.values())
        host = min(hosts, key=load.__getitem__)
        self.settle([host])
        return host

    def settle(self, hosts: Sequence[PeerDevice]) -> None:
        for track in self._all():
            if track._pass is not None and track._pass.device in hosts:
                for order in track._ahead.copy():
                    order.wait()

    def _all(self) -> list[PipelineReader]:
        return [track for ref in self._tracks.valuerefs() if (track := ref()) is not None]


def live_hosts(places: ReplicaLayout) -> list[PeerDevice]:
    hosts, error = [], UnavailableError("No worker is left to run the input's pipelines.")
    for name in dict.fromkeys(map(host_of, places.devices)):
        try:
            hosts.append(scope.resolve(name))
        except UnavailableError as lost:
            error = lost
    if not hosts:
        raise error
    return hosts
