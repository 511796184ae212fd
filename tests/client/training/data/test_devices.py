"""`om.MultiDeviceIterator` and `om.replicate_dataset`."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmesh as om
from tests.support import HOST, W0, W1, full


def test_elements_are_dealt_in_turn_to_threads_and_functions(cluster):
    devices = [W0, W1, "CPU:0"]
    iterator = om.MultiDeviceIterator(torch.arange(14), devices)
    assert [om.device_of(iterator.get_next(d)) for d in devices] == [full(W0), full(W1), HOST]

    def take(device):
        x = iterator.get_next(device)
        return x.item(), type(x) is torch.Tensor, om.device_of(x)

    assert [om.remote_call(take, device, target=W0) for device in devices] == [
        (3, True, full(W0)),
        (4, False, full(W1)),
        (5, False, HOST),
    ]

    def drain(device):
        return [x.item() for x in iter(lambda: iterator.get_next_as_optional(device), None)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(drain, devices)) == [[6, 9, 12], [7, 10, 13], [8, 11]]
    with pytest.raises(om.errors.OutOfRangeError):
        iterator.get_next(W0)
    with pytest.raises(om.errors.InvalidArgumentError, match="not among"):
        iterator.get_next("/job:worker/task:2")
    with pytest.raises(ValueError, match="each named once"):
        om.MultiDeviceIterator([], [W0, full(W0)])


@pytest.mark.parametrize("kind", ["opmesh", "python"])
@pytest.mark.parametrize("caller", [None, W0])
def test_a_cancelled_fetch_skips_its_element(cluster, kind, caller):
    gate = om.FIFOQueue(10) if kind == "opmesh" else queue.Queue()
    put, get = (gate.enqueue, gate.dequeue) if kind == "opmesh" else (gate.put, gate.get)
    blocked = threading.Event()

    def step(x):
        blocked.set()
        get()
        return torch.tensor(x)

    iterator = om.MultiDeviceIterator((step(x) for x in range(10)), [W0, W1], prefetch=0)
    manager = om.CancellationManager()
    with om.device(caller):
        fetch = manager.cancelable(iterator.get_next).submit(W0)
    blocked.wait()
    manager.cancel()
    with pytest.raises(om.errors.CancelledError):
        fetch.result()
    for _ in range(3):
        put(0)
    assert [iterator.get_next(device).item() for device in (W1, W0)] == [1, 2]


def test_copies_are_independent_and_share_their_variables(cluster):
    counter = om.Variable(0)

    class Counted:
        def __iter__(self):
            for index in range(3):
                counter.assign_add(1)
                yield torch.tensor(index)

    copies = om.replicate_dataset(range(100), [W0, "CPU:0"])
    assert [list(copy) for copy in copies.values()] == [list(range(100))] * 2
    assert (list(copies), len(copies[W0])) == ([W0, "CPU:0"], 100)
    copies = om.replicate_dataset(Counted(), [W0, W1])
    assert [om.device_of(x) for x in copies[W0]] == [full(W0)] * 3
    assert om.remote_call(lambda: sum(copies[W1]).item(), target=W1) == 3
    assert counter.read_value().item() == 6
    with pytest.raises(om.errors.InvalidArgumentError, match="cannot be pickled"):
        om.replicate_dataset((x for x in range(3)), [W0])
