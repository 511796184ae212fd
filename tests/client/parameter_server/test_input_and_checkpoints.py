"""What is special to parameter servers in input and in checkpoints."""

import pytest
import torch

import opmesh as om
from tests.client.checkpoint.test_resuming import check_accumulation


@pytest.mark.parametrize("sync", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_resumes_in_an_accumulation(strategy, tmp_path, sync):
    check_accumulation(tmp_path, strategy, sync)


def test_a_batch_that_cannot_be_cut_can_be_scheduled_but_not_run(strategy, scheduler):
    (batch,) = strategy.distribute([[torch.ones(3, 8, 8)] * 4])
    assert om.fetch(scheduler.schedule(len, batch)) == 4
    with pytest.raises(om.errors.InvalidArgumentError, match="split="):
        strategy.run(len, batch)
    assert strategy.run(lambda: 1).values == [1] * 3
