"""Strategies together with functions, cancellation, remote models and each other's results."""

import io
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opmesh as om
from opmesh._functions.calls import Call
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.protocol.replica_set import ReplicaSet
from opmesh_runtime.base.promise import Promise
from tests.client.training.oracle import (
    assert_same_model,
    batches,
    loss_of,
    network,
    step,
    train_here,
)
from tests.support import W2, eventually, full

DATA = batches(7, 2, 4)


class Fields(MutableMapping):
    """As in most mappings that users write, a shallow copy shares its entries."""

    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def with_optimizer(model):
    return model, torch.optim.AdamW(model.parameters())


def test_replicating_a_model_on_a_replicas_device_leaves_the_original(strategy):
    original = om.to(network(), strategy.devices[-1])
    model, opt = strategy.replicate(*with_optimizer(original))
    strategy.run(step, model, opt, DATA[0])
    strategy.barrier()
    assert_same_model(om.fetch(original), network())


def test_handles_that_are_fetched_together_keep_their_links(strategy):
    model, opt = strategy.replicate(*with_optimizer(network()))
    strategy.run(step, model, opt, DATA[0])
    here = om.fetch({"model": model, "opt": [opt], "count": strategy.variable(3)})
    step(here["model"], here["opt"][0], DATA[1])
    (expected, _), _ = train_here(step, with_optimizer(network()), DATA[:2])
    assert_same_model(here["model"], expected)
    assert (type(here["count"]), here["count"].item()) == (torch.Tensor, 3)


def test_what_a_run_made_of_a_batch_weighs_as_that_batch(strategy):
    def scaled(batch):
        return batch[0] * 2, batch[1]

    model, opt = strategy.replicate(*with_optimizer(network()))
    for batch in strategy.distribute(DATA):
        strategy.run(step, model, opt, strategy.run(scaled, batch))
    (expected, _), _ = train_here(step, with_optimizer(network()), map(scaled, DATA))
    assert_same_model(om.fetch(model), expected)


def test_a_runs_own_batch_outweighs_a_result_and_a_result_can_be_split_again(strategy):
    short, long = strategy.distribute([torch.ones(2), torch.arange(4.0)])
    earlier = strategy.run(torch.neg, short)
    means = strategy.run(lambda _, x: x.mean(), earlier, long)
    assert strategy.reduce(means, op="mean").item() == 1.5

    deal = earlier._scatter(ReplicaLayout(("a", "b", "c", "d"), 0, 4))
    assert deal.rows == (1, 1, 0, 0)
    assert [value.tolist() for value in deal.values] == [[-1]] * 4


def test_a_function_that_a_step_calls_is_part_of_that_step(strategy):
    norm, count = strategy.replicate(nn.BatchNorm1d(1)), strategy.variable(0, aggregation="sum")

    @om.function
    def inner(norm):
        norm(torch.randn(2, 1))
        count.assign_add(1)
        context = om.replica_context()
        return context.all_reduce(context.replica_id // 2, op="mean")

    assert_close(strategy.run(lambda: inner(norm)).values[0].item(), 1 / 3)
    assert (count.item(), om.fetch(norm).num_batches_tracked.item()) == (3, 1)

    items = om.create(list, device=strategy.devices[0])
    strategy.run(lambda: om.function(list.append)(items, 1))
    strategy.barrier()
    assert om.fetch(items) == [1, 1, 1]


def test_a_function_that_a_step_calls_gets_its_arguments_untouched(strategy):
    def outer():
        loop = []
        loop.append(loop)
        return om.function(lambda fields, _: fields["n"])(Fields(n=7), loop)

    assert strategy.run(outer).values == [7] * 3


def test_fetching_and_reducing_leave_a_users_mapping_as_it_was(strategy):
    handle = strategy.replicate([1])
    given = Fields(handle=handle, n=7)
    assert dict(om.fetch(given)) == {"handle": [1], "n": 7}
    assert dict(given) == {"handle": handle, "n": 7}

    result = strategy.run(lambda: Fields(x=torch.ones(())))
    assert strategy.reduce(result)["x"].item() == 3
    assert [value["x"].item() for value in result.values] == [1] * 3


def test_a_variable_gets_gradients_from_a_call_but_no_assignment(strategy):
    v, square = strategy.variable(3.0), om.py_function(lambda x: x.read_value() * x)

    def gradient():
        square(v).backward()
        return v.grad

    assert [each.item() for each in strategy.run(gradient).values] == [6] * 3
    with pytest.raises(om.errors.FailedPreconditionError, match="only one copy"):
        om.remote_call(lambda: v.assign_add(1), target=strategy.devices[0])
    assert [each.item() for each in v.components] == [3] * 3


def test_a_step_may_return_a_variable_that_is_too_large_to_be_carried(strategy):
    v = strategy.variable(torch.zeros((1 << 20) + 1))
    assert strategy.run(lambda: v.assign_add(2)).values[-1][-1].item() == 2


def test_outside_a_run_a_variable_reads_like_a_tensor(strategy):
    v = strategy.variable([1.0, 2.0], name="v")
    assert (v == 2).tolist() == (v > 1).tolist() == [False, True]
    assert (v.sum().item(), v[1].item(), v.ndim, (5 // v).tolist()) == (3, 2, 1, [5, 2])
    assert v.cpu().tolist() == np.asarray(v).tolist() == [1, 2]
    assert str(v) == "Variable('v', tensor([1., 2.]))"
    assert f"{strategy.variable(0.5):.2f}" == "0.50"
    file = io.BytesIO()
    torch.save({"v": v}, file)
    file.seek(0)
    assert torch.load(file)["v"].tolist() == [1, 2]
    with pytest.raises(AttributeError, match="add_"):
        v.add_(1)


def test_cancelling_fails_a_step_that_waits_and_the_runs_behind_it(strategy):
    counts, manager = strategy.replicate([]), om.CancellationManager()
    never, waiting = om.FIFOQueue(1), om.Variable(0)

    @manager.cancelable
    def wait(counts):
        counts.append(1)
        waiting.assign_add(1)
        never.dequeue()

    first = strategy.run(wait, counts)
    strategy.run(wait, counts)
    eventually(lambda: waiting.item() == 3)
    manager.cancel()
    with pytest.raises(om.errors.CancelledError, match="1 run queued behind it was skipped"):
        _ = first.values
    with pytest.raises(om.errors.CancelledError):
        strategy.run(wait, counts)
    assert strategy.run(len, counts).values == [0] * 3
    with pytest.raises(om.errors.InvalidArgumentError, match="outermost function"):
        strategy.run(lambda: wait(counts))


def test_cancelling_spares_the_finished_runs_of_an_accumulation(strategy):
    def accumulate(model, batch):
        with om.replica_context().no_sync():
            loss_of(model, batch).backward()

    def finish(model, opt, batch):
        loss_of(model, batch).backward()
        opt.step()

    expected, manager = with_optimizer(network()), om.CancellationManager()
    model, opt = strategy.replicate(*expected)
    strategy.run(manager.cancelable(accumulate), model, DATA[0])
    strategy.barrier()
    manager.cancel()
    with pytest.raises(ZeroDivisionError):  # The replicas go back, and run the first again.
        strategy.reduce(strategy.run(lambda: 1 / 0))
    strategy.run(finish, model, opt, DATA[1])
    accumulate(expected[0], DATA[0])
    finish(*expected, DATA[1])
    assert_same_model(om.fetch(model), expected[0])


def test_cancelling_reaches_a_replica_that_joins_before_the_run_is_issued(
    cluster, fresh, monkeypatch, tmp_path
):
    def wait():
        Promise().wait(20)
        (tmp_path / "waited it out").touch()

    def interrupt(call):
        raise KeyboardInterrupt

    manager = om.CancellationManager()
    with monkeypatch.context() as patch:
        patch.setattr(ReplicaSet, "admits", lambda _, device, now: device.name != full(W2))
        strategy = om.MirroredStrategy()
        patch.setattr(Call, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            strategy.run(manager.cancelable(wait))
    manager.cancel()
    with pytest.raises(om.errors.CancelledError):
        strategy.barrier()
    assert strategy.num_replicas == 3
    assert not list(tmp_path.iterdir())
