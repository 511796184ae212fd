"""`strategy.distribute_from_function`."""

import pytest
import torch
from torch.utils.data import DataLoader

import opmesh as om
from tests.client.training.data.test_state import stored
from tests.client.training.oracle import assert_same_model, batches, network, step, train_here
from tests.support import HOST, W0, W1, W2, full


def counting(ctx):
    return DataLoader(range(10)[ctx.input_pipeline_id :: ctx.num_input_pipelines])


def shuffled(ctx):
    return DataLoader(range(24)[ctx.input_pipeline_id :: ctx.num_input_pipelines], 2, shuffle=True)


def seen_by_runs(strategy, data):
    results = [strategy.run(torch.clone, batch) for batch in data]
    return [strategy.gather(result).tolist() for result in results]


@pytest.fixture(params=["one host", "two hosts"])
def two(request):
    if request.param == "one host":
        return request.getfixturevalue("pair")
    request.getfixturevalue("cluster")
    return om.MirroredStrategy([W0, W1])


def test_replicas_take_elements_in_turn_in_every_epoch(two):
    expected = [[i, i + 1] for i in range(0, 10, 2)]
    data = two.distribute_from_function(counting)
    assert seen_by_runs(two, data) == expected
    iterator = iter(data)
    assert list(map(om.device_of, next(iterator).values)) == two.devices
    rest = iter(iterator.get_next_as_optional, None)
    assert [two.gather(batch).tolist() for batch in rest] == expected[1:]
    once = two.distribute_from_function(lambda ctx: iter(counting(ctx)))
    assert seen_by_runs(two, once) == seen_by_runs(two, once) == expected


def test_structures_scalars_and_an_odd_end(pair):
    data = pair.distribute_from_function(
        lambda ctx: [{"x": torch.tensor([i]), "n": ctx.num_replicas} for i in range(3)],
        prefetch_to_device=False,
    )
    first, last = data
    assert [om.device_of(x) for x in first["x"].values] == [HOST, HOST]
    assert [x.tolist() for x in last["x"].values] == [[2], []]
    assert pair.run(lambda x, n: x.add_(n).item(), **first).values == [2, 3]
    assert pair.run(lambda x, n: x.add_(n).item(), **first).values == [2, 3]
    assert [b.values for b in pair.distribute_from_function(lambda _: range(3))] == [
        [0, 1],
        [2, None],
    ]


def test_failures_are_raised_as_their_own_class_in_their_place(pair):
    def failing(ctx):
        yield from torch.ones(2, 1)
        raise KeyError("a bad record")

    with pytest.raises(ZeroDivisionError):
        pair.distribute_from_function(lambda ctx: 1 / 0)
    with pytest.raises(TypeError, match="must return an iterable"):
        pair.distribute_from_function(lambda ctx: None)
    iterator = iter(pair.distribute_from_function(failing))
    next(iterator)
    with pytest.raises(KeyError, match="a bad record"):
        next(iterator)


def test_hosts_that_end_at_different_times_train_exactly(cluster):
    shards = [batches(3, 1, 4), batches(2), []]
    model = network()
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1))
    strategy = om.MirroredStrategy()
    assert strategy.input_workers == [(full(task), [full(task)]) for task in (W0, W1, W2)]
    handles = strategy.replicate(*objects)
    for batch in strategy.distribute_from_function(lambda ctx: shards[ctx.input_pipeline_id]):
        strategy.run(step, *handles, batch)
    joined = tuple(map(torch.cat, zip(shards[0][0], shards[1][0], strict=True)))
    (expected, _), _ = train_here(step, objects, [joined, *shards[0][1:]])
    assert_same_model(om.fetch(handles[0]), expected)


def test_it_resumes_in_mid_epoch_on_any_replicas(cluster):
    strategy = om.MirroredStrategy([W0, W1])
    iterator = iter(strategy.distribute_from_function(shuffled))
    next(iterator), next(iterator)
    state = stored(iterator.state_dict())
    rest = seen_by_runs(strategy, iterator)
    assert len(rest) == 4
    for devices in ([W0, W1], [W2], [W0, W1, W2]):
        other = om.MirroredStrategy(devices)
        data = other.distribute_from_function(shuffled)
        data.load_state_dict(state)
        assert seen_by_runs(other, data) == rest
    assert sorted(row for rows in seen_by_runs(other, data) for row in rows) == list(range(24))


def test_batches_that_do_not_join_say_what_to_do(cluster):
    def ragged(ctx):
        return [torch.ones(2, 1 + ctx.input_pipeline_id)] * 2

    data = om.MirroredStrategy([W0, W1]).distribute_from_function(ragged)
    next(iter(data))
    fewer = om.OneDeviceStrategy(W2)
    restored = fewer.distribute_from_function(ragged)
    restored.load_state_dict(data.state_dict())
    with pytest.raises(om.errors.FailedPreconditionError, match="Pad them to one shape"):
        seen_by_runs(fewer, restored)


def test_it_resumes_between_epochs(pair):
    def seeded(ctx):
        return DataLoader(range(8), 2, shuffle=True, generator=torch.Generator().manual_seed(0))

    data = pair.distribute_from_function(seeded)
    first = seen_by_runs(pair, data)
    restored = pair.distribute_from_function(seeded)
    restored.load_state_dict(stored(data.state_dict()))
    assert seen_by_runs(pair, restored) == seen_by_runs(pair, data) != first
