"""The host's side of `distribute_from_function`: pipelines, and the elements that they made."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from opmesh._serialization import snapshots
from opmesh._session.handle import Handle
from opmesh._training.data import carried, loaders, ordering, residents
from opmesh._training.data.reading import END, Position, Reading, iterator_at, read_again, skip
from opmesh._training.data.splitting import ByRows
from opmesh._training.protocol.rows import Columns
from opmesh_runtime.base.errors import FailedPreconditionError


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


class Made(NamedTuple):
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


class Step(NamedTuple):
    """What a pipeline gives for one step. Fewer elements than were asked for mean its end."""

    elements: list[Made]
    #: The state of its `Position`. Only the first step's has the `start`, and each has its own
    #: `jumps`.
    position: dict[str, Any]
    #: At its end, what will decide the next epoch.
    now: ordering.States | None


class _Pipeline:
    """Its client calls it from one thread at a time."""

    def __init__(self, fn: snapshots.Parts, context: InputContext) -> None:
        self._fn, self._context = snapshots.put_together(fn, local=True), context
        self.loader = self._call()
        self._used = False

    def for_an_epoch(self) -> Iterable[Any]:
        if self._used and isinstance(self.loader, Iterator):
            self.loader = self._call()
        self._used = True
        return self.loader

    def _call(self) -> Iterable[Any]:
        before, marks = ordering.global_states(), ordering.global_marks()
        loader: Iterable[Any] = self._fn(self._context)
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(
                "The function of distribute_from_function must return an iterable of batches, "
                f"not a {type(loader).__name__}."
            )
        #: The global generators that the function drew from, as they were before it did.
        self.origin = {name: before[name] for name in ordering.drawn_since(marks)}
        carried.watch(loader)
        return loader


class _Pass:
    """One epoch of a pipeline. Its client calls it from one thread at a time."""

    def __init__(self, loader: Iterable[Any], position: Position) -> None:
        self.loader, self.reading = loader, Reading(loader, ByRows, 0, position)
        self.made: list[Made] = []  # Of a step that an exception has cut short.
        self.start_sent = bool(position.taken)


def build(
    fn: snapshots.Parts, context: InputContext, origin: ordering.States, now: ordering.States
) -> Handle:
    """With an `origin` and a `now`, it makes again a pipeline that has given those."""
    if origin:
        with ordering.globals_as(origin):
            pipeline = _Pipeline(fn, context)
    else:
        pipeline = _Pipeline(fn, context)
    ordering.set_own(pipeline.loader, now)
    return residents.keep(pipeline)


def begin(handle: Handle) -> tuple[Handle, ordering.States]:
    """Returns a pass, and the pipeline's origin."""
    pipeline: _Pipeline = residents.find(handle)
    return residents.keep(_Pass(pipeline.for_an_epoch(), Position())), pipeline.origin


def resume(
    handle: Handle, since: Mapping[str, Any], saved: Mapping[str, Any], wanted: list[int]
) -> tuple[Handle, list[Handle]]:
    """Returns a pass at the saved position, and the elements at the wanted places before it.

    None of those comes before the position `since`.
    """
    position, elements = Position(saved), []
    resumed = _Pass(residents.find(handle).for_an_epoch(), position)
    if position.taken:
        loader, earlier = resumed.loader, Position({**since, "start": position.start})
        clues = loaders.clues(loader, position.roles)
        with ordering.globals_as(position.start):
            iterator, at = iterator_at(loader, earlier), earlier.taken
            for place in wanted:
                skip(iterator, at, place, position)
                if (batch := read_again(iterator, place, position)) is END:
                    raise FailedPreconditionError(
                        f"A pipeline that was made again has no batch {place + 1}. The function "
                        "of distribute_from_function must give the same batches for the same ctx."
                    )
                elements.append(residents.keep(ByRows(batch, clues)))
                at = place + 1
            skip(iterator, at, position.taken, position)
        resumed.reading.iterator, position.first = iterator, earlier.first
    return residents.keep(resumed), elements


def step(handle: Handle, count: int) -> Step:
    current: _Pass = residents.find(handle)
    reading = current.reading
    while len(current.made) < count and (element := reading.take()) is not END:
        found = (element.rows, element.weight, element.columns, _outline(element.whole))
        current.made.append(Made(residents.keep(element), reading.position.taken - 1, *found))
        reading.position.mark(current.loader)
    made, current.made = current.made, []
    position = copy.copy(reading.position)
    if current.start_sent:
        position.start = {}
    current.start_sent, reading.position.jumps = True, {}
    now = ordering.own_states(current.loader) if len(made) < count else None
    return Step(made, position.state(), now)


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items()}
    return [_outline(item) for item in value] if isinstance(value, list | tuple) else None
