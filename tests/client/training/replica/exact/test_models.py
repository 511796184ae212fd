"""Kinds of model that ask more of replicating than a plain one does."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import opmesh as om
from tests.client.training.oracle import assert_in_step, assert_same_model, batches

pytestmark = pytest.mark.any_device


def test_a_gan_with_parametrized_layers_trains_as_in_one_process(strategy):
    def step(maker, judge, maker_opt, judge_opt, batch):
        real, _ = batch
        fake = maker(real[:, None])[0][:, 0]
        judge_opt.zero_grad()
        (judge(fake.detach()) - judge(real)).mean().backward()
        judge_opt.step()
        maker_opt.zero_grad()
        (-judge(fake)).mean().backward()
        maker_opt.step()

    maker = parametrizations.weight_norm(nn.LSTM(4, 4, batch_first=True).double(), "weight_ih_l0")
    judge = parametrizations.spectral_norm(nn.Linear(4, 2).double())
    objects = (maker, judge, *(torch.optim.SGD(m.parameters(), lr=0.1) for m in (maker, judge)))
    handles, data = strategy.replicate(*objects), batches(7, 2, 5)
    for batch in strategy.distribute(data):
        strategy.run(step, *handles, batch)
    for batch in data:
        step(*objects, batch)
    for handle, expected in zip(handles, (maker, judge), strict=False):
        assert_same_model(om.fetch(handle), expected)
        assert_in_step(strategy, handle)
    torch.testing.assert_close(om.fetch(handles[1]).weight, judge.weight)
