"""`MirroredStrategy`: training as one process would, and what goes into and out of a run."""

import pytest
import torch
from torch import nn

import opmesh as om
from tests.client.training.oracle import (
    UNEVEN,
    assert_same_model,
    batches,
    check,
    loss_of,
    network,
    step,
    with_sgd,
)
from tests.support import W0, W1, W2, full, split_cpu

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_training_equals_one_process_with_uneven_and_empty_shares(cluster, replicas):
    strategy = om.MirroredStrategy([W2, W0, W1][:replicas])
    assert strategy.devices == [full(W2), full(W0), full(W1)][:replicas]
    model, _ = check(strategy, step, with_sgd(network()))
    assert type(om.fetch(model)[0].weight) is nn.Parameter


def test_one_device_runs_the_same_step(cluster):
    strategy = om.OneDeviceStrategy(W1)
    assert (strategy.num_replicas, strategy.devices) == (1, [full(W1)])
    check(strategy, step, with_sgd(network()))


def test_every_optimizer_without_a_closure(fresh):
    split_cpu(2)
    strategy = om.MirroredStrategy()
    for name, kind in vars(torch.optim).items():
        usable = isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")
        if usable:
            model = network()
            check(strategy, step, (model, kind(model.parameters(), lr=0.01)), UNEVEN[:3])


def test_schedulers_and_clipping(strategy):
    def clipped(model, opt, schedule, batch):
        opt.zero_grad(set_to_none=False)
        loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        opt.step()
        schedule.step()
        return loss.detach()

    model, opt = with_sgd(network())
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda epoch: 0.7**epoch)
    handles = strategy.replicate(model, opt, schedule)
    for batch in strategy.distribute(UNEVEN):
        strategy.run(clipped, *handles, batch)
    for batch in UNEVEN:
        clipped(model, opt, schedule, batch)
    assert_same_model(om.fetch(handles[0]), model)
    assert om.fetch(handles[2]).get_last_lr() == schedule.get_last_lr()


def test_dropout_differs_among_replicas_and_running_statistics_do_not(strategy):
    om.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    model, opt = strategy.replicate(*with_sgd(layers.double()))
    for batch in strategy.distribute(batches(9, 8)):
        strategy.run(step, model, opt, batch)
        strategy.run(lambda m, b: m(b[0]), model, batch)
    states = strategy.run(lambda m: (m[1].running_mean, m[2](torch.ones(64))), model).values
    assert all(torch.equal(mean, states[0][0]) for mean, _ in states)
    assert len({tuple(mask.tolist()) for _, mask in states}) == 3
    assert om.fetch(model)[1].num_batches_tracked == 4


def test_a_seed_takes_effect_after_the_queued_runs(strategy):
    def draws():
        om.manual_seed(1)
        return [strategy.run(lambda: torch.rand(2)) for _ in range(20)]

    first, second = draws(), draws()
    torch.testing.assert_close(*([strategy.gather(r) for r in runs] for runs in (first, second)))


def test_a_borrowed_row_leaves_no_trace(strategy):
    def count(batch):
        context = om.replica_context()
        ops = ("sum", "mean", "prod", "min", "max")
        own = torch.tensor(2.0 + context.replica_id)
        return {"rows": batch, "n": len(batch), "all": [context.all_reduce(own, op) for op in ops]}

    (batch,) = strategy.distribute([torch.tensor([7, 8])])
    result = strategy.run(count, batch)
    assert strategy.gather(result["rows"]).tolist() == [7, 8]
    assert strategy.reduce(result["n"]) == 2
    assert [value["all"] for value in result.values] == [[5, 2.5, 6, 2, 3]] * 2


def test_arguments_are_as_of_the_call_and_handles_may_be_captured(strategy):
    log, scale = strategy.replicate([]), torch.ones(())
    remote = om.to(torch.tensor(10.0), strategy.devices[1])
    ids = strategy.run(lambda: om.replica_context().replica_id)
    for _ in range(3):
        strategy.run(lambda by, i: log.append((by * remote).item() + i), by=scale, i=ids)
        scale += 1
    assert strategy.run(lambda: log).values == [[10 + i, 20 + i, 30 + i] for i in range(3)]
    with pytest.raises(om.errors.InvalidArgumentError, match="only as an argument"):
        strategy.run(lambda: ids)
    with pytest.raises(AttributeError, match=r"strategy\.run"):
        log.append(1)


def test_reduce_and_gather_keep_structures_and_take_large_results(strategy):
    def make():
        rank = om.replica_context().replica_id
        return {"rank": rank, "big": torch.full((1 << 21,), float(rank)), "none": None}

    result = strategy.run(make)
    assert strategy.reduce(result, "max")["big"].unique().tolist() == [2]
    assert strategy.reduce(result["rank"], "mean") == 1
    assert strategy.gather({"r": result["rank"]})["r"].tolist() == [0, 1, 2]
    uneven = strategy.run(lambda: torch.ones(om.replica_context().replica_id))
    with pytest.raises(om.errors.InvalidArgumentError, match="gather"):
        strategy.reduce(uneven)


def test_a_mirrored_variable_aggregates_its_assignments(strategy):
    total = strategy.variable(0, name="total", aggregation="sum")
    mean, weight = strategy.variable([0.0, 0.0]), strategy.variable(1.0)

    def update():
        rank = om.replica_context().replica_id
        total.assign_add(rank)
        mean.assign(rank)
        (weight * rank).backward()
        weight.assign_sub(0.5 * weight.grad)

    strategy.run(update)
    total.assign_add(10)
    assert (om.fetch(total).item(), mean.tolist(), float(weight + 1)) == (13, [1, 1], 1.5)
    assert [om.device_of(part) for part in total.components] == strategy.devices
    assert [part.read_value().item() for part in total.components] == [13] * 3
    with pytest.raises(om.errors.InvalidArgumentError, match="cannot take"):
        total.assign(0.5)


def test_dropping_a_handle_frees_its_object(strategy):
    kept, dropped = strategy.replicate([1], [2])
    controller = strategy._controller.id
    del dropped
    from opmesh._training.replica.replica import replica_of

    assert (
        strategy.run(lambda: list(replica_of(controller).state.objects.values())).values
        == [[[1]]] * 3
    )
    assert om.fetch(kept) == [1]


def test_bad_arguments_are_refused(fresh):
    split_cpu(2)
    pair = ["CPU:0", "CPU:1"]
    for devices, error in [([], ValueError), ([pair[0]] * 2, ValueError), (pair[0], TypeError)]:
        with pytest.raises(error):
            om.MirroredStrategy(devices)
    strategy, other = om.MirroredStrategy(pair), om.OneDeviceStrategy(pair[0])
    with pytest.raises(om.errors.InvalidArgumentError, match="lazy"):
        strategy.replicate(nn.LazyLinear(2))
    with pytest.raises(om.errors.FailedPreconditionError, match="strategy that made it"):
        strategy.run(len, other.replicate([]))._await()
    with pytest.raises(ValueError, match="no logical device 1"):
        strategy.run(lambda: om.replica_context().logical_device(1))._await()
