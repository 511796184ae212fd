"""An index that is kept from run to run must be the one that would be made anew."""

import collections
import random

import pytest
import torch
from torch import nn

from opmesh._training.replica.state_index import StateIndex


class Plain:
    pass


class Slotted:
    __slots__ = ("value",)


def state():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    slotted, table = Slotted(), collections.OrderedDict(a=torch.ones(1), b=torch.ones(1))
    slotted.value = 0
    vars(extra := Plain()).update(count=0, log=[1.0], table=table, slotted=slotted)
    return [model, torch.optim.Adam(model.parameters()), extra]


def train(model, optimizer, extra):
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()


CHANGES = [
    train,
    lambda m, o, x: m.train(not m.training),
    lambda m, o, x: setattr(x, "count", x.count + 1),
    lambda m, o, x: x.log.append(torch.ones(1)),
    lambda m, o, x: x.log.__setitem__(0, torch.ones(1)),
    lambda m, o, x: x.log.__setitem__(0, 2.0),
    lambda m, o, x: x.table.move_to_end(next(iter(x.table))),
    lambda m, o, x: setattr(x, "__dict__", dict(vars(x))),
    lambda m, o, x: setattr(x.slotted, "value", torch.ones(1)),
    lambda m, o, x: setattr(m[0], "bias", nn.Parameter(torch.ones(2))),
    lambda m, o, x: m[0].register_buffer("seen", torch.ones(1)),
    lambda m, o, x: m.append(nn.ReLU()),
    lambda m, o, x: o.state.clear(),
]


def contents(index):
    return [list(map(id, each)) for each in (index.tensors, index.modules, index.containers)]


@pytest.mark.parametrize("seed", range(5))
def test_it_holds_exactly_as_long_as_a_new_one_would_be_the_same(seed):
    chance, objects = random.Random(seed), state()
    (index := StateIndex(objects)).recheck()
    for _ in range(60):
        chance.choice(CHANGES)(*objects)
        new = StateIndex(objects)
        assert index.recheck() == (contents(index) == contents(new))
        if not index.current:
            (index := new).recheck()
