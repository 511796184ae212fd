"""Hooks, subclasses and remote tensors, under a strategy."""

import pytest
import torch
from torch import nn

import opmesh as om
from tests.support import CPU1, W1


class Weight(nn.Parameter):
    pass


def model_and_optimizer():
    model = nn.Linear(1, 1, bias=False)
    model.weight = Weight(torch.ones(1, 1))
    model.weight.register_hook(lambda gradient: gradient / 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    opt.register_step_post_hook(lambda *_: model.weight.data.add_(1))
    return model, opt


def step(model, opt, x):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()


def test_hooks_and_a_subclass_are_replicated_and_fetched(strategy):
    x, expected = torch.tensor([[1.0], [2.0], [3.0]]), model_and_optimizer()
    handles = strategy.replicate(*model_and_optimizer())
    for batch in strategy.distribute([x]):
        strategy.run(step, *handles, batch)
    model, opt = om.fetch(handles)
    step(model, opt, x)
    step(*expected, x), step(*expected, x)
    assert type(model.weight) is Weight
    torch.testing.assert_close(model.weight, expected[0].weight)


@pytest.fixture
def tensor(strategy):
    return om.to(torch.ones(1), CPU1 if "localhost" in strategy.devices[0] else W1)


def test_a_step_reads_a_remote_tensor_as_of_its_call(strategy, tensor):
    runs = []
    for _ in range(3):
        runs.append(strategy.run(lambda given: (given + tensor).item(), tensor))
        tensor.add_(1)
    assert [set(run.values) for run in runs] == [{2}, {4}, {6}]


def test_a_step_that_writes_a_remote_tensor_is_refused(strategy, tensor):
    for args in [(lambda: tensor.add_(1),), (lambda t: t.data[0].zero_(), tensor)]:
        with pytest.raises(om.errors.InvalidArgumentError, match="wrote in place"):
            strategy.run(*args)._await()
        assert tensor.item() == 1
