"""The algorithms over sockets, against plain PyTorch, for few processes and for many."""

import contextlib
import types

import pytest
import torch

from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_runtime.collectives.backends.mesh import Connector
from opmesh_runtime.collectives.backends.sockets import SocketBackend
from opmesh_runtime.collectives.control.backend import BorrowedBuffer, TransportError
from opmesh_runtime.collectives.control.reduction import reduction_for
from opmesh_runtime.collectives.protocol.topology import FEW
from tests.runtime.collectives.rig import PATIENCE, SocketPairs, until

SUM = reduction_for("sum", torch.int64)


@contextlib.contextmanager
def connected(size):
    processes = [
        Endpoint(task=f"/job:w/task:{n}", address="a:1", incarnation=n) for n in range(size)
    ]
    rig = types.SimpleNamespace(directory=None)
    rig.engines = {n: types.SimpleNamespace(sockets=SocketPairs(rig)) for n in range(size)}
    backends = [
        SocketBackend(Connector(rig.engines[n].sockets, 1, processes, n)) for n in range(size)
    ]
    try:
        for backend in backends:
            backend.ready.result()
        yield backends
    finally:
        for backend in backends:
            backend.close()
    until(lambda: not any(backend._mesh._sockets for backend in backends))


def results(works):
    return [work.wait(PATIENCE) for work in list(works)]


def numbers(size, length):
    return torch.randint(1 << 40, (size, length), generator=torch.Generator().manual_seed(length))


@pytest.mark.parametrize("size", [2, 3, FEW, FEW + 1, 13, 64])
def test_every_operation_gives_what_one_process_would(size):
    with connected(size) as backends:
        for length in (1, size - 1, 20_001 if size > 13 else 150_001):
            inputs = numbers(size, length)
            pairs, total = list(zip(backends, inputs, strict=True)), inputs.sum(0)
            for got in results(b.all_reduce(x.clone(), SUM, 1, None) for b, x in pairs):
                assert torch.equal(got, total)
            lent = (b.all_reduce(torch.empty_like(x), SUM, 1, BorrowedBuffer(x)) for b, x in pairs)
            assert all(torch.equal(got, total) for got in results(lent))
            assert torch.equal(inputs.sum(0), total)

            lengths = [len(part) for part in total.tensor_split(size)]
            parts = results(b.reduce_scatter(x.clone(), SUM, lengths, 1, None) for b, x in pairs)
            assert [len(part) for part in parts] == lengths and torch.equal(torch.cat(parts), total)

            rows = inputs[:, : 1 + length // size].contiguous().view(torch.uint8)
            for got in results(b.all_gather(x, 1) for b, x in zip(backends, rows, strict=True)):
                assert torch.equal(got, rows)
            root = length % size
            for got in results(b.broadcast(x.clone().view(torch.uint8), root, 1) for b, x in pairs):
                assert torch.equal(got.view(torch.int64), inputs[root])
        assert all(got is not None for got in results(b.barrier(1) for b in backends))
        assert len(backends[0]._mesh._sockets) <= 11


@pytest.mark.parametrize("size", [3, FEW + 2])
def test_an_all_to_all_takes_uneven_blocks_and_connects_the_pairs_that_it_needs(size):
    sizes = [[(3 * by + to) % 4 * 100_000 for to in range(size)] for by in range(size)]

    def block(by, to):
        return torch.full([sizes[by][to]], by * size + to, dtype=torch.uint8)

    with connected(size) as backends:
        works = [
            backend.all_to_all(
                torch.cat([block(n, to) for to in range(size)]), sizes[n], [s[n] for s in sizes], 1
            )
            for n, backend in enumerate(backends)
        ]
        for to, got in enumerate(results(works)):
            assert torch.equal(got, torch.cat([block(by, to) for by in range(size)]))


@pytest.mark.parametrize("length", [10, 300_000])
def test_a_few_processes_round_in_rank_order(length):
    inputs = torch.randn(5, length, generator=torch.Generator().manual_seed(0))
    sums = reduction_for("sum", torch.float32)
    with connected(5) as backends:
        pairs = zip(backends, inputs, strict=True)
        for got in results(backend.all_reduce(x.clone(), sums, 1, None) for backend, x in pairs):
            assert torch.equal(got, sum(inputs))


def test_a_member_that_gives_up_may_change_its_input_at_once():
    given = torch.ones(2 << 20, dtype=torch.int64)
    with connected(2) as (quitter, other):
        quitter.all_reduce(torch.empty_like(given), SUM, 1, borrowed := BorrowedBuffer(given))
        borrowed.release()
        given.zero_()
        assert other.all_reduce(torch.ones_like(given), SUM, 1, None).wait(PATIENCE).unique() == 2


@pytest.mark.parametrize("size", [3, FEW + 1])
def test_closing_ends_its_own_wait_and_that_of_all_who_need_its_data(size):
    with connected(size) as (absent, *waiting):
        works = [backend.barrier(1) for backend in waiting]
        assert works[-1].wait(0.01) is None
        waiting[-1].close()
        with pytest.raises(TransportError, match="closed"):
            works[-1].wait(PATIENCE)
        absent.close()
        for work in works:
            with pytest.raises(TransportError):
                work.wait(PATIENCE)
