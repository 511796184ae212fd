"""What a step's `backward()` does on a replica: weigh the loss, run the pass, sum the gradients."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opmesh._training.replica import interception
from opmesh._training.replica.current import current_run
from opmesh._training.replica.exact import terms
from opmesh._training.replica.exact.terms import TermKind, TermSource
from opmesh._training.replica.exact.weighting import SUM, LossReport, ReportTable, Rule, WeightBy
from opmesh._training.replica.gradients import plainly
from opmesh._training.replica.overflow import HalfGradients, loss_overflows
from opmesh._training.replica.state import BackwardPass, GradientSync
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.compat.dispatch import only_function_modes
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.tensors.raw import to_host

if TYPE_CHECKING:
    from opmesh._training.replica.run_context import RunContext

WHAT = "backward()"
#: Gives the rule for a pass, from the replicas' reports and this one's roots.
RuleFinder = Callable[["RunContext", ReportTable, Sequence[Any]], Rule]


class BackwardPasses:
    """The backward passes of one run. Its thread owns it."""

    def __init__(
        self, gradients: GradientSync, find_rule: RuleFinder, scaled: bool = False
    ) -> None:
        """With `scaled`, a `GradScaler` may act on whether the gradients overflow."""
        self.gradients, self._find_rule, self._scaled = gradients, find_rule, scaled
        #: How many have ended, and how many had when an optimizer last stepped.
        self.count = self.count_at_update = 0
        #: Whether the replicas' losses were added up in the last, instead of averaged.
        self.summed = False
        #: The whole batch's loss in the last, if the run's `MeanTracker` keeps `operands`.
        self.whole_loss: float | None = None
        #: Whether the step has been through microbatches whose losses it may have kept for later.
        self.after_bare_loop = False
        #: Makes a scope for autograd's own part of each pass. A trial comes before that.
        self.scope: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._inside = False

    def run(
        self,
        engine: Callable[..., Any],
        roots: Sequence[Any],
        seeds: Sequence[Any],
        *options: Any,
        **keywords: Any,
    ) -> Any:
        """It stands in for autograd's engine, and takes its arguments."""
        run, outer = current_run(), interception.current_modes()

        def call(roots: Sequence[Any], seeds: Sequence[Any]) -> Any:
            # A checkpoint computes layers again, which must be as they were the first time.
            with only_function_modes([run.mode, *outer]), self.scope():
                return users_code(engine, (tuple(roots), tuple(seeds), *options), keywords)

        with only_function_modes(outer):
            inputs = options[2] if len(options) > 2 else keywords.get("inputs", ())
            if (
                self._inside
                or not keywords["accumulate_grad"]
                or not _may_reach(self.gradients.parameters, inputs)
            ):
                return call(roots, seeds)
            with self.inside():
                if run.loop is not None:
                    run.loop.backward(call, roots, seeds)
                else:
                    self._backward(run, call, roots, seeds)
        return ()

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """A scope in which any further pass is left alone."""
        self._inside = True
        try:
            yield
        finally:
            self._inside = False

    def synchronize(self, run: RunContext) -> None:
        """Sums what `no_sync` has left."""
        self.gradients.synchronize(describe_pass(run, 1.0))
        run.after_summing()

    def _backward(
        self, run: RunContext, call: Callable[..., Any], roots: Sequence[Any], seeds: Sequence[Any]
    ) -> None:
        if self.after_bare_loop:
            raise InvalidArgumentError(
                "backward() has come after a loop over om.microbatches that had none. Call it "
                "inside the loop, once for each part, or put that loop under torch.no_grad()."
            )
        sources: list[TermSource] = []
        if run.exact:
            with plainly():
                sources = terms.read(roots, seeds, first=not self.count)
                loss, own = report_on(run, roots, sources)
                with run.collective_scope(WHAT):
                    reports = run.group.gather_numbers(own.row())
            if run.trial is not None:
                run.trial.report = own
            table = _table(tuple(map(tuple, reports)), run.rows)
            # Only now are the others known to have sent the results of their earlier runs.
            run.rollback.before_backward()
            rule = self._find_rule(run, table, roots)
            shares = [table.shares(weight)[run.group.rank] for weight in rule]
            if run.trial is not None and self.count == run.trial.focus:
                shares = run.trial.shares or shares
            self.summed = rule == (SUM,)
            if len(rule) == 1 and loss is not None:
                weights = (
                    table.weights(rule[0]) if rule[0].by is WeightBy.TERM_UNLESS_ZERO else None
                )
                weight = shares[0] if weights is None else weights[run.group.rank]
                run.means.note_loss(loss, None if self.summed else weight)
            if run.means.operands is not None and loss is not None:
                self.whole_loss = _whole_loss(run, loss, sources, shares)
            if self._scaled and loss_overflows(roots, sources):
                shares = [share and math.inf for share in shares]
        else:
            shares = [1.0]
            run.rollback.before_backward()
        backward = functools.partial(call, *weighted(roots, seeds, sources, shares))
        # As under DDP, an inexact pass is the replica's own until it reaches the parameters.
        scale = 1.0 if run.exact else run.share()
        if run.borrowed or not (any(shares) or run.shares_gradients):
            scale = 0.0
        if run.trial is not None:
            run.trial.backward(backward, self, weightless=not scale)
        else:
            self._sum(run, backward, roots, scale)
        self.count += 1

    def _sum(
        self, run: RunContext, backward: Callable[[], object], roots: Sequence[Any], scale: float
    ) -> None:
        # A sharded replica has no room for the parts.
        whole = self._scaled and run.group.traffic is None
        halves = HalfGradients(self.gradients.parameters) if whole else None
        if halves is not None and scale:
            backward = functools.partial(halves.collect, backward, roots)
        self.gradients.backward(backward, describe_pass(run, scale))
        if halves is not None:
            halves.overflow(run, WHAT)
        if run.syncing and not self.gradients.unsynchronized:
            run.after_summing()


def describe_pass(run: RunContext, scale: float) -> BackwardPass:
    scope = functools.partial(run.collective_scope, WHAT, in_part=True)
    return BackwardPass(run.group, run.syncing, scale, run.rollback.holds, scope)


def report_on(
    run: RunContext, roots: Sequence[Any], sources: Sequence[TermSource]
) -> tuple[float | None, LossReport]:
    """The loss, if it is one number, and what this replica has to say of it."""
    counts, run.means.counts = run.means.counts, []
    divisors, run.means.divisors = run.means.divisors, []
    floored, run.means.floored_sums = run.means.floored_sums, []
    scalar = len(roots) == 1 and torch.is_tensor(roots[0]) and roots[0].ndim == 0
    pairs = [(s.divisor, 1 if s.seed.ndim else s.seed) for s in sources]
    wanted = [roots[0] if scalar else 1, *counts, *(each for pair in pairs for each in pair)]
    loss, *numbers = _read([*wanted, *divisors])
    empty = tuple(at for at, number in enumerate(numbers[len(wanted) - 1 :]) if not number)
    zero = bool(empty) or not loss
    del numbers[len(wanted) - 1 :]
    rest = numbers[len(counts) :]
    found = tuple(map(terms.term, sources, rest[::2], rest[1::2]))
    # A term that counts the other way, as under `abs`, is as if it came from other code. So is
    # one whose divisor is zero, of several that might be.
    code = hash((run.mode.code(), empty, *(seed < 0 for seed in rest[1::2]))) & 0xFFFFFFFF
    void: list[int] = []
    if empty:
        nodes = [node for node, count in floored if not count]
        sums = (at for at, source in enumerate(sources) if source.kind is TermKind.SUM)
        void = [at for at in sums if not loss or sources[at].edge.node in nodes]
    own = LossReport(code, found, tuple(numbers[: len(counts)]), zero, run.user_weight, tuple(void))
    return loss if scalar else None, own


def _whole_loss(
    run: RunContext, loss: float, sources: Sequence[TermSource], shares: list[float]
) -> float:
    """Weights each term's value as its gradient is weighted, so sums and means may be mixed.

    It comes before the pass, where a lost worker costs neither a copy nor a part of the result.
    """
    operands, run.means.operands = run.means.operands or {}, {}
    if len(shares) == 1:
        parts = [(loss, shares[0])]
    else:
        # A term whose value was not seen stays in the rest, which is weighted by rows.
        seen = [pair for pair in zip(sources, shares, strict=True) if pair[0].edge.node in operands]
        with plainly():
            values = _read([source.seed * operands[source.edge.node] for source, _ in seen])
        parts = [(value, share) for value, (_, share) in zip(values, seen, strict=True)]
        if math.isfinite(rest := loss - sum(values)) or all(map(math.isfinite, values)):
            parts.append((rest, run.rows[run.group.rank] / sum(run.rows)))
    with run.collective_scope(WHAT):
        everyone = run.group.gather_numbers([sum(v * share for v, share in parts if share)])
    return sum(each for (each,) in everyone)


def weighted(
    roots: Sequence[Any], seeds: Sequence[Any], sources: Sequence[TermSource], shares: list[float]
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Where a pass is to begin, and with what, for one share of the loss or one for each term."""
    with plainly():
        if len(set(shares)) == 1 and (shares[0] or not sources):
            return roots, [seed if seed is None else seed * shares[0] for seed in seeds]
        # From the terms themselves, since the loss above one of no weight is not a number.
        return [each.edge for each in sources], list(map(_scaled, sources, shares * len(sources)))


@functools.lru_cache(maxsize=8)
def _table(reports: tuple[tuple[float, ...], ...], rows: tuple[int, ...]) -> ReportTable:
    """Most steps report the same as the last, and so need not work out their situation again."""
    return ReportTable(list(map(LossReport.from_row, reports)), rows)


def _may_reach(parameters: Sequence[torch.Tensor], inputs: Sequence[Any]) -> bool:
    """Whether a pass with those `inputs`, if any, can give one of the parameters a gradient."""
    if not inputs:
        return any(parameter.requires_grad for parameter in parameters)
    known = set(map(id, parameters))
    return any(id(each) in known or not torch.is_tensor(each) for each in inputs)


def _scaled(source: TermSource, share: float) -> torch.Tensor:
    return source.seed * share if share else torch.zeros_like(source.seed)


def _read(numbers: Sequence[Any]) -> list[float]:
    """An accelerator is waited for once."""
    away = [each.detach() for each in numbers if torch.is_tensor(each) and not each.is_cpu]
    here = [each.real.float().to(away[0].device) for each in away]
    values = iter(to_host(torch.stack(here)).tolist() if away else ())

    def value(each: Any) -> float:
        if not torch.is_tensor(each):
            return float(each.real)
        return float(each.item().real) if each.is_cpu else next(values)

    return list(map(value, numbers))
