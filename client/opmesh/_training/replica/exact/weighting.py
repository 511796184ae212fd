"""Decides by how much each replica's loss counts, so that the gradients add up to one process's.

It is arithmetic on what the replicas report, so each of them comes to the same answer.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from opmesh._training.replica.exact.terms import Term, TermKind

#: A loss with more terms, as a loop over examples makes, is weighted as a whole.
MAX_TERMS = 12
MAX_COUNTS = 4
# Two weights this close are the same, but for the rounding of a float32 loss.
_ROUNDING = 1e-6
# The same for a guess that a trial goes on to check, and for losses of 16 bits.
_ROUGHLY = 2e-2
# A term that has grown this much beside the first makes a new situation.
_GROWTH = 30


class LossReport(NamedTuple):
    """What a replica says of its loss as a backward pass begins."""

    #: Tells apart the code that has led to it.
    code: int
    terms: tuple[Term, ...]
    #: What its cross entropies and ratios were divided by. The graph may not show those.
    counts: tuple[float, ...]
    #: Whether the loss is exactly 0, or a scalar was that may have become its divisor.
    zero: bool
    #: What the step has given to `set_weight`.
    given: float | None
    #: The terms that are sums of nothing, divided by a floor. It is not in the `row`.
    void: tuple[int, ...] = ()

    def row(self) -> list[float]:
        """The report as numbers for a collective. Every replica's row has the same length."""
        terms, counts = self.terms[: MAX_TERMS + 1], self.counts[:MAX_COUNTS]
        row = [self.code, self.zero, -1 if self.given is None else self.given]
        row += [len(terms), len(counts), *counts, *(number for term in terms for number in term)]
        return row + [0] * (5 + MAX_COUNTS + 3 * (MAX_TERMS + 1) - len(row))

    @classmethod
    def from_row(cls, row: Sequence[float]) -> LossReport:
        start = 5 + int(row[4])
        places = range(start, start + 3 * int(row[3]), 3)
        terms = tuple(Term(TermKind(int(row[i])), row[i + 1], int(row[i + 2])) for i in places)
        given = None if row[2] < 0 else row[2]
        return cls(int(row[0]), terms, tuple(row[5:start]), bool(row[1]), given)

    @property
    def kinds(self) -> tuple[TermKind, ...]:
        return tuple(term.kind for term in self.terms)


class WeightBy(enum.Enum):
    """What the replicas' values of a term are weighted by."""

    ROWS = enum.auto()
    #: Nothing: they are added up.
    SUM = enum.auto()
    #: The weight of the term with some index.
    TERM = enum.auto()
    #: The same, but a report that says `zero` adds none. Its divisor has been given a floor.
    TERM_UNLESS_ZERO = enum.auto()
    #: The count with some index.
    COUNT = enum.auto()
    GIVEN = enum.auto()


class Weight(NamedTuple):
    """What a term is weighted by. `at` is the index of a term or of a count."""

    by: WeightBy
    at: int = 0


#: One for each term, or one for the whole loss.
Rule = tuple[Weight, ...]
ROWS = Weight(WeightBy.ROWS)
SUM = Weight(WeightBy.SUM)
GIVEN = Weight(WeightBy.GIVEN)
FIRST = Weight(WeightBy.TERM)
_UNLESS_ZERO = Weight(WeightBy.TERM_UNLESS_ZERO)


class ReportTable:
    """The reports of all replicas. One with no rows has borrowed some, and counts for nothing."""

    def __init__(self, reports: Sequence[LossReport], rows: Sequence[int]) -> None:
        self.reports, self.rows = reports, rows
        self.live = [report for report, count in zip(reports, rows, strict=True) if count]
        kinds = {report.kinds for report in self.live}
        #: The kinds of the terms, if they are the same on every replica, and few enough.
        self.kinds = kinds.pop() if len(kinds) == 1 and len(self.live[0].terms) <= MAX_TERMS else ()
        #: How many losses are not zero. With fewer than two, a sum can look like a mean.
        self.nonzero = sum(not report.zero for report in self.live)
        self._situation: Hashable = None
        self.given = any(report.given is not None for report in self.live)

    def weights(self, weight: Weight) -> list[float]:
        pairs = zip(self.reports, self.rows, strict=True)
        return [_weight_of(report, rows, weight) if rows else 0.0 for report, rows in pairs]

    def shares(self, weight: Weight) -> list[float]:
        """What each replica's term is multiplied by."""
        if weight.by is WeightBy.SUM:
            return [float(bool(count)) for count in self.rows]
        weights = self.weights(weight)
        if not any(weights) and weight.by is WeightBy.GIVEN:
            return weights
        if weight.by is WeightBy.TERM_UNLESS_ZERO:
            own = self.weights(weight._replace(by=WeightBy.TERM))
            total = sum(weights) or max(own) or 1
            return [each / total for each in own]
        by_rows = _normalized(self.rows)
        shares = _normalized(weights) if any(weights) else by_rows
        return by_rows if _close(shares, by_rows) else shares

    def situation(self) -> Hashable:
        """A key that is equal for passes that one rule suits. It says which weights agree."""
        self._situation = self._situation or self._find_situation()
        return self._situation

    def _find_situation(self) -> Hashable:
        columns = [Weight(WeightBy.TERM, at) for at in range(max(1, len(self.kinds)))]
        columns += [
            Weight(WeightBy.COUNT, at) for at in range(max(len(r.counts) for r in self.live))
        ]
        known = [_normalized(self.rows), _normalized([bool(count) for count in self.rows])]
        pattern = [_close(known[0], known[1]), all(self.rows)]
        for column in columns:
            known.append(_normalized(self.weights(column)))
            pattern += [_close(known[-1], other) for other in known[:-1]]
        codes = frozenset((report.code, report.zero) for report in self.live)
        # A term that is being warmed up was too small to show anything.
        totals = [sum(self.weights(Weight(WeightBy.TERM, at))) for at in range(len(self.kinds))]
        sizes = [int(math.log(t / totals[0], _GROWTH)) for t in totals[1:] if t and totals[0]]
        return codes, self.kinds, self.given, tuple(pattern), tuple(sizes)

    def guess(self) -> Rule:
        """The likeliest rule, for a step that cannot be tried."""
        if self.given:
            return (GIVEN,)
        if len(self.live) == 1:
            return (ROWS,)
        if self.kinds == (TermKind.OTHER,) and all(len(report.counts) == 1 for report in self.live):
            return (Weight(WeightBy.COUNT),)
        return _simplest([self._guess_term(at) for at in range(len(self.kinds))] or [ROWS])

    def without_batch(self) -> Rule:
        """The replicas weigh the same, unless their losses say that they are over more or less."""
        if self.given:
            return (GIVEN,)
        if set(self.kinds) == {TermKind.CONTINUED}:
            return (SUM,)
        counted = all(len(report.counts) == len(report.terms) == 1 for report in self.live)
        return (Weight(WeightBy.COUNT) if counted else ROWS,)

    def most_different(self) -> int:
        """The replica whose loss is the least like that of the first one with rows."""
        first, *others = (rank for rank, count in enumerate(self.rows) if count)
        columns = [self.weights(FIRST), self.weights(Weight(WeightBy.COUNT))]

        def difference(rank: int) -> tuple[bool, float, int]:
            a, b = self.reports[first], self.reports[rank]
            each = [[column[i] / self.rows[i] for i in (first, rank)] for column in columns]
            unlike = (a.code, a.zero, a.kinds) != (b.code, b.zero, b.kinds)
            return unlike, sum(abs(x - y) for x, y in each), abs(self.rows[first] - self.rows[rank])

        return max(others, key=difference)

    def _guess_term(self, at: int) -> Weight:
        terms = [report.terms[at] for report in self.live]
        if self.kinds[at] in (TermKind.OTHER, TermKind.CONTINUED):
            return ROWS if self.kinds[at] is TermKind.OTHER else SUM
        rows = [count for count in self.rows if count]
        sizes = [term.size for term in terms]
        if len(set(sizes)) == 1 < len(set(rows)):
            return ROWS  # It is not over the rows, as a penalty on the parameters is not.
        weights = {term.weight for term in terms}
        if self.kinds[at] is not TermKind.SUM or len(weights) > 1:
            return Weight(WeightBy.TERM, at)
        # Even shares cannot tell a constant divisor from the number of rows, unless it is 1.
        undivided = weights == {1} and set(self.kinds) == {TermKind.SUM}
        over_rows = _close(_normalized(sizes), _normalized(rows))
        return SUM if over_rows and (undivided or len(set(rows)) > 1) else Weight(WeightBy.TERM, at)


def candidates(whole: LossReport, parts: ReportTable, real: ReportTable, usual: Rule) -> list[Rule]:
    """The rules to try, the likeliest first, from the loss of some rows and those of their parts.

    Each suits the `real` pass, whose graph may show less, as a compiled one does. None gives the
    parts the same shares as an earlier one. `usual` has suited the function's other batches.
    """
    if real.given:
        return [(GIVEN,)]
    rules: dict[Hashable, Rule] = {}
    first = [[_UNLESS_ZERO]] if usual == (FIRST,) and parts.nonzero == 1 else []
    for rule in map(_simplest, (*first, *_rules(whole, parts))):
        if all(_suits(weight, parts, real) for weight in rule) and (
            len(rule) == 1 or parts.kinds == real.kinds
        ):
            shares = [tuple(parts.shares(weight)) for weight in rule]
            rules.setdefault(shares[0] if len(set(shares)) == 1 else tuple(shares), rule)
    return list(rules.values())


def fraction(report: LossReport, rows: int, weight: Weight) -> tuple[float, float]:
    """One part's share is the first, over the sum of all the parts' seconds. A `SUM` has none."""
    if weight.by is WeightBy.SUM:
        return 1.0, 0.0
    # A part that counts nothing may come long after the trial, so the rule cannot be left to tell.
    own = weight._replace(by=WeightBy.TERM) if weight.by is WeightBy.TERM_UNLESS_ZERO else weight
    void = own.by is WeightBy.TERM and own.at in report.void
    return _weight_of(report, rows, own), 0.0 if void else _weight_of(report, rows, weight)


def adds_up(whole: float, parts: Sequence[float]) -> bool:
    return whole > 0 and math.isclose(whole, sum(parts), rel_tol=_ROUGHLY)


def _rules(whole: LossReport, parts: ReportTable) -> Iterator[Sequence[Weight]]:
    counts = [Weight(WeightBy.COUNT, at) for at in range(min(len(whole.counts), MAX_COUNTS))]
    counts = [count for count in counts if adds_up(whole.counts[count.at], parts.weights(count))]
    plain: list[Weight | None] = [None]
    if parts.kinds and parts.kinds == whole.kinds:
        plain = [_classify(term, parts, at) for at, term in enumerate(whole.terms)]
    if plain == [None]:
        yield from ([count] for count in counts)
    for otherwise in (ROWS, *([FIRST] if plain[0] == FIRST else []), SUM):
        yield [weight or otherwise for weight in plain]
    yield from ([weight] for weight in (*counts, ROWS, FIRST, _UNLESS_ZERO, SUM))


def _classify(whole: Term, parts: ReportTable, at: int) -> Weight | None:
    """The weight that fits a term. None if the rows do not change it, which says nothing."""
    terms = [report.terms[at] for report in parts.live]
    if whole.kind is TermKind.CONTINUED:
        return SUM
    if adds_up(whole.weight, [term.weight for term in terms]):
        return Weight(WeightBy.TERM, at)
    floored = Weight(WeightBy.TERM_UNLESS_ZERO, at)
    if whole.weight != 1 and adds_up(whole.weight, parts.weights(floored)):
        return floored
    constant = all(math.isclose(term.weight, whole.weight, rel_tol=_ROUGHLY) for term in terms)
    if constant and whole.kind is TermKind.SUM and whole.size == sum(term.size for term in terms):
        return SUM
    return None


def _suits(weight: Weight, parts: ReportTable, real: ReportTable) -> bool:
    if weight.by is WeightBy.COUNT:
        return any(len(report.counts) > weight.at for report in real.live)
    if weight.by in (WeightBy.TERM, WeightBy.TERM_UNLESS_ZERO):
        ours, theirs = ({r.kinds[weight.at :][:1] for r in table.live} for table in (real, parts))
        return ours <= theirs
    return True


def _weight_of(report: LossReport, rows: int, weight: Weight) -> float:
    match weight.by:
        case WeightBy.GIVEN if report.given is not None:
            return report.given
        case WeightBy.COUNT:
            count = report.counts[weight.at] if weight.at < len(report.counts) else 0.0
            return count if 0 < count < math.inf else 0.0
        case WeightBy.TERM_UNLESS_ZERO if report.zero:
            return 0.0
        case WeightBy.TERM | WeightBy.TERM_UNLESS_ZERO:
            return report.terms[weight.at].weight if weight.at < len(report.terms) else 0.0
    return rows


def _simplest(weights: Sequence[Weight]) -> Rule:
    return (weights[0],) if len(set(weights)) == 1 else tuple(weights)


def _normalized(weights: Sequence[float]) -> list[float]:
    total = sum(weights) or 1
    return [weight / total for weight in weights]


def _close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=_ROUNDING) for a, b in zip(first, second, strict=True))
