"""Parameter servers on a cluster whose workers join and die."""

import os
import signal

import pytest
import torch
from torch import nn

import opmesh as om
from tests.client.training.oracle import assert_same_model, loss_of, network

pytestmark = pytest.mark.slow


def test_a_worker_joins_between_backward_and_step_and_a_killer_is_reported(fresh):
    def accumulate(model, batch, last):
        if last:
            loss_of(model, batch).backward()
        else:
            with om.replica_context().no_sync():
                loss_of(model, batch).backward()

    def apply(opt):
        opt.step()
        opt.zero_grad()

    local = nn.Sequential(nn.EmbeddingBag(12, 4, sparse=True), network()).double()
    objects = (local, torch.optim.SGD(local.parameters(), 0.2))
    data = [(torch.randint(12, (5, 3)), torch.randint(3, (5,))) for _ in range(4)]
    with om.local_cluster(workers=2, ps=1) as cluster:
        strategy = om.ParameterServerStrategy()
        model, opt = strategy.replicate(*objects)
        for index, batch in enumerate(strategy.distribute(data)):
            strategy.run(accumulate, model, batch, index % 2)
            accumulate(local, data[index], index % 2)
            if index == 1:
                strategy.barrier()
                cluster.add_worker()
                assert (
                    strategy.run(lambda m: m[0].weight.grad.is_sparse, model).values == [True] * 3
                )
            if index % 2:
                strategy.run(apply, opt)
                apply(objects[1])
        assert_same_model(om.fetch(model), local)

        scheduler = om.Scheduler(strategy)
        scheduler.schedule(lambda: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(om.errors.UnavailableError, match="3 losses in a row"):
            scheduler.join()
        assert scheduler.done()
        assert_same_model(om.fetch(model), local)
