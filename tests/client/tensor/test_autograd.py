"""Gradients across devices."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opmesh as om
from tests.support import HOST, W0, W1, W2, full

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("cluster")]


def leaf(value, device):
    tensor = torch.tensor(value)
    return (om.to(tensor, device) if device else tensor).requires_grad_()


@pytest.mark.parametrize("homes", [(W0, W0, W1), (W1, W2, W0), (None, W0, None)])
@pytest.mark.parametrize("backward_scope", [None, W2])
def test_each_gradient_is_on_its_leafs_device(homes, backward_scope):
    leaves = a, b, c = [
        leaf(value, home) for value, home in zip((2.0, 3.0, 4.0), homes, strict=True)
    ]
    with om.device(W0):
        product = a * b
    with om.device(W1):
        result = product * c
    with om.device(backward_scope):
        result.backward()
    assert result.item() == 24
    assert [x.grad.item() for x in leaves] == [12, 8, 6]
    assert [om.device_of(x.grad) for x in leaves] == [full(h) if h else HOST for h in homes]


def test_higher_derivatives_cross_devices():
    x = leaf(2.0, W0)
    with om.device(W1):
        y = x**2
    y = om.to(y, W2) * x**2
    derivatives = []
    for _ in range(3):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
        assert om.device_of(y) == full(W0)
        derivatives.append(y.item())
    assert derivatives == [32, 48, 48]


def test_a_local_seed_still_gives_a_remote_gradient():
    x = leaf([1.0, 2.0], W0)
    x.sum().backward(torch.tensor(3.0))
    assert (om.device_of(x.grad), x.grad.tolist()) == (full(W0), [3, 3])


def test_cpu_is_differentiable_and_fetch_is_not():
    x = leaf([1.0, 2.0], W0)
    assert not om.fetch(x * x).requires_grad
    local = (x * x).cpu()
    assert type(local) is torch.Tensor
    local.sum().backward()
    assert x.grad.tolist() == [2, 4]


def train(model, optimizer):
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4, generator=generator)).square().mean().backward()
        optimizer.step()


def test_a_moved_module_trains_with_the_optimizer_that_it_had():
    local = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    local[3].weight = local[0].weight
    model = copy.deepcopy(local)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, local)]
    train(model, optimizers[0])
    assert om.to(model, W0) is model
    train(model, optimizers[0])
    train(local, optimizers[1])
    train(local, optimizers[1])
    assert om.device_of(model) == om.device_of(model[0].weight.grad) == full(W0)
    fetched = om.fetch(model)
    assert type(fetched[0].weight) is nn.Parameter
    assert fetched[3].weight is fetched[0].weight
    assert_close(fetched.state_dict(), local.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_dropout(reentrant):
    def block(t):
        return F.dropout(om.to(F.dropout(t, 0.5), W1), 0.5)

    x = leaf([1.0] * 200, W0)
    first, second = (checkpoint(block, x, use_reentrant=reentrant) for _ in range(2))
    (first + 10 * second).sum().backward()
    assert first.tolist() != second.tolist()
    assert x.grad.tolist() == (first + 10 * second).tolist()


def test_a_write_between_forward_and_backward_is_noticed_across_a_call():
    v = om.Variable(1.0)
    with om.device(W0):
        y = om.function(lambda: v * v)()
    v.assign(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    x, w = leaf(1.0, W0), om.to(torch.tensor(2.0), W0)
    y = x * w
    om.function(lambda t: t.mul_(10))(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_second_derivatives_through_a_call_are_refused():
    x = leaf(3.0, W0)
    y = om.function(lambda t: t**3)(x) + x * x
    with pytest.raises(om.errors.UnimplementedError, match="first derivatives"):
        torch.autograd.grad(y, x, create_graph=True)


def test_gradients_reach_the_parameters_of_placed_modules():
    torch.manual_seed(0)
    here = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    first, second = om.place(here[0], W0), om.place(here[1], W1)
    forward = om.function(lambda layer, x: layer(x))
    gradients = om.function(lambda layer: [p.grad for p in layer.parameters()])
    x = torch.randn(4, 2)

    hidden = forward(first, x)
    torch.autograd.grad(forward(second, hidden).sum(), hidden)
    assert gradients(first) == gradients(second) == [None, None]

    for call in (forward, forward.submit):
        forward(second, call(first, x)).square().sum().backward()
        here(x).square().sum().backward()
    ours = om.fetch(gradients(first) + gradients(second))
    assert_close(ours, [p.grad for p in here.parameters()])
    with torch.no_grad():
        assert not forward(first, x).requires_grad
