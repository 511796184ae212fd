"""The fast path, when a process stops at the worst moment."""

import fcntl
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opmesh_runtime.collectives.backends.shared_fast_path import SharedMemoryFastPath
from opmesh_runtime.tensors.shared_memory import Segment


@pytest.fixture
def pair():
    segment = Segment.create(SharedMemoryFastPath.bytes_for(2))
    first, second = (
        SharedMemoryFastPath(segment, 0, 2),
        SharedMemoryFastPath(Segment.open(segment.description), 1, 2),
    )
    first.initialize()
    return first, second


def exchange(fast_path, value, check=lambda: None):
    member = types.SimpleNamespace(combine=lambda buffers, _: sum(buffers), check=lambda _: check())
    total = fast_path.exchange(b"key", torch.tensor([value]), None, member)
    return None if total is None else total.item()


def test_a_freeze_while_the_outcome_is_handed_out_leaves_all_with_the_same_one(pair, monkeypatch):
    first, second = pair
    posted, frozen, thaw = threading.Event(), threading.Event(), threading.Event()

    def freeze():
        frozen.set()
        assert thaw.wait(60)

    def time_out(seconds):
        posted.set()
        assert frozen.wait(60)
        return False

    monkeypatch.setattr(second._signals[1], "wait", time_out)
    monkeypatch.setattr(first._signals[0], "post", freeze)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(exchange, second, 2, thaw.set)
        waiting.add_done_callback(lambda _: thaw.set())
        assert posted.wait(60)
        assert (exchange(first, 1), waiting.result()) == (3, 3)


def test_ctrl_c_as_the_lock_is_taken_leaves_the_way_to_the_leader_open(pair, monkeypatch):
    def interrupted(fd, operation):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fcntl, "flock", interrupted)
        exchange(pair[0], 1)
    bypass = threading.Thread(target=pair[0].bypass, args=(1,), daemon=True)
    bypass.start()
    bypass.join(60)
    assert not bypass.is_alive()


def test_a_closed_fast_path_keeps_the_data_that_others_may_still_be_reading(pair, monkeypatch):
    def interrupted(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(pair[0]._signals[0], "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        exchange(pair[0], 1)
    assert exchange(pair[0], 5) is None
    assert pair[1]._slots(torch.tensor([0]))[0].item() == 1
