"""Mirrored training on XLA devices: its values, and the graphs that it takes."""

import contextlib

import pytest
import torch
from torch import nn

import opmesh as om
from tests.client.training import oracle
from tests.client.training.faults import Fault, faulty_step
from tests.client.training.oracle import assert_in_step, loss_of, step, train_here
from tests.support import W0, W1, eventually, full, metric
from tests.xla.probes import compiles, executions, xla

pytestmark = [pytest.mark.xla, pytest.mark.usefixtures("xla_cluster")]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def calls(cluster):
    return metric(cluster, W0, "opmesh_call_duration_seconds_count")


def network(width=8):
    return oracle.network(width).float()


def batches(*sizes):
    return [(x.float(), y) for x, y in oracle.batches(*sizes)]


def assert_same_model(ours, theirs):
    oracle.assert_same_model(ours, theirs, **CLOSE)


def assigned(table, **options):
    topology = om.xla.Topology(name for name in om.list_devices() if ":XLA:" in name)
    return om.XLAStrategy(om.xla.DeviceAssignment(topology, table), **options)


def check(strategy, function, objects, data):
    handles = strategy.replicate(*objects)
    results = [strategy.run(function, *handles, batch) for batch in strategy.distribute(data)]
    losses = [function(*objects, batch) for batch in data]
    assert_same_model(om.fetch(handles[0]), objects[0])
    assert_in_step(strategy, handles[0])
    torch.testing.assert_close([strategy.reduce(r, "mean") for r in results], losses, **CLOSE)


def with_adam(model):
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, opt, torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, total_iters=20)


def scheduled(model, opt, schedule, batch):
    opt.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    opt.step()
    schedule.step()
    return loss.detach()


def test_each_device_of_the_topology_is_one_replica():
    names = [xla(index, task) for task in (0, 1) for index in range(4)]
    strategy, topology = om.XLAStrategy(), om.xla.initialize_system()
    assert strategy.devices == topology.devices == names
    assert strategy.input_workers == [(full(W0), names[:4]), (full(W1), names[4:])]
    with pytest.warns(UserWarning, match="already been initialized"):
        assert om.xla.initialize_system() == topology
    total = strategy.run(lambda: om.replica_context().all_reduce([1.0, 2.0]) + torch.ones(2))
    assert [value.tolist() for value in total.values] == [[9, 17]] * 8


def test_training_equals_one_process_with_uneven_and_empty_shares():
    check(assigned([[0], [1], [4]]), scheduled, with_adam(network()), batches(6, 5, 2, 6))


def test_accumulating_over_several_buckets_on_two_types_of_device():
    def accumulate(model, opt, seen, batch):
        seen.append(0)
        last = len(seen) % 2 == 0
        with contextlib.nullcontext() if last else om.replica_context().no_sync():
            loss = loss_of(model, batch) + model.wide.square().sum().float()
            loss.backward()
        if last:
            opt.step()
            opt.zero_grad(set_to_none=False)
        return loss.detach()

    model = network()
    model.wide = nn.Parameter(torch.ones(2, dtype=torch.float64))
    model.unused = nn.Parameter(torch.ones(2))
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1), [])
    check(om.MirroredStrategy([xla(0), W1]), accumulate, objects, batches(5, 5, 5, 5))


@pytest.mark.parametrize(
    ("table", "exact", "graphs"),
    # Each collective cuts the graph: the gradients', the weights', and two for the batch norm.
    [([[2]], True, 1), ([[2], [6]], False, 2), ([[2], [6]], True, 5)],
    ids=["one", "two", "two exact"],
)
def test_a_repeated_step_compiles_nothing_more_and_a_shorter_batch_once(table, exact, graphs):
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.1), nn.Linear(7, 3))
    strategy = assigned(table, exact=exact)
    handles, seen = strategy.replicate(*with_adam(model)), []
    for batch in strategy.distribute(batches(*[8] * 6, 7)):
        strategy.reduce(strategy.run(scheduled, *handles, batch))
        seen.append([(compiles(task), executions(task)) for task in range(len(table))])
    for counts in zip(*seen, strict=True):
        compiled, executed = zip(*counts, strict=True)
        assert compiled[1] == compiled[5] and executed[5] - executed[1] == 4 * graphs
        if graphs <= 2:  # Otherwise the first step is tried, and so are uneven shares.
            assert compiled[0] == compiled[1]
            assert compiled[6] <= compiled[5] + 1 and executed[6] - executed[5] == graphs
    assert_in_step(strategy, handles[0])
    assert om.fetch(handles[0])[1].num_batches_tracked == 7


@pytest.mark.parametrize(
    ("table", "exact", "graphs"),
    [([[3]], True, 1), ([[3], [7]], False, 4), ([[3], [7]], True, 7)],
    ids=["one", "two", "two exact"],
)
def test_steps_per_run_steps_are_one_call_and_are_cut_only_at_collectives(
    xla_cluster, no_notices, table, exact, graphs
):
    def counts():
        return calls(xla_cluster), compiles(), executions()

    strategy, objects, data = (
        assigned(table, steps_per_run=3, exact=exact),
        with_adam(network()),
        batches(*[4] * 9),
    )
    handles, results, seen = strategy.replicate(*objects), [], []
    for number, batch in enumerate(strategy.distribute(data), 1):
        results.append(strategy.run(scheduled, *handles, batch))
        if number % 3 == 0:
            om.async_wait()
            seen.append(counts())
    probes = 2
    assert [b - a for a, b in zip(seen[0], seen[2], strict=True)] == [2 + 2 * probes, 0, 2 * graphs]
    losses = [scheduled(*objects, batch) for batch in data]
    assert_same_model(om.fetch(handles[0]), objects[0])
    torch.testing.assert_close([strategy.reduce(r, "mean") for r in results], losses, **CLOSE)


def test_a_notice_to_a_replica_does_not_cut_its_graph(xla_cluster, tmp_path):
    def paused(folder):
        x = torch.ones(3) + 1
        (folder / "begun").touch()
        eventually((folder / "go").exists)
        return x * 2

    strategy, graphs = assigned([[0]]), executions()
    result, before = strategy.run(paused, tmp_path), calls(xla_cluster)
    try:
        eventually((tmp_path / "begun").exists)
        strategy._controller._calls.fail_extra_collectives()
        eventually(lambda: calls(xla_cluster) > before)
    finally:
        (tmp_path / "go").touch()
    assert strategy.reduce(result).tolist() == [4, 4, 4]
    assert executions() - graphs == 1


@pytest.mark.parametrize("table", [[[0]], [[0], [4]]], ids=["one", "two"])
def test_a_step_that_raises_among_others_is_undone_alone(table):
    def fragile(model, opt, batch, fails):
        loss = step(model, opt, batch)
        if fails:
            raise KeyError("bad step")
        return loss

    strategy, model, data = assigned(table, steps_per_run=3), network(), batches(4, 4, 4)
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1))
    handles = strategy.replicate(*objects)
    for number, batch in enumerate(strategy.distribute(data)):
        strategy.run(fragile, *handles, batch, number == 1)
    with pytest.raises(KeyError, match="bad step"):
        strategy.barrier()
    assert_same_model(om.fetch(handles[0]), train_here(step, objects, data[:1])[0][0])


def test_variables_are_only_on_first_cores_and_aggregate():
    strategy = assigned([[2, 0], [1, 3]])
    v = strategy.variable([1.0, 2.0], aggregation="sum")
    strategy.run(lambda: v.assign_add([1.0, om.replica_context().replica_id]).shape)
    v.assign_sub([1.0, 1.0])
    assert [om.device_of(part) for part in v.components] == [xla(2), xla(1)]
    assert [om.fetch(part).tolist() for part in v.components] == [[2, 2]] * 2


@pytest.mark.parametrize("table", [[[0, 1], [6, 7]], [[0, 5]]], ids=["near", "far"])
def test_a_step_places_ops_on_its_logical_cores(table):
    def split_step(model, opt, batch):
        context, (x, y) = om.replica_context(), batch
        opt.zero_grad()
        hidden = model[:2](x)
        with context.logical_device(1):
            out, made = model[2](hidden), torch.ones(1)
            with context.logical_device(0):
                back = out + 1
        loss = nn.functional.cross_entropy(out, y)
        loss.backward()
        opt.step()
        return [om.device_of(t) for t in (x, model[2].weight, out, made, back, loss)]

    strategy, model, data = assigned(table), network(), batches(5, 5)
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1))
    handles = strategy.replicate(*objects)
    for batch in strategy.distribute(data):
        places = strategy.run(split_step, *handles, batch)
    cores = [[xla(index % 4, index // 4) for index in row] for row in table]
    assert places.values == [[row[i] for i in (0, 0, 1, 1, 0, 0)] for row in cores]
    assert_same_model(om.fetch(handles[0]), train_here(step, objects, data)[0][0])
    with pytest.raises(ValueError, match="no logical device 2"):
        strategy.reduce(strategy.run(lambda: om.replica_context().logical_device(2)))


def test_parameters_may_live_on_a_second_core():
    def move(model):
        with om.replica_context().logical_device(1):
            model[2].to(om.current_device())

    strategy, model, data = assigned([[0, 1], [6, 7]]), network(), batches(5, 5)
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1))
    handles = strategy.replicate(*objects)
    strategy.run(move, handles[0])
    for batch in strategy.distribute(data):
        strategy.run(step, *handles, batch)
    places = strategy.run(lambda m: om.device_of(m[2].weight), handles[0])
    assert places.values == [xla(1), xla(3, task=1)]
    assert_same_model(om.fetch(handles[0]), train_here(step, objects, data)[0][0])


@pytest.mark.parametrize("to_device", [True, False])
def test_each_host_makes_its_input_once_on_its_cpu(to_device):
    def pipeline(ctx):
        assert str(om.current_device()) == "cpu"
        return torch.arange(4).view(4, 1) + 10 * ctx.input_pipeline_id

    strategy = assigned([[0, 1], [2, 3], [4, 5], [6, 7]], steps_per_run=2)
    steps = list(strategy.distribute_from_function(pipeline, prefetch_to_device=to_device))
    places = strategy.devices if to_device else [full(W0), full(W0), full(W1), full(W1)]
    assert [om.device_of(value) for value in steps[0].values] == places
    results = [strategy.run(lambda x: (x, str(x.device)), batch) for batch in steps]
    assert [strategy.gather(r[0]).tolist() for r in results] == [[0, 1, 10, 11], [2, 3, 12, 13]]
    assert results[0][1].values == ["xla:0", "xla:2"] * 2


def test_a_checkpoint_moves_between_xla_and_cpus_and_dropout_resumes_equal(tmp_path):
    def start(strategy):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        return dict(zip("mos", strategy.replicate(*with_adam(model)), strict=True))

    def train(state):
        for batch in strategy.distribute(batches(4, 4)):
            strategy.run(scheduled, *state.values(), batch)
        return om.fetch(state["m"])

    strategy = assigned([[0], [4]])
    state = start(strategy)
    saved = train(state)
    om.save(tmp_path / "xla", state)
    expected = train(state)
    on_cpus = om.restore(tmp_path / "xla", start(om.MirroredStrategy()))
    oracle.assert_same_model(om.fetch(on_cpus["m"]), saved, rtol=0, atol=0)
    om.save(tmp_path / "cpu", on_cpus)
    assert_same_model(train(om.restore(tmp_path / "cpu", start(strategy))), expected)


def test_training_goes_on_through_a_killed_worker_and_takes_in_its_replacement(
    xla_cluster, tmp_path
):
    model, data = network(), batches(*[8] * 8)
    objects = (model, torch.optim.AdamW(model.parameters(), lr=0.01), [])
    strategy = om.XLAStrategy(steps_per_run=2)
    handles = strategy.replicate(*objects)
    faults = [Fault(W0, tmp_path, "before the reduction", 3)]
    for number, batch in enumerate(strategy.distribute(data)):
        strategy.run(faulty_step, *handles, batch, number, faults)
        faulty_step(*objects, data[number], number)
        if number == 3:
            try:
                strategy.barrier()
                assert faults[0].fired and strategy.devices == [xla(i, task=1) for i in range(4)]
            finally:
                xla_cluster.restart(W0)
            om.wait_for_workers(2)
    trained, _, applied = om.fetch(handles)
    assert (strategy.num_replicas, applied) == (8, list(range(8)))
    assert_in_step(strategy, handles[0])
    assert_same_model(trained, model)
