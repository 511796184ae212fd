"""Layers and optimizers whose kernels PyTorch picks by device type."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opmesh as om
from tests.models import MODELS, assert_as_local, encoder
from tests.support import W0, W1

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_plain_pytorch(name):
    assert_as_local(name, W0)


@pytest.mark.parametrize(
    "name", ["causal attention", "lstm without biases", "log sigmoid", "batch norm in evaluation"]
)
def test_a_gradient_may_come_from_another_type_of_device(name):
    assert_as_local(name, om.host_of(W0), forward_on=W0, loss_on=om.host_of(W1))
    assert_as_local(name, W0, forward_on=om.host_of(W1), loss_on=W0)


def test_the_fast_paths_of_inference_are_equal():
    layer, x = encoder().eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    def infer(layer, x, padding):
        with torch.inference_mode():
            return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x)

    there = om.to((copy.deepcopy(layer), x, padding), W0)
    assert_close(om.fetch(infer(*there)), infer(layer, x, padding), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["foreach", "fused"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
def test_optimizers_that_update_many_tensors_at_once_are_equal(kind, way):
    local = nn.Linear(3, 2)
    model = om.to(copy.deepcopy(local), W0)
    options = {way: True, "lr": 0.1} | ({"momentum": 0.9} if kind is torch.optim.SGD else {})
    for module in (model, local):
        opt = kind(module.parameters(), **options)
        for _ in range(3):
            opt.zero_grad()
            module(torch.ones(3)).square().sum().backward()
            opt.step()
    assert_close(om.fetch(model.state_dict()), local.state_dict())
