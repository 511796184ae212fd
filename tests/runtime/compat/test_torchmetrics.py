import pytest
import torch
import torchmetrics
from torchmetrics.classification import BinaryPrecision, BinaryRecall

from opmesh_runtime.compat import torchmetrics as compat


class Reduced(torchmetrics.Metric):
    full_state_update = True

    def __init__(self, reduction):
        super().__init__()
        self.add_state("value", torch.ones(1), dist_reduce_fx=reduction)
        self.repeats = []

    def update(self, x):
        self.repeats.append(compat.is_repeating_update(self))
        self.value = self.value + x

    def compute(self):
        return self.value.sum()


@pytest.mark.parametrize(
    ("given", "name"),
    [(n, n) for n in ("sum", "mean", "max", "min", "cat")] + [(None, "none"), (sum, "custom")],
)
def test_a_state_has_its_default_and_its_reduction(given, name):
    metric = Reduced(given)
    metric.update(2)
    assert compat.state_defaults(metric) == {"value": torch.ones(1)}
    assert compat.reduction_of(metric, "value") == name


@pytest.mark.parametrize(
    ("reduction", "merged"), [("sum", [5, 6]), ("max", [4, 5]), ("min", [2, 2]), ("cat", [2, 5, 2])]
)
def test_a_merge_adds_only_what_a_copy_has_gained(reduction, merged):
    total, part, base = torch.tensor([2, 5]), torch.tensor([4, 2]), torch.tensor([1])
    assert compat.merge_state(reduction, total, part, base).tolist() == merged


def test_the_count_of_updates_and_the_caches_are_where_they_are_said_to_be():
    metric = Reduced("sum")
    metric(2)
    assert metric.repeats == [False, True]
    assert vars(metric)[compat.UPDATE_COUNT] == compat.update_count(metric) == 1
    compat.set_update_count(metric, 5)
    assert metric.update_count == 5
    assert metric.compute() == 3
    assert all(vars(metric)[name] is not None for name in compat.CACHES)
    metric.value = torch.tensor([7.0])
    assert metric.compute() == 3
    compat.forget_result(metric)
    assert metric.compute() == 7


def test_members_of_a_collection_stop_sharing_their_states():
    collection = torchmetrics.MetricCollection([BinaryPrecision(), BinaryRecall()])
    ones = torch.ones(2, dtype=torch.int64)
    collection.update(ones, ones)
    assert len(collection.compute_groups) == 1
    compat.disable_compute_groups(collection)
    collection.update(ones, ones)
    precision, recall = collection.values(copy_state=False)
    assert precision.tp is not recall.tp
    assert precision.tp == recall.tp == 4


def test_metrics_and_aggregators_are_recognised():
    assert compat.is_metric(Reduced("sum"))
    assert not compat.is_metric(torch.nn.Identity())
    assert compat.is_aggregator(torchmetrics.MeanMetric())
    assert not compat.is_aggregator(Reduced("sum"))
