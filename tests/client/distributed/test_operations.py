"""Each operation of `torch.distributed`, against what one process computes."""

import datetime
import functools
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

import opmesh as om
from tests.support import W0, W1, W2

Op = dist.ReduceOp


@pytest.fixture(params=[(W0, W1, W2), (W2, W0, W1)], ids=["in order", "out of order"])
def spmd(request, cluster):
    return lambda *args: om.fetch(om.spmd(*args, devices=request.param))


def of(rank, *shape, dtype=torch.float64):
    values = torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(rank))
    return values.to(dtype)


def test_reductions(spmd):
    folds = {
        "SUM": torch.add,
        "PRODUCT": torch.mul,
        "MIN": torch.minimum,
        "MAX": torch.maximum,
        "BAND": torch.bitwise_and,
        "BOR": torch.bitwise_or,
        "BXOR": torch.bitwise_xor,
    }

    def check():
        rank = dist.get_rank()
        for name, fold in folds.items():
            inputs = [of(r, 6, 2, dtype=torch.int32) for r in range(3)]
            total, op = functools.reduce(fold, inputs), getattr(Op, name)
            everywhere, at_one, part = inputs[rank].clone(), inputs[rank].clone(), total[:2] * 0
            dist.all_reduce(everywhere, op)
            dist.reduce(at_one, 1, op)
            dist.reduce_scatter_tensor(part, inputs[rank], op)
            assert_close(everywhere, total)
            assert_close(at_one, total if rank == 1 else inputs[rank])
            assert_close(part, total.chunk(3)[rank])
        mean, uneven = of(rank, 4), torch.empty(rank, dtype=torch.float64)
        dist.all_reduce(mean, Op.AVG)
        assert_close(mean, sum(of(r, 4) for r in range(3)) / 3)
        dist.reduce_scatter(uneven, list(of(rank, 3).split([0, 1, 2])))
        assert_close(uneven, sum(of(r, 3) for r in range(3)).split([0, 1, 2])[rank])
        return rank

    assert spmd(check) == [0, 1, 2]


def test_copies(spmd):
    def check():
        rank, each = dist.get_rank(), [of(r, 3, 2) for r in range(3)]
        own = each[rank]

        def empty():
            return [torch.zeros_like(own) for _ in range(3)]

        dist.broadcast(got := own.clone(), 2)
        assert_close(got, each[2])
        dist.group.WORLD.broadcast(got := own.clone(), 1).wait()
        assert_close(got, each[1])
        dist.all_gather(got := empty(), own)
        assert_close(got, each)
        dist.all_gather(got := [of(9, r) for r in range(3)], of(rank, rank))
        assert_close(got, [of(r, r) for r in range(3)])
        dist.all_gather_into_tensor(got := torch.cat(empty()), own)
        assert_close(got, torch.cat(each))
        dist.gather(own, got := empty() if rank == 1 else None, 1)
        assert_close(got, each if rank == 1 else None)
        dist.scatter(got := own * 0, each if rank == 2 else None, 2)
        assert_close(got, own)
        dist.all_to_all_single(got := own * 0, own)
        assert_close(got, torch.stack([theirs[rank] for theirs in each]))
        dist.all_to_all(got := [of(9, r) for r in range(3)], [of(r, rank) for r in range(3)])
        assert_close(got, [of(rank, r) for r in range(3)])
        dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
        return objects

    assert spmd(check) == [[{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]] * 3


def test_seeded_uneven_exchanges_of_any_dtype_and_layout(spmd):
    def check():
        rank, draw = dist.get_rank(), random.Random(0)
        dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex64]
        for dtype in dtypes * 3:
            rows = [[draw.randrange(4) for _ in range(3)] for _ in range(3)]
            inputs = [of(r, 2, sum(rows[r]), dtype=dtype).T for r in range(3)]
            wanted = [inputs[r].split(rows[r])[rank] for r in range(3)]
            got = torch.zeros(sum(map(len, wanted)), 2, dtype=dtype)
            dist.all_to_all_single(got, inputs[rank], list(map(len, wanted)), rows[rank])
            assert_close(got, torch.cat(wanted))
        return True

    assert spmd(check) == [True] * 3


def test_unusual_tensors(spmd):
    def check():
        rank = dist.get_rank()
        weight, strided = torch.nn.Parameter(of(rank, 3)), of(rank, 4, 4)
        large, nothing = torch.full((1 << 20,), rank + 1.0), torch.empty(0, 2)
        sparse = torch.eye(4)[[rank, 3]].sum(0).diag().to_sparse(1)
        for tensor in (weight, strided[:, 1], large, nothing, sparse):
            dist.all_reduce(tensor)
        with torch.inference_mode():
            inferred = torch.ones(())
            dist.all_reduce(inferred, async_op=True).wait()
        later = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        dist.all_reduce(later)
        assert_close(weight.detach(), sum(of(r, 3) for r in range(3)))
        assert_close(strided[:, 1], sum(of(r, 4, 4) for r in range(3))[:, 1])
        assert_close(strided[:, 0], of(rank, 4, 4)[:, 0])
        assert_close(sparse.to_dense(), torch.tensor([1.0, 1, 1, 3]).diag())
        return large.unique().tolist(), inferred.item(), later.tolist()

    assert spmd(check) == [([6], 3, [9, 9])] * 3


def test_the_result_of_a_functional_collective_can_be_returned(spmd):
    def run():
        return {"total": functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)}

    assert_close(spmd(run), [{"total": torch.full((2,), 3.0)}] * 3)


def test_sends_meet_by_their_tags_and_in_order(spmd):
    def ring():
        rank = dist.get_rank()
        after, before = (rank + 1) % 3, (rank - 1) % 3
        got = [torch.zeros(2) for _ in range(4)]
        sends = [dist.isend(torch.full((2,), 10.0 * rank + i), after, tag=i % 2) for i in range(3)]
        for place, tag in enumerate(np.array([1, 0, 0])):
            dist.recv(got[place], before, tag=tag)
        both = [
            dist.P2POp(dist.irecv, got[3], after),
            dist.P2POp(dist.isend, torch.full((1, 2), -1.0 * rank), before),
        ]
        for work in [*sends, *dist.batch_isend_irecv(both)]:
            work.wait()
        return [each[0].item() for each in got]

    assert spmd(ring) == [[21, 20, 22, -1], [1, 0, 2, -2], [11, 10, 12, 0]]


def test_subgroups(spmd):
    def check():
        rank, totals = dist.get_rank(), []
        for ranks in ([0, 2], [1, 2], [1], [0, 2]):
            group = dist.new_group(ranks)
            if rank in ranks:
                dist.all_reduce(total := torch.tensor(10**rank), group=group)
                dist.broadcast(last := torch.tensor(rank), ranks[-1], group=group)
                totals.append((total.item(), last.item()))
        dist.all_reduce(total := torch.ones(()), group=dist.new_group(backend="gloo"))
        return totals, total.item()

    assert spmd(check) == [
        ([(101, 2), (101, 2)], 3),
        ([(110, 2), (10, 1)], 3),
        ([(101, 2), (110, 2), (101, 2)], 3),
    ]


def test_work_goes_on_beside_its_issuer(cluster, tmp_path):
    def check():
        x, y = torch.ones(2), torch.ones(2)
        while dist.get_rank() and not (tmp_path / "issued").exists():
            time.sleep(0.01)
        works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
        chained = works[-1].get_future().then(lambda _: dist.all_reduce(y) or y)
        if not dist.get_rank():
            assert not works[0].is_completed()
            with pytest.raises(om.errors.DeadlineExceededError, match="It goes on"):
                works[0].wait(datetime.timedelta(milliseconds=20))
            (tmp_path / "issued").touch()
        return chained.wait().tolist(), x.tolist(), all(work.is_completed() for work in works)

    assert om.spmd(check, devices=[W0, W1]) == [([2, 2], [8, 8], True)] * 2
