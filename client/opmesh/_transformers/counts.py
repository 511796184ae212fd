"""Finds a count of one replica's rows, on which replicas with as many rows each agree.

When a step changes a number in a new way, each replica runs the step again by itself. The number
counts its own rows if it comes out the same without the others, but not with each row twice.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from opmesh._training.replica.current import current_run
from opmesh._training.replica.exact import shares, weighting
from opmesh._training.replica.exact.attempts import Attempts, TrialAttempt
from opmesh._training.replica.exact.sketches import Sketches
from opmesh._transformers.comparing import CONTAINERS, LONGEST, is_record
from opmesh_runtime.compat.dispatch import no_dispatch, no_torch_function

#: The path of one of the Trainer's attributes, or a holder's index and the name of one of its own.
Key = str | tuple[int, str]
#: An attribute's key, and the way from there to a number in it.
Path = tuple[Any, ...]
#: Which of an attribute's numbers a step has changed, and for each whether by a multiple of its
#: rows. That is None for a new one.
Pattern = frozenset[tuple[Path, bool | None]]
Numbers = dict[Path, float]

# An attribute is tried at most this often, as when each step adds an entry to it.
_MOST_PATTERNS = 8


class Counts(NamedTuple):
    """What a replica has found out in one step."""

    #: The changes that it has tried, which need not be tried again.
    tried: dict[Key, Pattern]
    #: The numbers that depend on how many rows it has, with their values.
    own: set[tuple[Path, float]]


@dataclasses.dataclass
class _Reading:
    keys: Collection[Key]
    before: Numbers = dataclasses.field(default_factory=dict)
    after: Numbers = dataclasses.field(default_factory=dict)


# That of the attempt which is running, and the rows of the real step's whole batch.
_attempt: ContextVar[tuple[_Reading, int] | None] = ContextVar("opmesh_recount", default=None)


def rows_of_the_batch() -> int:
    """Those from which the step's other arguments were computed."""
    attempt = _attempt.get()
    return sum(current_run().rows) if attempt is None else attempt[1]


class RowCounter:
    """One execution of a step on a replica. The run's thread owns it."""

    def __init__(self, read: Callable[[Key], Any], tried: Mapping[Key, set[Pattern]]) -> None:
        """`read` gives an attribute's value. `tried` has what earlier steps have tried."""
        self._read, self._tried, self._run = read, tried, current_run()
        self._before: Numbers = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The scope of the user's code, within that in which the Trainer has its attributes."""
        attempt = _attempt.get()
        reading = _Reading(()) if attempt is None else attempt[0]
        self._before = reading.before = self._numbers(reading.keys or self._tried)
        try:
            yield
        finally:
            reading.after = self._numbers(reading.keys)

    def check(self, changed: Mapping[Key, Any]) -> Counts:
        """After the real step, with the new values. Unequal shares show a count by themselves."""
        run, counts = self._run, Counts({}, set())
        live = list(filter(None, run.rows))
        if run.trial is not None or run.borrowed or len(live) < 2 or len(set(live)) > 1:
            return counts
        if not (run.exact and run.has_batch and run.step.start.complete):
            return counts
        real: Numbers = {}
        for key, value in changed.items():
            if len(tried := self._tried.get(key, ())) < _MOST_PATTERNS:
                numbers = _numbers_in(value, (key,))
                if (pattern := _pattern(self._before, numbers, live[0])) and pattern not in tried:
                    counts.tried[key] = pattern
                    real |= numbers
        if real:
            attempts = Attempts(run, lambda _: (weighting.ROWS,))
            with attempts.paused():
                self._recount(attempts, real, live[0], counts)
        return counts

    def _recount(self, attempts: Attempts, real: Numbers, rows: int, counts: Counts) -> None:
        if (alone := self._attempt(attempts, counts.tried, 0, rows)) is None:
            return
        for key in counts.tried:  # The first time, it was not known what they had been before.
            own = {path: value for path, value in real.items() if path[0] == key}
            counts.tried[key] = _pattern(alone.before, own, rows)
        unsure = {p for p, v in real.items() if alone.after.get(p) == v != alone.before.get(p)}
        # Half the rows, twice, take no more memory. A step may fail on those, or count none.
        half = max(1, rows // 2)
        for span in dict.fromkeys([(0, half), (rows // 2, rows), (0, min(2, rows))]):
            once = self._attempt(attempts, counts.tried, *span) if unsure else None
            if once is None or not (twice := self._attempt(attempts, counts.tried, *span, 2)):
                continue
            for path in unsure & once.after.keys() & twice.after.keys():
                before, first, second = once.before.get(path), once.after[path], twice.after[path]
                if _differ(before or 0, first, second):
                    counts.own.add((path, real[path]))
                if not before == first == second:
                    unsure.remove(path)

    def _attempt(
        self, attempts: Attempts, keys: Collection[Key], start: int, stop: int, times: int = 1
    ) -> _Reading | None:
        """Runs the step on those of its rows, so many times over. None if that fails."""
        run, reading, request = self._run, _Reading(keys), self._run.step.request
        contents, rows = list(request.contents), run.rows[run.group.rank]
        try:
            for slot, axes in request.scattered:
                part = shares.some(contents[slot], axes, rows, start, stop)
                contents[slot] = shares.join([part] * times, axes, [stop - start] * times)
        except (ValueError, TypeError, RuntimeError):
            return None
        attempt = TrialAttempt(Sketches(attempts.parameters, ()), focus=0, to_update=False)
        token = _attempt.set((reading, sum(run.rows)))
        try:
            result = attempts.alone((stop - start) * times, contents, attempt)
        finally:
            _attempt.reset(token)
        return None if result is None else reading

    def _numbers(self, keys: Collection[Key]) -> Numbers:
        return {p: n for key in keys for p, n in _numbers_in(self._read(key), (key,)).items()}


def _numbers_in(value: Any, path: Path) -> Numbers:
    """A container's length is one too. Activations and long arrays have none."""
    if isinstance(value, int | float | np.integer | np.floating):
        return {path: value.item() if isinstance(value, np.generic) else value}
    if type(value) is np.ndarray or (type(value) is Tensor and not value.is_meta):
        with no_torch_function(), no_dispatch():
            dense = not isinstance(value, Tensor) or not (value.requires_grad or value.is_sparse)
            items = value.reshape(-1).tolist() if dense and np.prod(value.shape) <= LONGEST else []
        real = (pair for pair in enumerate(items) if isinstance(pair[1], int | float))
        return {(*path, tuple(value.shape), at): number for at, number in real}
    parts = vars(value) if is_record(value) else value
    if not isinstance(parts, CONTAINERS) or len(path) > 6:
        return {}
    found: Numbers = {(*path, None): len(parts)}
    if not isinstance(parts, set | frozenset):
        for at, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            found |= _numbers_in(part, (*path, at if type(at) in (str, int) else repr(at)))
    return found


def _pattern(before: Numbers, after: Numbers, rows: int) -> Pattern:
    """Only names count in it, so that a list may grow."""
    changed = ((path, now, before.get(path)) for path, now in after.items())
    return frozenset(
        (
            tuple(at for at in path[1:] if isinstance(at, str)),
            None if old is None else (now - old) % rows == 0,
        )
        for path, now, old in changed
        if now != old
    )


def _differ(before: float, first: float, second: float) -> bool:
    """By more than the rounding of a mean in 16 bits, which is small beside what the step adds."""
    whole = not (first % 1 or second % 1)
    return abs(second - first) > (0 if whole else 0.05 * abs(first - before) + 1e-12 * abs(first))
