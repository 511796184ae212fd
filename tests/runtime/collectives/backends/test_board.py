"""The board, when a process stops at the worst moment."""

import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opmesh_runtime.collectives.backends.board import Board
from opmesh_runtime.tensors.segment import Segment


@pytest.fixture
def pair():
    segment = Segment.create(Board.bytes_for(2))
    first, second = Board(segment, 0, 2), Board(Segment.open(segment.description), 1, 2)
    first.initialize()
    return first, second


def meet(board, value, check=lambda: None):
    total = board.meet(b"key", torch.tensor([value]), None, lambda met: sum(met.buffers), check)
    return None if total is None else total.item()


def test_a_freeze_while_the_outcome_is_handed_out_leaves_all_with_the_same_one(pair, monkeypatch):
    first, second = pair
    seated, frozen, thaw = threading.Event(), threading.Event(), threading.Event()

    def freeze():
        frozen.set()
        assert thaw.wait(60)

    def run_out_of_patience(seconds):
        seated.set()
        assert frozen.wait(60)
        return False

    monkeypatch.setattr(second._bells[1], "wait", run_out_of_patience)
    monkeypatch.setattr(first._bells[0], "post", freeze)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(meet, second, 2, thaw.set)
        waiting.add_done_callback(lambda _: thaw.set())
        assert seated.wait(60)
        assert (meet(first, 1), waiting.result()) == (3, 3)


def test_ctrl_c_as_the_lock_is_taken_leaves_the_way_to_the_leader_open(pair, monkeypatch):
    def interrupted(fd, operation):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fcntl, "flock", interrupted)
        meet(pair[0], 1)
    detour = threading.Thread(target=pair[0].detour, args=(1,), daemon=True)
    detour.start()
    detour.join(60)
    assert not detour.is_alive()


def test_a_closed_board_keeps_the_data_that_others_may_still_be_reading(pair, monkeypatch):
    def interrupted(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(pair[0]._bells[0], "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        meet(pair[0], 1)
    assert meet(pair[0], 5) is None
    assert pair[1]._slots(torch.tensor([0]))[0].item() == 1
