"""`strategy.distribute_from_function`: batches that the replicas' hosts make."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from opmesh._functions.serialized import name_of
from opmesh._serialization import pickling
from opmesh._session.handle import Handle
from opmesh._tensor import scope
from opmesh._training.controller.controller import TrainingController
from opmesh._training.controller.per_replica import PerReplica, ReplicaLayout
from opmesh._training.data import pipeline, residents
from opmesh._training.data.batch import FunctionSplitter, ProcessBatch
from opmesh._training.data.cursor import Position
from opmesh._training.data.distributed import DistributedInput, Exchange, State, agree_on_rows
from opmesh._training.data.hosted_batch import HostedBatch, fetch_spare, weights_of
from opmesh._training.data.iterators import Prefetcher, collect
from opmesh._training.data.pipeline import (
    HostedElement,
    InputContext,
    PipelineReader,
    PipelineSpec,
    PipelineState,
    ReaderPool,
)
from opmesh_runtime.base.device_spec import host_of
from opmesh_runtime.base.errors import FailedPreconditionError, UnavailableError


class HostedInput(DistributedInput):
    """What `strategy.distribute_from_function` returns."""

    _kind = "distribute_from_function"

    def __init__(
        self,
        fn: Callable[[InputContext], Iterable[Any]],
        controller: TrainingController,
        exchange: Exchange,
        prefetch: int,
        prefetch_to_device: bool,
    ) -> None:
        super().__init__(prefetch, prefetch_to_device)
        if not callable(fn):
            raise TypeError(
                f"distribute_from_function takes a function of ctx, not a {type(fn).__name__}. "
                "For an iterable of batches, use strategy.distribute."
            )
        self._controller, self._exchange, self._peers = controller, exchange, ReaderPool()
        self._name = name_of(fn)
        # The thread that iterates owns these: the latest of each pipeline, and what it is like.
        self._built: dict[PipelineSpec, Handle] = {}
        self._records: list[PipelineState] = []
        self._numbering: tuple[int, int] | None = None
        with scope.entered(None):
            self._fn = pickling.freeze(pickling.take_apart(fn, "The input's function"))
            self._despite_losses(self._build)

    def _origin(self) -> str:
        return self._name

    def _between_epochs(self) -> State:
        return _state(self._records, ended=True)

    def _begin(self, restored: State | None) -> _HostedEpoch:
        if restored is not None:
            records = [PipelineState(saved) for saved in restored["pipelines"]]
            if any(record.position["taken"] for record in records):
                places = self._controller.places()
                if _is_shared(places) and [r.plan for r in records] != list(self._plans(places)):
                    raise FailedPreconditionError(
                        "This input was saved in mid-epoch by another process, or with another "
                        "number of processes. Restore without it, to begin a new epoch."
                    )
                self._records, self._built = records, {}
                return _HostedEpoch(self, [self._track(record) for record in records])
            self._records, self._built = records, {}
        return _HostedEpoch(self, self._despite_losses(self._start))

    def _despite_losses(self, attempt: Callable[[ReplicaLayout], Any]) -> Any:
        """No run is in flight meanwhile, to draw from a host's generators as its pipeline does."""
        while True:
            self._controller.drain()
            places = self._controller.places()
            try:
                return attempt(places)
            except UnavailableError:
                if self._controller.places() == places:
                    raise

    def _plans(self, places: ReplicaLayout) -> dict[PipelineSpec, str]:
        """With the name of each one's host."""
        feeds = Counter(map(host_of, places.devices))
        first, total = 0, len(feeds)
        if _is_shared(places):
            if self._numbering is None:
                counts = self._exchange((places.first, len(feeds)))
                before = sum(count for rank, count in counts if rank < places.first)
                self._numbering = before, sum(count for _, count in counts)
            first, total = self._numbering
        return {
            PipelineSpec(InputContext(index, total, places.total), count): host
            for index, (host, count) in enumerate(feeds.items(), first)
        }

    def _build(self, places: ReplicaLayout) -> None:
        """Has each host make its pipeline, side by side, unless it has that one already."""
        known = {record.plan: record for record in self._records}
        pullers, orders, built = [], {}, {}
        for plan, name in self._plans(places).items():
            host, record = scope.resolve(name), known.get(plan) or PipelineState.fresh(plan)
            if plan in self._built and self._built[plan].device is host:
                built[plan] = self._built[plan]
                continue
            arguments = (self._fn, plan.context, record.origin, record.now)
            pull = functools.partial(residents.call, host, pipeline.build, *arguments)
            pullers.append(Prefetcher())
            orders[plan] = pullers[-1].order(pull)
        built |= {plan: collect(order) for plan, order in orders.items()}
        self._built = {plan: built[plan] for plan in self._plans(places)}

    def _start(self, places: ReplicaLayout) -> list[PipelineReader]:
        self._build(places)
        tracks = [self._track(PipelineState.fresh(plan)) for plan in self._built]
        self._peers.settle([built.device for built in self._built.values()])
        for track, built in zip(tracks, self._built.values(), strict=True):
            track.begin(built)
        self._records = [track.record for track in tracks]
        return tracks

    def _track(self, record: PipelineState) -> PipelineReader:
        return PipelineReader(self._fn, record, self._prefetch, self._peers)


class _HostedProgress:
    """Its epoch's iterator owns it."""

    def __init__(self, records: list[PipelineState]) -> None:
        self._records = records
        self.ended = False
        self.mark()

    def mark(self) -> None:
        """Between steps. A step that an exception has cut short is not handed out yet."""
        self._state = _state(self._records, self.ended)

    def state(self) -> State:
        return self._state


class _HostedEpoch:
    """Its iterator owns it."""

    def __init__(self, source: HostedInput, tracks: list[PipelineReader]) -> None:
        self._source, self._tracks = source, tracks
        self._progress = _HostedProgress([track.record for track in tracks])
        self.state = self._progress.state
        self._taken: list[list[HostedElement]] = []  # By track, for the next step.
        self._lender: HostedElement | None = None

    def next(self) -> PerReplica | None:
        if self._progress.ended:
            return None
        for track in self._tracks[len(self._taken) :]:
            self._taken.append(self._take(track))
        slots: list[HostedElement | None] = []
        for track, taken in zip(self._tracks, self._taken, strict=True):
            slots += [*taken, *[None] * (track.record.plan.feeds - len(taken))]
        batch = self._batch(slots)
        self._taken, self._progress.ended = [], batch is None
        self._progress.mark()
        if batch is None:
            self._source._built = {t.record.plan: t.pipeline for t in self._tracks if t.pipeline}
        return batch

    def _take(self, track: PipelineReader) -> list[HostedElement]:
        controller = self._source._controller
        while True:
            if track.lost and not track.ended:
                controller.drain()
                track.mend(controller.places())
            try:
                return track.take()
            except UnavailableError:
                if not track.lost:
                    raise

    def _batch(self, slots: list[HostedElement | None]) -> PerReplica | None:
        source, elements = self._source, list(filter(None, slots))
        lenders = [held for held in elements if held.rows != 0]
        lender = self._lender = next(filter(None, [*lenders, self._lender, *elements]), None)
        places, rows = source._controller.places, None
        if source._numbering is not None:
            spare = functools.partial(fetch_spare, lender) if lender else None
            own = weights_of(slots) if elements else None
            rows, lent = agree_on_rows(source._exchange, places(), own, spare)
            if rows is None:
                return None
            if lender is None:
                whole = FunctionSplitter(lambda batch, count: [batch] * count, lent)
                return ProcessBatch(whole, rows, places, source._to_device)
        elif not elements:
            return None
        assert lender is not None
        return HostedBatch(slots, lender, rows, places, source._to_device)


def _state(records: list[PipelineState], ended: bool) -> State:
    fresh = {"position": Position().state()} if ended else {}
    return {"pipelines": [{**record.state(), **fresh} for record in records]}


def _is_shared(places: ReplicaLayout) -> bool:
    return len(places.devices) < places.total
