"""A resumed run equals the unbroken one, whatever it was in the middle of."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import opmesh as om
from opmesh._checkpoint import storage
from opmesh._checkpoint.participants import RefParticipant
from tests.client.checkpoint.samples import assert_identical
from tests.client.training.oracle import assert_same_model, batches, loss_of, network, with_sgd
from tests.support import W0, W1, split_cpu

DATA = batches(5, 4, 1, 6)


def accumulate(model, opt, batch, sync):
    with contextlib.nullcontext() if sync else om.replica_context().no_sync():
        loss_of(model, batch).backward()


def update(model, opt, batch):
    loss_of(model, batch).backward()
    opt.step()
    opt.zero_grad()


def unbroken():
    objects = with_sgd(network())
    update(*objects, DATA[0])
    for batch in DATA[1:3]:
        accumulate(*objects, batch, sync=True)
    update(*objects, DATA[3])
    return objects[0]


def check_accumulation(path, strategy, sync):
    """It resumes in new objects, in those that went on, and in plain ones."""
    data = list(strategy.distribute(DATA))
    used = strategy.replicate(*with_sgd(network()))
    strategy.run(update, *used, data[0])
    for batch in data[1:3]:
        strategy.run(accumulate, *used, batch, sync)
    om.save(path, {"all": used})
    strategy.run(update, *used, data[3])
    assert_same_model(om.fetch(used[0]), unbroken())
    strategy.run(accumulate, *used, data[0], sync)
    for objects in (used, strategy.replicate(*with_sgd(network(seed=1)))):
        om.restore(path, {"all": objects})
        strategy.run(update, *objects, data[3])
        assert_same_model(om.fetch(objects[0]), unbroken())
    om.restore(path, {"all": (plain := with_sgd(network(seed=2)))})
    update(*plain, DATA[3])
    assert_same_model(plain[0], unbroken())

    om.save(path, {"all": with_sgd(network())})
    strategy.run(accumulate, *used, data[0], sync)
    om.restore(path, {"all": used})
    assert not any(strategy.run(lambda m: m[0].bias.grad is not None, used[0]).values)


@pytest.mark.parametrize("sync", [True, False])
def test_replicas_resume_in_an_accumulation(cluster, tmp_path, sync):
    check_accumulation(tmp_path, om.MirroredStrategy(), sync)


@pytest.mark.parametrize("where", ["local", "placed", "remote"])
def test_other_models_resume_in_an_accumulation(cluster, tmp_path, where):
    def make(seed):
        objects = list(with_sgd(network(seed=seed)))
        if where == "remote":
            om.to(objects[0][0], W0), om.to(objects[0][2], W1)
        return om.place(objects, W0) if where == "placed" else objects

    def run(function, objects, *args):
        if where == "placed":
            return om.remote_call(lambda o: function(*o, *args), objects, target=W0)
        return function(*objects, *args)

    run(update, used := make(0), DATA[0])
    for batch in DATA[1:3]:
        run(accumulate, used, batch, True)
    om.save(tmp_path, {"all": used})
    run(accumulate, used, DATA[0], True)
    for objects in (used, make(1)):
        om.restore(tmp_path, {"all": objects})
        run(update, objects, DATA[3])
        assert_same_model(om.fetch(om.fetch(objects)[0]), unbroken())


@pytest.mark.parametrize("policy", ["none", "expand_distributed_variables"])
def test_sparse_gradients_and_those_of_variables(fresh, tmp_path, policy):
    def make():
        table = strategy.replicate(nn.Embedding(4, 1, sparse=True))
        return {"table": table, "v": strategy.variable(1.0)}

    def backward(table, v, ids):
        with om.replica_context().no_sync():
            (table(ids).mean() + v * ids.float().mean()).backward()

    split_cpu(2)
    strategy = om.MirroredStrategy()
    (ids,), state = strategy.distribute([torch.tensor([0, 3, 3, 2])]), make()
    strategy.run(backward, **state, ids=ids)
    om.save(tmp_path, state, variable_policy=policy)
    found = strategy.run(
        lambda table, v: (table.weight.grad.to_dense().flatten().tolist(), v.grad.item()),
        **om.restore(tmp_path, make()),
    )
    assert found.values == [([0.25, 0, 0.25, 0.5], 2)] * 2


def test_a_frozen_parameter_gets_no_gradient(fresh, tmp_path):
    loss_of(model := network(), DATA[0]).backward()
    om.save(tmp_path, {"model": model})
    (other := network())[0].requires_grad_(False)
    om.restore(tmp_path, {"model": other})
    assert other[0].weight.grad is None
    assert_identical(other[2].weight.grad, model[2].weight.grad)


def test_pythons_and_numpys_generators_go_on_in_every_process(cluster, tmp_path):
    def draw():
        return random.random(), random.gauss(0, 1), float(np.random.randn())

    strategy = om.MirroredStrategy()
    draw(), strategy.run(draw)
    om.save(tmp_path, state := {"model": strategy.replicate(network())})
    expected = draw(), strategy.run(draw).values
    om.restore(tmp_path, state)
    assert (draw(), strategy.run(draw).values) == expected


def test_a_placed_object_that_is_written_during_a_save_is_not_torn(cluster, tmp_path, monkeypatch):
    def bump(name):
        om.remote_call(lambda pair: pair[name].add_(1), pair, target=W0)

    def begin(*args, real=storage.begin):
        bump("a")
        real(*args)

    def versions(placed, real=RefParticipant.versions):
        if len(calls) == 1:
            bump("b")
        calls.append(placed)
        return real(placed)

    pair, calls = om.place({"a": torch.zeros(1), "b": torch.zeros(1)}, W0), []
    monkeypatch.setattr(storage, "begin", begin)
    monkeypatch.setattr(RefParticipant, "versions", versions)
    om.save(tmp_path, {"pair": pair})
    saved = om.restore(tmp_path)["pair"]
    assert saved["a"] == saved["b"] == 1
