"""`strategy.distribute`: splitting, epochs and prefetch."""

import collections
import dataclasses
import itertools
import os
import signal
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import opmesh as om
from opmesh._training.controller.per_replica import ReplicaLayout
from tests.support import CPU1, HOST, W0, W1, eventually, full

PAIRS = [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
Point = collections.namedtuple("Point", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    scale: float


def shares(batch):
    return [value.tolist() for value in batch.values]


def only(strategy, batch, **options):
    (distributed,) = strategy.distribute([batch], **options)
    return distributed


@pytest.mark.parametrize("prefetch", [0, 2])
def test_by_loop_next_and_optional_in_every_epoch(pair, prefetch):
    data = pair.distribute(DataLoader(range(10), 2), prefetch=prefetch)
    assert len(data) == 5
    assert [shares(batch) for batch in data] == [[[a], [b]] for a, b in PAIRS]
    first, second = iter(data), iter(data)
    for expected in PAIRS:
        assert pair.gather(next(first)).tolist() == expected
        assert pair.gather(second.get_next_as_optional()).tolist() == expected
    assert second.get_next_as_optional() is second.get_next_as_optional() is None
    assert next(first, "end") == "end"


def test_uneven_batches_and_a_borrowed_row(pair):
    five, one = pair.distribute([torch.arange(5), torch.tensor([7])])
    assert (shares(five), shares(one)) == ([[0, 1, 2], [3, 4]], [[7], []])
    result = pair.run(lambda x: x, one)
    assert (shares(result), pair.reduce(result).item()) == ([[7]], 7)
    again = five._scatter(ReplicaLayout(("a", "b"), 1, 3))
    assert ([value.tolist() for value in again.values], again.rows) == ([[2, 3], [4]], (2, 2, 1))


def test_structures_keep_their_types(pair):
    x = torch.arange(3)
    batch = {
        "point": Point(x, ("a", "b", "c")),
        "record": Record(x, 0.5),
        "user": collections.UserDict(ids=[[1], [2, 2], [3]], none=None),
        "frozen": types.MappingProxyType({"array": np.arange(3)}),
        "list": [x, x.to_sparse(), torch.tensor(9)],
        "deque": collections.deque([x]),
        "other": [10, 20],
    }
    distributed = only(pair, batch)
    for last in (distributed.values[1], pair.run(lambda b: b, distributed).values[1]):
        assert {key: type(v) for key, v in last.items()} == {k: type(v) for k, v in batch.items()}
        assert (last["point"].x.tolist(), last["point"].name) == ([2], ("c",))
        assert (last["record"].x.tolist(), last["record"].scale) == ([2], 0.5)
        assert last["user"] == {"ids": [[3]], "none": None}
        assert last["frozen"]["array"].tolist() == last["deque"][0].tolist() == [2]
        assert [om.fetch(t).to_dense().tolist() for t in last["list"]] == [[2], [2], 9]
        assert last["other"] == [10, 20]
    assert len(batch["user"]["ids"]) == 3
    assert only(pair, ["a", "b", "c"]).values == [["a", "b"], ["c"]]
    assert only(pair, 4).values == [4, 4]


def test_a_batch_that_cannot_be_split_says_why(pair):
    with pytest.raises(om.errors.InvalidArgumentError, match=r"\['x'\] has 3.*\['y'\] has 2"):
        only(pair, {"x": torch.ones(3), "y": torch.ones(2)})
    with pytest.raises(om.errors.InvalidArgumentError, match="SimpleNamespace has no rows"):
        only(pair, types.SimpleNamespace(x=torch.ones(2)))
    with pytest.raises(om.errors.InvalidArgumentError, match="must return 2 shares"):
        only(pair, torch.ones(1), split=lambda batch, n: batch.chunk(n))
    with pytest.raises(TypeError, match="iterable of batches"):
        pair.distribute(3)
    with pytest.raises(ValueError, match="prefetch"):
        pair.distribute([], prefetch=-1)


def test_a_custom_split_is_weighted_by_its_shares(pair):
    def weights(batch, split):
        distributed = only(pair, batch, split=split)
        return pair.run(lambda _: om.replica_context()._run.weight, distributed).values

    ragged = [torch.ones(4), torch.ones(2), torch.ones(4)]
    assert weights(ragged, lambda b, n: [b[i::n] for i in range(n)]) == [2, 1]
    assert weights(torch.ones(4, 3), lambda b, n: b.tensor_split(n, dim=1)) == [8, 4]
    assert weights(torch.ones(1, 3), torch.tensor_split) == [1]


def test_a_batch_is_kept_as_it_was_handed_out(pair):
    def reusing():
        buffer = torch.zeros(2)
        for _ in range(3):
            yield buffer.add_(1)

    batches = list(pair.distribute(reusing()))
    pair.run(torch.Tensor.zero_, batches[0])
    assert [pair.reduce(pair.run(torch.sum, batch)).item() for batch in batches] == [2, 4, 6]


def test_an_iterator_goes_on_after_a_break_and_refuses_a_second_epoch(pair):
    data = pair.distribute(iter(torch.arange(10).split(2)))
    with pytest.raises(TypeError, match="no len"):
        len(data)
    seen = [*itertools.islice(data, 2), *data]
    assert [pair.gather(batch).tolist() for batch in seen] == PAIRS
    with pytest.raises(om.errors.FailedPreconditionError, match="only once"):
        list(data)


def test_values_are_on_the_devices_or_on_their_hosts(pair):
    assert pair.input_workers == [(HOST, [HOST, CPU1])]
    data = pair.distribute([torch.ones(2)])
    assert list(map(om.device_of, next(iter(data)).values)) == [HOST, CPU1]
    with pytest.raises(RuntimeError, match="once the input has begun"):
        data.prefetch_to_device = False
    data = pair.distribute([torch.ones(2)])
    data.prefetch_to_device = False
    assert list(map(om.device_of, next(iter(data)).values)) == [HOST, HOST]


def test_remote_batches_reach_other_workers(cluster):
    strategy = om.MirroredStrategy([W0, W1])
    batch = only(strategy, (om.to(torch.arange(3), W1), torch.arange(3)))
    x, y = batch
    assert strategy.gather(strategy.run(torch.add, x, y)).tolist() == [0, 2, 4]
    assert list(map(om.device_of, x.values)) == [full(W0), full(W1)]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_prefetch_reads_ahead_and_keeps_an_exception_in_its_place(pair, prefetch):
    readers = []

    def loader():
        for index in range(3):
            readers.append(threading.current_thread())
            yield torch.full((2,), index)
        raise KeyError("a bad record")

    batches = iter(pair.distribute(loader(), prefetch=prefetch))
    next(batches)
    eventually(lambda: len(readers) == 1 + prefetch)
    assert [shares(next(batches)) for _ in range(2)] == [[[1], [1]], [[2], [2]]]
    assert (readers[-1] is threading.current_thread()) == (prefetch == 0)
    with pytest.raises(KeyError, match="a bad record"):
        next(batches)


def test_a_blocked_loader_obeys_ctrl_c_and_ends_with_its_iterator(pair):
    queue, started, held = om.FIFOQueue(1), threading.Event(), []

    class Loader:
        def __iter__(self):
            held.append(weakref.ref(marker := torch.ones(2)))
            yield marker
            started.wait()
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                yield queue.dequeue()

    batches = iter(pair.distribute(Loader()))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        started.set()
        next(batches)
    queue.enqueue(torch.arange(2))
    assert shares(next(batches)) == [[0], [1]]
    del batches
    eventually(lambda: held[0]() is None)


def test_gather_joins_the_rows_of_plain_lists(pair):
    data = pair.distribute([[0, 1], [2, 3, 4, 5, 6], [7], {"ids": [[0, 1], [2, 3], [4, 5]]}])
    *flat, nested = data
    assert [pair.gather(batch).tolist() for batch in flat] == [[0, 1], [2, 3, 4, 5, 6], [7]]
    for ids in (pair.gather(nested)["ids"], pair.gather(nested["ids"])):
        assert ids.tolist() == [[0, 1], [2, 3], [4, 5]]
    hosted = pair.distribute_from_function(lambda ctx: [[i] for i in range(10)])
    assert [pair.gather(batch).tolist() for batch in hosted] == PAIRS
