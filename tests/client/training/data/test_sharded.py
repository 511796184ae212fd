"""Processes whose input differs agree on each step's rows. Threads stand in for the processes."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmesh as om
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.data.client_input import ClientInput
from opmesh._training.data.hosted_input import HostedInput
from tests.support import HOST

SHARDS = [[], [torch.tensor([1, 2]), torch.tensor([3])], [torch.tensor([4, 5, 6])]]


@pytest.mark.parametrize("hosted", [False, True])
def test_a_process_that_has_run_out_borrows_a_row(fresh, hosted):
    barrier, board = threading.Barrier(3, timeout=60), [None] * 3

    def process(rank):
        def exchange(value):
            board[rank] = value
            barrier.wait()
            values = list(board)
            barrier.wait()
            return values

        places = ReplicaLayout((HOST,), rank, 3)
        if hosted:
            controller = types.SimpleNamespace(layout=lambda: places, drain=lambda: None)
            data = HostedInput(
                lambda ctx: SHARDS[ctx.input_pipeline_id], controller, exchange, 2, True
            )
        else:
            data = ClientInput(SHARDS[rank], lambda: places, exchange, None, 2, True)
        deals = [(batch, batch._scatter(places)) for batch in data]
        assert [deal.rows for _, deal in deals] == [(0, 2, 3), (0, 1, 0)]
        return [om.remote_call(torch.Tensor.tolist, *d.values, target=HOST) for _, d in deals]

    with ThreadPoolExecutor(3) as pool:
        empty, *others = pool.map(process, range(3))
    assert list(map(len, empty)) == [1, 1]
    assert others == [[[1, 2], [3]], [[4, 5, 6], [4]]]
