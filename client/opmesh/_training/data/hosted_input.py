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
from opmesh._training.data import pipeline
from opmesh._training.data.batch import Destination, FunctionSplitter, ProcessBatch
from opmesh._training.data.cursor import Position
from opmesh._training.data.distributed import DistributedInput, Exchange, State, agree_on_rows
from opmesh._training.data.hosted_batch import HostedBatch, fetch_filler, weights_of
from opmesh._training.data.iterators import Prefetcher, calls, collect
from opmesh._training.data.pipeline import (
    HostedElement,
    InputContext,
    PipelineReader,
    PipelineRecord,
    PipelineSpec,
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
        self._controller, self._exchange, self._pool = controller, exchange, ReaderPool()
        self._name = name_of(fn)
        # The thread that iterates owns these: the latest of each pipeline, and what it is like.
        self._built: dict[PipelineSpec, Handle] = {}
        self._records: list[PipelineRecord] = []
        self._numbering: tuple[int, int] | None = None
        with scope.entered(None):
            self._fn = pickling.freeze(pickling.take_apart(fn, "The input's function"))
            self._retry_on_loss(self._build)

    def _origin(self) -> str:
        return self._name

    def _between_epochs(self) -> State:
        return _state(self._records, ended=True)

    def _begin(self, restored: State | None) -> _HostedEpoch:
        if restored is not None:
            records = [PipelineRecord.from_state(saved) for saved in restored["pipelines"]]
            if mid_epoch := any(record.position["taken"] for record in records):
                layout = self._controller.layout()
                if _is_shared(layout) and [r.spec for r in records] != list(self._specs(layout)):
                    raise FailedPreconditionError(
                        "This input was saved in mid-epoch by another process, or with another "
                        "number of processes. Restore without it, to begin a new epoch."
                    )
            self._records, self._built = records, {}
            if mid_epoch:
                return _HostedEpoch(self, list(map(self._reader, records)))
        return _HostedEpoch(self, self._retry_on_loss(self._start))

    def _retry_on_loss(self, attempt: Callable[[ReplicaLayout], Any]) -> Any:
        """Waits for the runs first, since they would draw from the hosts' generators too."""
        while True:
            self._controller.drain()
            layout = self._controller.layout()
            try:
                return attempt(layout)
            except UnavailableError:
                if self._controller.layout() == layout:
                    raise

    def _specs(self, layout: ReplicaLayout) -> dict[PipelineSpec, str]:
        """The pipelines that the replicas need, each with the name of its host."""
        feeds = Counter(map(host_of, layout.devices))
        first, total = 0, len(feeds)
        if _is_shared(layout):
            if self._numbering is None:
                counts = self._exchange((layout.first, len(feeds)))
                before = sum(count for rank, count in counts if rank < layout.first)
                self._numbering = before, sum(count for _, count in counts)
            first, total = self._numbering
        return {
            PipelineSpec(InputContext(index, total, layout.total), count): host
            for index, (host, count) in enumerate(feeds.items(), first)
        }

    def _build(self, layout: ReplicaLayout) -> None:
        """Has each host make its pipeline, side by side, unless it has that one already."""
        known = {record.spec: record for record in self._records}
        prefetchers, pending, built = [], {}, {}
        for spec, name in self._specs(layout).items():
            host, record = scope.resolve(name), known.get(spec) or PipelineRecord(spec)
            if spec in self._built and self._built[spec].device is host:
                built[spec] = self._built[spec]
                continue
            arguments = (self._fn, spec.context, record.origin, record.now)
            prefetchers.append(Prefetcher())
            build = functools.partial(calls.run, host, pipeline.build, *arguments)
            pending[spec] = prefetchers[-1].submit(build)
        built |= {spec: collect(each) for spec, each in pending.items()}
        self._built = {spec: built[spec] for spec in self._specs(layout)}

    def _start(self, layout: ReplicaLayout) -> list[PipelineReader]:
        self._build(layout)
        readers = [self._reader(PipelineRecord(spec)) for spec in self._built]
        self._pool.wait_for_prefetch([built.device for built in self._built.values()])
        for reader, built in zip(readers, self._built.values(), strict=True):
            reader.begin(built)
        self._records = [reader.record for reader in readers]
        return readers

    def _reader(self, record: PipelineRecord) -> PipelineReader:
        return PipelineReader(self._fn, record, self._prefetch, self._pool)


class _HostedEpoch:
    """One epoch of a `HostedInput`. Its iterator owns it."""

    def __init__(self, source: HostedInput, readers: list[PipelineReader]) -> None:
        self._source, self._readers = source, readers
        self._destination = Destination(source._controller.layout, source._to_device)
        self._records, self._ended = [reader.record for reader in readers], False
        # It is updated only between steps, so that a step which was cut short does not show.
        self._state = _state(self._records, ended=False)
        self.state = self._state.copy
        self._taken: list[list[HostedElement]] = []  # By reader, for the next step.
        self._lender: HostedElement | None = None

    def next(self) -> PerReplica | None:
        if self._ended:
            return None
        for reader in self._readers[len(self._taken) :]:
            self._taken.append(self._take(reader))
        slots: list[HostedElement | None] = []
        for reader, taken in zip(self._readers, self._taken, strict=True):
            slots += [*taken, *[None] * (reader.record.spec.feeds - len(taken))]
        batch = self._batch(slots)
        self._taken, self._ended = [], batch is None
        self._state.update(_state(self._records, self._ended))
        if batch is None:
            self._source._built = {r.record.spec: r.pipeline for r in self._readers if r.pipeline}
        return batch

    def _take(self, reader: PipelineReader) -> list[HostedElement]:
        controller = self._source._controller
        while True:
            if reader.lost and not reader.ended:
                controller.drain()
                reader.ensure_host(controller.layout())
            try:
                return reader.take()
            except UnavailableError:
                if not reader.lost:
                    raise

    def _batch(self, slots: list[HostedElement | None]) -> PerReplica | None:
        source, elements = self._source, list(filter(None, slots))
        lenders = [element for element in elements if element.rows != 0]
        lender = self._lender = next(filter(None, [*lenders, self._lender, *elements]), None)
        rows = None
        if source._numbering is not None:
            filler = functools.partial(fetch_filler, lender) if lender else None
            own = weights_of(slots) if elements else None
            rows, lent = agree_on_rows(source._exchange, source._controller.layout(), own, filler)
            if rows is None:
                return None
            if lender is None:
                return ProcessBatch(FunctionSplitter.repeating(lent), rows, self._destination)
        elif not elements:
            return None
        assert lender is not None
        return HostedBatch(slots, lender, rows, self._destination)


def _state(records: list[PipelineRecord], ended: bool) -> State:
    fresh = {"position": Position().state()} if ended else {}
    return {"pipelines": [{**record.state(), **fresh} for record in records]}


def _is_shared(layout: ReplicaLayout) -> bool:
    return len(layout.devices) < layout.total
