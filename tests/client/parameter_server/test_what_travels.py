"""What a function on a parameter server's worker sees is what the program has."""

import pytest
import torch

import opmesh as om
from tests import captures, modes
from tests.client.training.strategies.test_what_travels import model_and_optimizer, step

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Please use the new API settings")
def test_a_scheduled_function_sees_the_values_and_modes_of_its_call(scheduler):
    calls = []
    for make in captures.CHANGES:
        read, change = make()
        for value in (2, 3):
            calls.append((scheduler.schedule(read), read()))
            change(value)
    for scope in modes.SCOPES:
        with scope():
            calls.append((scheduler.schedule(modes.seen), modes.seen()))
    tensor = om.to(torch.zeros(1), "/job:ps/task:0")
    for number in range(9):
        calls.append(
            (scheduler.schedule(lambda given: (given + tensor).item(), tensor), 2 * number)
        )
        tensor.add_(1)
    assert [future.result() for future, _ in calls] == [expected for _, expected in calls]


def add_hooks(model):
    model.weight.register_hook(lambda gradient: gradient / 4)
    model.register_forward_hook(lambda module, args, output: output + 1)


@pytest.mark.parametrize("scheduled", [False, True])
def test_hooks_reach_every_working_copy(strategy, scheduled):
    def make():
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        model.weight.register_hook(lambda gradient: gradient / 2)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    x, expected = torch.tensor([[1.0], [2.0], [3.0]]), make()
    model, opt = strategy.replicate(*make())
    if scheduled:
        om.Scheduler(strategy).schedule(add_hooks, model).result()
    else:
        strategy.run(add_hooks, model)
    add_hooks(expected[0])
    for batch in strategy.distribute([x, x]):
        strategy.run(step, model, opt, batch)
        step(*expected, x)
    fetched = om.fetch((model, opt))
    step(*fetched, x), step(*expected, x)
    torch.testing.assert_close(fetched[0].weight, expected[0].weight)


def test_a_subclass_of_parameter_is_trained(strategy):
    x, expected = torch.ones(3, 1), model_and_optimizer()
    handles = strategy.replicate(*model_and_optimizer())
    strategy.run(step, *handles, x)
    step(*expected, x)
    weight = om.fetch(handles[0]).weight
    assert (type(weight), weight.item()) == (
        type(expected[0].weight),
        pytest.approx(expected[0].weight.item()),
    )
