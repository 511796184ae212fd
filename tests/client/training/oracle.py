"""Models, data and the single-process oracle that the strategies' tests share."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import opmesh as om


def network(width=8, seed=0):
    """In double precision, so that a comparison can be tight."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)).double()


def batches(*sizes):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(size, 4, generator=generator, dtype=torch.double),
            torch.randint(3, (size,), generator=generator),
        )
        for size in sizes
    ]


def loss_of(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


def step(model, opt, batch):
    opt.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    opt.step()
    return loss.detach()


def train_here(function, objects, data):
    """Returns trained copies of the objects, and each step's result."""
    objects = copy.deepcopy(objects)
    return objects, [function(*objects, batch) for batch in data]


def assert_same_model(ours, theirs, **tolerance):
    tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-11}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)


def assert_in_step(strategy, model):
    first, *others = strategy.run(lambda m: m.state_dict(), model).values
    for other in om.fetch(others):
        torch.testing.assert_close(other, om.fetch(first), rtol=0, atol=0)


UNEVEN = batches(6, 5, 2, 1, 7, 3)


def check(strategy, function, objects, data=UNEVEN, **tolerance):
    """Trains both ways, and compares the first object and every step's result."""
    handles = strategy.replicate(*objects)
    results = [strategy.run(function, *handles, batch) for batch in strategy.distribute(data)]
    (expected, *_), losses = train_here(function, objects, data)
    assert_same_model(om.fetch(handles[0]), expected, **tolerance)
    assert_in_step(strategy, handles[0])
    torch.testing.assert_close([strategy.reduce(r, "mean") for r in results], losses, **tolerance)
    return handles


def with_sgd(model):
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
