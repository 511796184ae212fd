import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn

import opmesh as om
from opmesh._training.replica.rollback import RollbackPoint, SnapshotPolicy
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.randomness import RandomStream
from tests.support import split_cpu


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


def undo_of(objects, policy=None):
    stream = RandomStream(Device("device", DevicePart("CPU"), True), True)
    return RollbackPoint(0, StateIndex(objects), stream, policy)


def test_every_kind_of_state_goes_back_in_place():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    opt = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(opt, [1])
    extras = [Tally(), collections.deque([1], 2), {3}, np.zeros(2), random.Random(0)]
    extras += [np.random.default_rng(0), torch.Generator(), collections.Counter(a=2)]

    def step():
        tally, recent, seen, array, python, numpy, generator, counter = extras
        model(torch.randn(4, 2)).square().sum().backward()
        opt.step()
        schedule.step()
        model.calls = getattr(model, "calls", 0) + 1
        tally.count += 1
        recent.append(python.random())
        seen.add(len(seen) + 10)
        counter["a"] += 1
        array += numpy.random() + torch.rand((), generator=generator).item()
        states = (model.state_dict(), opt.state_dict(), schedule.get_last_lr(), model.calls)
        return repr(
            (
                states,
                tally,
                recent,
                sorted(seen),
                array,
                counter,
                [p.grad for p in model.parameters()],
            )
        )

    for _ in range(2):
        undo = undo_of([model, opt, schedule, extras])
        first = step()
        undo.apply()
        assert step() == first


@pytest.mark.parametrize("early", [False, True])
def test_a_large_parameter_is_copied_only_if_it_changes_before_a_collective(early):
    weight, other, policy = (
        *(nn.Parameter(torch.zeros(1 << 19)) for _ in range(2)),
        SnapshotPolicy(),
    )
    for _ in range(5):
        undo = undo_of([weight, other], policy)
        undo.expose(weight)
        weight.data += early
        undo.before_collective()
        assert undo.possible
    undo.apply()
    assert weight.unique().tolist() == [4 * early]
    with torch.no_grad():
        other += 1
    assert not undo.possible


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_an_update_can_be_undone_the_first_time_and_if_a_collective_follows(fused, early):
    weight, policy = nn.Parameter(torch.zeros(5 << 20)), SnapshotPolicy()
    opt = torch.optim.SGD([weight], lr=1, fused=fused)
    for number in range(3):
        undo = undo_of([weight, opt], policy)
        weight.grad = torch.ones_like(weight)
        undo.before_collective()
        undo.before_update(opt)
        opt.step()
        if early:
            undo.before_collective()
        assert undo.possible == (early or number == 0)
        if undo.possible:
            undo.apply()
            assert not weight.any()


def test_a_gradient_that_is_not_a_number_costs_no_copies():
    weight, policy = nn.Parameter(torch.zeros(1 << 19)), SnapshotPolicy()
    for _ in range(3):
        weight.grad = torch.full_like(weight, torch.nan)
        undo = undo_of([weight], policy)
        weight.grad.zero_()
        undo.before_backward()
        undo.before_collective()
    assert not policy.early and not undo.holds(weight)


def test_large_gradients_from_earlier_runs_outlive_a_step_that_fails_after_two_passes(fresh):
    def accumulate(model, batch, fails):
        for _ in range(2):
            model(batch).square().mean().backward()
        if fails:
            raise ValueError("a bad batch")
        return model.weight.grad.clone()

    split_cpu(2)
    strategy = om.MirroredStrategy()
    model = strategy.replicate(nn.Linear(600, 600))
    (batch,) = strategy.distribute([torch.randn(6, 600)])
    before = strategy.run(accumulate, model, batch, False).values
    with pytest.raises(ValueError, match="a bad batch"):
        strategy.reduce(strategy.run(accumulate, model, batch, True))
    torch.testing.assert_close(strategy.run(lambda m: m.weight.grad, model).values, before)
