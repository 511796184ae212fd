"""Scheduled functions that change the same Python state at once, against one process."""

import collections
import copy
import math

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import opmesh as om
from tests.client.parameter_server.training import PS0, WORKERS
from tests.client.training.oracle import assert_same_model, batches, network, step


def at_once(scheduler, function, handle, values):
    """Each has pulled the state before any pushes."""
    with om.device(PS0):
        started, gate = om.FIFOQueue(9), om.FIFOQueue(9)

    def held(state, value):
        started.enqueue(0)
        gate.dequeue()
        function(state, value)

    for first in range(0, len(values), len(WORKERS)):
        for value in values[first : first + len(WORKERS)]:
            scheduler.schedule(held, handle, value)
        for _ in WORKERS:
            started.dequeue()
        for _ in WORKERS:
            gate.enqueue(0)
        scheduler.join()


class Meter:
    def __init__(self):
        self.percent, self.total, self.count = 0, 0, 0


class Statistics:
    def __init__(self):
        self.total, self.left, self.best, self.worst = 0.0, 100.5, math.inf, 0.0
        self.last, self.epoch, self.decayed, self.rate = 0.0, 0, 1.0, 0.5
        self.tensor, self.numpy, self.array = 0, 0.0, np.zeros(2)
        self.by_name, self.by_class = {"loss": 0.0}, [0, 0]
        self.counter, self.seen, self.made = collections.Counter(), set(), None
        self.layer = nn.Identity()
        self.layer.total = 0.0
        self.layer.register_buffer("buffer", torch.zeros(()))


def begin(state):
    state.made = {"meter": Meter(), "sum": torch.zeros(()), "log": []}


def note(state, loss):
    state.total += loss
    state.left = state.left - loss * state.rate
    state.best, state.worst = min(state.best, loss), max(state.worst, loss)
    state.last, state.epoch = loss, 1
    state.decayed = state.rate * state.decayed
    state.tensor += torch.tensor(loss)
    state.numpy += np.float64(loss)
    state.array += loss
    state.by_name["loss"] += loss
    state.by_class[loss > 2] += 1
    state.counter[loss > 2] += 1
    state.seen.add(loss)
    state.layer.total += loss
    state.layer.buffer += loss
    meter = state.made["meter"]
    meter.total += loss
    meter.count += 1
    meter.percent = meter.total / meter.count * 100
    state.made["sum"] += loss
    state.made["log"].append(loss)


def test_running_sums_bests_and_assignments_all_come_out_right(strategy, scheduler):
    def summary(state):
        values = dict(vars(state), layer=state.layer.total, array=state.array.tolist(), last=None)
        made = values.pop("made")
        return values, vars(made["meter"]), made["sum"], state.layer.buffer, sorted(made["log"])

    losses, expected = [3.0, 0.5, 2.0, 4.0, 1.5, 0.25], Statistics()
    handle = strategy.replicate(expected)
    scheduler.schedule(begin, handle).result()
    at_once(scheduler, note, handle, losses)
    begin(expected)
    for loss in losses:
        note(expected, loss)
    ours = om.fetch(handle)
    assert summary(ours) == summary(expected)
    assert ours.last in losses[3:]
    for name, value in vars(expected).items():
        assert type(getattr(ours, name)) is type(value), name
    assert type(scheduler.schedule(lambda s: s.total + 1, handle).result()) is float


def test_running_statistics_are_one_functions_estimate(strategy, scheduler):
    local, x = nn.BatchNorm1d(1, momentum=0.9), torch.tensor([[1.0], [1.5]])
    handle = strategy.replicate(local)
    at_once(scheduler, nn.Module.__call__, handle, [x] * 3)
    local(x)
    assert om.fetch(handle).running_var == local.running_var


@pytest.mark.parametrize("method", ["update", pytest.param("forward", marks=pytest.mark.slow)])
def test_metrics_cover_every_function(strategy, scheduler, method):
    def measure(metrics, pair):
        guess, truth = pair
        for name in ("sum", "mean", "max", "min", "cat"):
            getattr(metrics[name], method)(guess)
        getattr(metrics["pearson"], method)(guess, guess * truth)
        getattr(metrics["together"], method)(guess, truth)
        metrics["sum"].compute()

    def results(metrics):
        found = {name: metric.compute() for name, metric in metrics.items()}
        return found | {"cat": found["cat"].sort().values}

    kinds = (torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC)
    expected = {
        "sum": torchmetrics.SumMetric(),
        "mean": torchmetrics.MeanMetric(),
        "max": torchmetrics.MaxMetric(),
        "min": torchmetrics.MinMetric(),
        "cat": torchmetrics.CatMetric(),
        "pearson": torchmetrics.PearsonCorrCoef(),
        "together": torchmetrics.MetricCollection([kind("binary") for kind in kinds]),
    }
    generator = torch.Generator().manual_seed(0)
    pairs = [(torch.rand(n, generator=generator), torch.arange(n) % 2) for n in range(4, 10)]
    handle = strategy.replicate(expected)
    at_once(scheduler, measure, handle, pairs)
    for pair in pairs:
        measure(expected, pair)
    torch.testing.assert_close(results(om.fetch(handle)), results(expected))


class Normalized(torch.optim.Optimizer):
    """Divides by the norm of all its gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.cat([parameter.grad.flatten() for parameter in parameters]).norm()
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad / norm


def test_an_optimizer_sees_all_its_parameters(strategy, scheduler):
    local, data = network(), batches(6, 6)
    objects = (local, Normalized(local.parameters()))
    handles = strategy.replicate(*copy.deepcopy(objects))
    scheduler.schedule(step, *handles, data[0])
    strategy.run(step, *handles, data[1])
    for batch in data:
        step(*objects, batch)
    assert_same_model(om.fetch(handles[0]), local)
