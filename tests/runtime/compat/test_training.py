"""The private parts of a training step that opmesh relies on."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from opmesh_runtime.compat import training


def test_only_a_plain_backward_pass_accumulates():
    x, seen = torch.ones((), requires_grad=True), []

    def loss():
        y = x * 2
        y.register_hook(lambda _: seen.append(training.backward_accumulates()))
        return y * 3

    loss().backward()
    loss().backward(inputs=[x])
    torch.autograd.grad(loss(), x)
    assert seen == [True, False, False]


@pytest.mark.parametrize("apply", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_suffixes_name_the_buffers_of_spectral_norm(apply):
    names = [name for name, _ in apply(nn.Linear(3, 2)).named_buffers()]
    assert len(names) == 2 and all(name.endswith(training.SPECTRAL_NORM_SUFFIXES) for name in names)


def test_composite_schedulers_show_their_children():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    children = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.StepLR(optimizer, 2)]
    for parent in (
        lr_scheduler.ChainedScheduler(children),
        lr_scheduler.SequentialLR(optimizer, children, [1]),
    ):
        assert list(training.child_schedulers(parent)) == children
    assert not training.child_schedulers(children[0])
