"""Futures, gradients, fetches and failures give what one process gives."""

import threading
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opmesh as om

pytestmark = pytest.mark.any_device


def test_gradients_reach_a_module_at_any_depth_through_unread_futures(pair):
    holder = om.place(types.SimpleNamespace(parts={"all": []}), pair[0])

    @om.function
    def forward(holder):
        holder.parts["all"].append(layer := nn.Linear(1, 1, bias=False))
        return {"out": layer(torch.ones(1))}

    scale = torch.tensor(3.0, requires_grad=True)
    first = forward.submit(holder)
    with om.device(pair[1]):
        second = om.function(lambda given: given["out"] * 2).submit(first)
    with om.device(pair[0]):
        loss = om.function(lambda a, scale, b: a * scale + b["out"])(second, scale, first)
    loss.backward()
    (layer,) = om.fetch(holder).parts["all"]
    assert (layer.weight.grad.item(), scale.grad.item()) == (7, 2 * layer.weight.item())


def test_the_future_of_a_reference_chooses_the_device(pair):
    with om.device(pair[0]):
        future = om.function(lambda: om.create(list, "ab", device=pair[0])).submit()
    assert om.function(len)(future) == 2


def test_the_gradients_of_a_call_that_nobody_reads_arrive_in_time(pair):
    weight = om.to(torch.ones(1), pair[0]).requires_grad_()
    backward = om.function(lambda w: (2 * w).sum().backward())
    future = backward.submit(weight)
    torch.optim.SGD([weight], lr=0.25).step()
    assert weight.item() == 0.5
    backward.submit(weight)
    assert om.function(lambda w: w.grad.item()).submit(weight).result() == 4
    future.result()
    assert weight.grad.item() == 4


class Report:
    __slots__ = ("__dict__", "loss")


def test_fetch_looks_inside_any_object(pair):
    report, lock = Report(), threading.Lock()
    report.loss = om.to(torch.ones(1), pair[0])
    report.more = [
        types.SimpleNamespace(model=om.to(nn.Linear(1, 1), pair[1]), lock=lock, up=report)
    ]
    report.items = om.place([1], pair[0])
    local = om.fetch(report)
    assert (type(local.loss), local.items) == (torch.Tensor, [1])
    assert type(local.more[0].model.weight) is nn.Parameter
    assert (local.more[0].lock, local.more[0].up) == (lock, local)
    assert om.device_of(report.loss) == pair[0]
    assert om.fetch(lock) is lock


def test_a_function_that_raises_does_not_wait_for_the_members_that_it_never_issued(pair):
    written = om.to(torch.zeros(1), pair[1])

    def member(device):
        with om.device(device):
            return om.collective.all_reduce([1], 2, group_key=1, instance_key=1)

    def fails():
        written.add_(1)
        member(pair[1])
        raise KeyError("early")

    for _ in range(2):  # Before the group has formed, and after.
        with pytest.raises(KeyError, match="early"):
            om.remote_call(fails, target=pair[0], timeout=100)
        assert [total.item() for total in list(map(member, pair))] == [2, 2]
    assert written.item() == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_a_functions_draws(pair, reentrant):
    drop = om.function(nn.functional.dropout)
    x = om.to(torch.ones(100), pair[0]).requires_grad_()
    output = checkpoint(lambda x: drop(x).square(), x, use_reentrant=reentrant)
    output.sum().backward()
    assert set(output.tolist()) == {0, 4}
    assert x.grad.tolist() == (2 * output).tolist()
