"""The runs that the client keeps for a replay."""

import pytest
import torch

import opmesh as om
from opmesh._session import process
from opmesh._training.replica.replica import replica_of
from tests.client.training.faults import faulty_step
from tests.client.training.oracle import assert_same_model, batches, network
from tests.support import split_cpu


@pytest.fixture
def strategy(fresh):
    split_cpu(2)
    return om.MirroredStrategy()


def training(strategy):
    model = network()
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.01), [])
    return objects, strategy.replicate(*objects)


def test_a_fetch_in_the_middle_of_an_accumulation_waits_for_its_replay(strategy):
    _, handles = training(strategy)
    for number, batch in enumerate(strategy.distribute(batches(4, 4))):
        strategy.run(faulty_step, *handles, batch, number, accumulate=4)
    with pytest.raises(ZeroDivisionError):
        strategy.reduce(strategy.run(lambda: 1 / 0))
    assert om.fetch(handles[2]) == [0, 1]


def test_a_dropped_object_is_freed_although_the_run_that_said_so_was_skipped(strategy, tmp_path):
    def fail_later():
        while not (tmp_path / "go").exists():
            pass
        raise KeyError

    controller, dropped = strategy._controller.id, strategy.replicate([])
    strategy.run(fail_later)
    del dropped
    strategy.run(int)
    (tmp_path / "go").touch()
    with pytest.raises(KeyError):
        strategy.barrier()
    assert strategy.run(lambda: len(replica_of(controller).state.objects)).values == [0, 0]


def test_runs_that_were_abandoned_with_their_context_do_not_fail_a_later_wait(strategy):
    strategy.run(lambda: 1 / 0)
    process.close(process.existing(), finish=False)  # As when an exception ends a `with` block.
    om.async_wait()


def test_an_accumulation_that_does_not_end_does_not_keep_every_run(strategy, monkeypatch):
    monkeypatch.setattr("opmesh._training.replica.replica._LONGEST_REPLAY", 4)
    objects, handles = training(strategy)
    data = batches(*[5, 3] * 7)
    for number, batch in enumerate(strategy.distribute(data)):
        strategy.run(faulty_step, *handles, batch, number, accumulate=len(data))
        faulty_step(*objects, data[number], number, accumulate=len(data))
        strategy.barrier()
        assert len(strategy._controller._log) < 4
    assert_same_model(om.fetch(handles[0]), objects[0])
