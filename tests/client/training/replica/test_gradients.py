"""How the replicas average gradients: accumulation, weights, unusual parameters, buckets."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import opmesh as om
from opmesh._training.replica.gradients import AllReduceSync
from opmesh._training.replica.state_index import StateIndex
from tests.client.training.oracle import (
    UNEVEN,
    check,
    loss_of,
    network,
    step,
    with_sgd,
)
from tests.support import W0, W1, W2, eventually, metric, skip_on, split_cpu

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("no_sync", [False, True])
def test_accumulation_over_runs(strategy, no_sync):
    def accumulate(model, opt, seen, batch):
        seen.append(None)
        last = len(seen) % 3 == 0
        with om.replica_context().no_sync() if no_sync and not last else contextlib.nullcontext():
            loss = loss_of(model, batch)
            loss.backward()
        if last:
            opt.step()
            opt.zero_grad()
        return loss.detach()

    check(strategy, accumulate, (*with_sgd(network()), []))


def test_several_backward_passes_in_one_run(strategy):
    def twice(model, opt, batch):
        step(model, opt, batch)
        return step(model, opt, batch)

    check(strategy, twice, with_sgd(network()))


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused, self.rare = network(), nn.Linear(2, 2), nn.Linear(4, 3).double()
        self.first, self.again = nn.Linear(4, 4).double(), nn.Linear(4, 4).double()
        self.again.weight = self.first.weight
        self.body[0].bias.requires_grad_(False)

    def forward(self, x):
        out = self.body(self.again(self.first(x)))
        if (chosen := x[:, :1] > 1).any():
            out = out + chosen * self.rare(x)
        return out


def test_shared_frozen_and_unused_parameters(strategy):
    model, _ = check(strategy, step, with_sgd(Tangle()))
    assert strategy.run(lambda m: m.unused.weight.grad, model).values == [None] * 3


def test_a_parameter_that_is_thawed_inside_a_run_is_averaged(strategy):
    def thawing(model, opt, batch):
        model.requires_grad_(True)
        return step(model, opt, batch)

    check(strategy, thawing, with_sgd(network().requires_grad_(False)))


def test_token_losses_are_weighted_by_their_tokens(strategy):
    def tokens(model, opt, batch):
        x, y = batch
        om.replica_context().set_weight((y != 0).sum())
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y, ignore_index=0)
        loss.backward()
        opt.step()
        return loss.detach()

    x, _ = UNEVEN[0]
    data = [(x, torch.tensor(y)) for y in ([0, 0, 1, 2, 0, 1], [1, 2, 0, 0, 0, 0])]
    check(strategy, tokens, with_sgd(network()), [*data, (x[:1], torch.tensor([2]))])


def test_bfloat16_autocast(strategy):
    def mixed(model, opt, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return step(model, opt, (batch[0].float(), batch[1]))

    check(strategy, mixed, with_sgd(network().float()), rtol=0.05, atol=0.01)


@pytest.mark.parametrize("declared", [True, False])
@skip_on("XLA", "XLA has no sparse tensors")
def test_sparse_gradients(strategy, declared):
    def sparse(table, opt, batch):
        opt.zero_grad()
        loss = F.embedding(batch[1], table.weight, sparse=True).square().mean()
        loss.backward()
        opt.step()
        return loss.detach()

    table = nn.Embedding(5, 2, sparse=declared).double()
    check(strategy, sparse, (table, torch.optim.SparseAdam(table.parameters(), lr=0.1)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_many_buckets_and_activation_checkpoints(fresh, monkeypatch, reentrant):
    def checkpointed(model, opt, batch):
        opt.zero_grad()
        x = batch[0].requires_grad_()
        for _ in range(2):
            x = checkpoint(model.first, x, use_reentrant=reentrant)
        loss = F.cross_entropy(model.body(model.again(x)), batch[1])
        loss.backward()
        opt.step()
        return loss.detach()

    monkeypatch.setattr("opmesh._training.replica.buckets.BUCKET_BYTES", 64)
    split_cpu(3)
    for parts in (slice(None), slice(None, None, -1)):
        model = Tangle()
        model._modules = dict(list(model._modules.items())[parts])
        check(om.MirroredStrategy(), checkpointed, with_sgd(model), copy.deepcopy(UNEVEN))


def test_buckets_leave_while_the_backward_pass_still_runs(cluster):
    strategy = om.MirroredStrategy([W0, W1])
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2100), nn.Linear(2100, 2100))
    with om.device(W2):
        gate = om.FIFOQueue(2)

    def held(model):
        hidden = model[0](torch.ones(4))
        hidden.register_hook(lambda gradient: gradient * gate.dequeue().item())
        model[1:](hidden).sum().backward()

    model = strategy.replicate(layers)
    before = metric(cluster, W0, "opmesh_collective_input_bytes_total")
    strategy.run(held, model)
    eventually(lambda: metric(cluster, W0, "opmesh_collective_input_bytes_total") > before + 1e7)
    with om.executor_scope(om.Executor()):
        for _ in range(2):
            gate.enqueue(torch.ones(()))
    strategy.barrier()


@pytest.mark.parametrize("released", [False, True])
def test_hooks_that_a_failed_run_has_kept_alive_do_nothing(released):
    weight, arrivals = torch.nn.Parameter(torch.ones(())), []
    old, new = AllReduceSync(), AllReduceSync()
    old.begin_run(StateIndex([weight]))
    cycle = [*old._hooked.values()]  # As the frames of an exception would.
    cycle.append(cycle)
    if released:
        old.release()
        new = old
    new.begin_run(StateIndex([weight]))
    del old, cycle
    with new.diverted(lambda parameter, gradient: arrivals.append(gradient.item())):
        (2 * weight).backward()
        gc.collect()
        (3 * weight).backward()
    assert arrivals == [2, 3]
