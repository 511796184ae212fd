import pytest
import torch

import opmesh as om
from opmesh._execution.inputs import Inputs
from opmesh._session.client import Client
from opmesh._training.protocol.run_log import WINDOW
from tests.client.training.oracle import (
    assert_in_step,
    assert_same_model,
    batches,
    loss_of,
    network,
    step,
    train_here,
)
from tests.support import eventually

DATA = batches(6, 6, 6, 6, 6)


class Boom(Exception):
    pass


def failing(model, opt, batch, where):
    def here(place):
        if place == where and om.replica_context().replica_id == 1:
            raise Boom(f"in the {place}")

    opt.zero_grad()
    here("forward pass")
    loss = loss_of(model, batch)
    hook = model[0].weight.register_hook(lambda _: here("backward pass"))
    try:
        loss.backward()
    finally:
        hook.remove()
    here("middle")
    opt.step()
    here("end")


def replicated(strategy, width=8):
    model = network(width)
    objects = (model, torch.optim.Adam(model.parameters(), lr=0.01))
    return objects, strategy.replicate(*objects)


@pytest.mark.parametrize("where", ["forward pass", "backward pass", "middle", "end"])
def test_a_step_that_raises_on_one_replica_is_raised_once_and_undone(strategy, where):
    objects, handles = replicated(strategy)
    data = list(strategy.distribute(DATA))
    good = strategy.run(step, *handles, data[0])
    bad = strategy.run(failing, *handles, data[1], where)
    skipped = [strategy.run(step, *handles, batch) for batch in data[2:4]]
    assert len(good.values) == 3
    with pytest.raises(Boom, match=rf"in the {where} \(2 runs queued behind it were skipped\)"):
        strategy.barrier()
    strategy.barrier()
    for result in (bad, *skipped):
        with pytest.raises(Boom):
            strategy.reduce(result)

    strategy.run(step, *handles, data[4])
    (expected, _), _ = train_here(step, objects, [DATA[0], DATA[4]])
    assert_same_model(om.fetch(handles[0]), expected)
    assert_in_step(strategy, handles[0])


def test_a_large_model_that_has_already_stepped_stays_stepped_and_in_step(strategy):
    objects, handles = replicated(strategy, width=20_000)
    data = DATA * 4
    for batch in strategy.distribute(data):
        strategy.run(failing, *handles, batch, None)
    strategy.run(failing, *handles, batch, "end")
    with pytest.raises(Boom):
        om.async_wait()
    (expected, _), _ = train_here(step, objects, [*data, data[-1]])
    assert_same_model(om.fetch(handles[0]), expected, rtol=1e-6, atol=1e-8)
    assert_in_step(strategy, handles[0])


def test_a_failure_keeps_what_earlier_runs_had_accumulated(strategy):
    def accumulate(model, opt, batch):
        with om.replica_context().no_sync():
            loss_of(model, batch).backward()

    def finish(model, opt, batch):
        loss_of(model, batch).backward()
        opt.step()

    objects, handles = replicated(strategy)
    data = list(strategy.distribute(DATA))
    strategy.run(accumulate, *handles, data[0])
    with pytest.raises(Boom):
        strategy.reduce(strategy.run(failing, *handles, data[1], "forward pass"))
    strategy.run(finish, *handles, data[2])
    accumulate(*objects, DATA[0])
    finish(*objects, DATA[2])
    assert_same_model(om.fetch(handles[0]), objects[0])


def test_a_loop_that_reads_nothing_hears_of_it_after_a_fixed_number_of_runs(strategy):
    log = strategy.replicate([])
    strategy.run(lambda: 1 / om.replica_context().replica_id)
    for _ in range(WINDOW - 1):
        strategy.run(list.append, log, 1)
    with pytest.raises(ZeroDivisionError, match=f"{WINDOW - 1} runs"):
        strategy.run(list.append, log, 1)
    assert om.fetch(log) == []


def test_a_failure_that_nobody_read_is_raised_at_the_close(strategy):
    strategy.run(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        om.reset()


@pytest.mark.parametrize("passes", [0, 2])
def test_a_replica_that_calls_backward_more_or_less_often_hangs_nobody(strategy, passes):
    def uneven(model, opt, batch):
        for _ in range(passes if om.replica_context().replica_id == 2 else 1):
            step(model, opt, batch)

    _, handles = replicated(strategy)
    (batch,) = strategy.distribute(DATA[:1])
    with pytest.raises(om.errors.InvalidArgumentError, match="equally often"):
        strategy.reduce(strategy.run(uneven, *handles, batch))
    assert_in_step(strategy, handles[0])


def test_an_abort_fails_the_queued_runs_and_a_reset_mends_the_strategy(strategy):
    log = strategy.replicate([])
    om.collective.abort(om.errors.UnavailableError("peer down"))
    strategy.run(list.append, log, 1)
    with pytest.raises(om.errors.UnavailableError, match="peer down"):
        strategy.barrier()
    om.collective.reset()
    strategy.run(list.append, log, 2)
    assert om.fetch(log) == [2]


@pytest.mark.parametrize("strategy", ["logical"], indirect=True)
def test_a_lambda_is_not_trusted_because_another_has_behaved(strategy):
    weight = strategy.replicate(torch.nn.Parameter(torch.zeros(1 << 19)))
    for _ in range(17):
        strategy.run(lambda w: None, weight)
    strategy.run(lambda w: [w.data.add_(1), 1 / om.replica_context().replica_id], weight)
    with pytest.raises(ZeroDivisionError):
        strategy.barrier()
    assert not om.fetch(weight).any()


@pytest.mark.parametrize("change", ["add a layer", "convert"])
def test_training_a_parameter_in_the_run_that_made_it_is_refused(strategy, change):
    def alter(model):
        if change == "convert":
            model.float()
        else:
            torch.manual_seed(0)
            model.append(torch.nn.Linear(3, 3).double())

    def train(model):
        model(torch.ones(4, dtype=model[0].weight.dtype)).sum().backward()

    model = strategy.replicate(network())
    with pytest.raises(om.errors.FailedPreconditionError, match="run of its own"):
        strategy.reduce(strategy.run(lambda m: (alter(m), train(m)), model))
    strategy.run(alter, model)
    strategy.run(train, model)
    strategy.barrier()


def test_a_call_that_fails_after_its_run_halts_the_replica(fresh, monkeypatch, tmp_path):
    """As one does whose XLA graph fails, which is launched only then."""

    def first(log):
        eventually((tmp_path / "go").exists)
        log.append(0)

    def fail_after_first(inputs):
        if inputs.call.call.name == first.__qualname__:
            raise Boom
        return changes(inputs)

    strategy, changes = om.OneDeviceStrategy("CPU:0"), Inputs.changes
    log = strategy.replicate([])
    monkeypatch.setattr(Inputs, "changes", fail_after_first)
    strategy.run(first, log)
    for number in range(1, 4):
        strategy.run(list.append, log, number)
    (tmp_path / "go").touch()
    with pytest.raises(Boom):
        strategy.barrier()
    assert om.fetch(log) == []


def test_a_failure_on_every_replica_is_reported_to_its_own_worker_alone(cluster, monkeypatch):
    def fail():
        raise KeyError(om.replica_context().replica_id)

    strategy, told, notify = om.MirroredStrategy(), [], Client.notify

    def count(client, peer, item):
        told.extend(item.reported.failures)
        notify(client, peer, item)

    monkeypatch.setattr(Client, "notify", count)
    with pytest.raises(KeyError):
        strategy.reduce(strategy.run(fail))
    om.async_wait()
    assert 0 < len(told) == len(set(told))
