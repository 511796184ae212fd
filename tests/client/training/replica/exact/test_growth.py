"""What a replica works out from the others' reports takes work in proportion to their number."""

from opmesh._training.replica.exact.means import Addend, shares_of
from opmesh._training.replica.exact.terms import Term, TermKind
from opmesh._training.replica.exact.weighting import LossReport, ReportTable, Weight, WeightBy
from tests.counting import lines_run


class Counted(float):
    """Adding one takes a line of Python, even inside `sum`."""

    def __radd__(self, other):
        return other + float(self)


def test_weighting_and_means_take_work_in_proportion_to_the_replicas():
    def lines(count):
        number, rows = Counted(4), [4] * count
        report = LossReport(1, (Term(TermKind.MEAN, number, 4),), (number,), False, None)
        table = ReportTable([report] * count, rows)
        works = [table.situation, table.guess, table.most_different]
        works += [lambda by=by: table.shares(Weight(by)) for by in WeightBy]
        works += [
            lambda floor=floor: shares_of([Addend(None, number, floored=floor)] * count, rows)
            for floor in (None, 1)
        ]
        return map(lines_run, works)

    for small, large in zip(lines(20), lines(80), strict=True):
        assert large <= 4.5 * small
