"""Packed handles and variables, and the parallel device."""

import pytest
import torch
from torch import nn

import opmesh as om
from tests.support import CPU1, HOST, W0, W1, W2, full, split_cpu


def variables(devices, values, **options):
    made = []
    for device, value in zip(devices, values, strict=True):
        with om.device(device):
            made.append(om.Variable(value, **options))
    return made


@pytest.mark.parametrize("run_on_first", [True, False])
def test_each_device_sees_its_own_component(pair, run_on_first):
    packed = om.pack(variables(pair, (1.0, 2.0)))
    assert om.device_of(packed) == "/job:localhost/replica:0/task:0/device:COMPOSITE:0"

    @om.function
    def read_both():
        with om.device(pair[0]):
            a = packed.read_value()
        with om.device(pair[1]):
            b = packed * 1
        return a + b

    with om.device(pair[0] if run_on_first else None):
        total = read_both()
    assert (total.item(), om.device_of(total)) == (3, pair[0] if run_on_first else HOST)
    assert [om.remote_call(lambda v: v.item(), packed, target=device) for device in pair] == [1, 2]
    with om.device(HOST), pytest.raises(om.errors.InvalidArgumentError, match="no component"):
        packed + 1


def test_a_function_waits_for_a_packed_input(cluster):
    gate = om.FIFOQueue(1)
    with om.device(W2):
        om.function(gate.dequeue).submit()
        busy = torch.ones(10, 10)
        for _ in range(20):
            busy = busy @ busy
        packed = om.pack([torch.zeros(2)])

    @om.function
    def add(x):
        with om.device(W2):
            y = x + 1
        return y + 1

    with om.device(W1):
        future = add.submit(packed)
    gate.enqueue(None)
    assert (future.result().tolist(), om.device_of(future.result())) == ([2, 2], full(W1))


def test_bad_components_are_refused(pair):
    a = om.to(torch.ones(2), pair[0])
    for other in (torch.ones(3), torch.ones(2, dtype=torch.int64)):
        with pytest.raises(ValueError, match="dtype and shape"):
            om.pack([a, om.to(other, pair[1])])
    with pytest.raises(ValueError, match="different devices"):
        om.pack([a, a + 1])
    for pack in (om.pack, om.PackedVariable):
        with pytest.raises(ValueError, match="non-empty"):
            pack([])
    with pytest.raises(ValueError, match=r"index 1 .* float"):
        om.PackedVariable([om.Variable(1.0), 2.0])


def test_a_packed_variable_is_assigned_device_by_device(pair):
    parts = variables(pair, (1.0, 2.0), trainable=False)
    packed = om.PackedVariable(parts, name="both")
    assert (packed.shape, packed.dtype, packed.trainable, packed.name) == (
        (),
        torch.float32,
        False,
        "both",
    )
    assert all(a is b for a, b in zip(packed.components, parts, strict=True))
    for device in pair:
        with om.device(device):
            packed.assign(2)
        packed.on_device(device).assign_add(1)

    @om.function
    def update():
        for device, added, taken in zip(pair, (3, -4), (1, 2), strict=True):
            with om.device(device):
                packed.assign_add(added).assign_sub(taken)

    update()
    assert om.fetch(packed) == [5, -3]


@pytest.fixture(params=["logical", "workers"])
def parallel(request, fresh):
    if request.param == "workers":
        request.getfixturevalue("cluster")
        return om.ParallelDevice([W0, W1])
    split_cpu(2)
    device = om.ParallelDevice(["/job:localhost/device:CPU:0", "CPU:1"])
    assert device.components == [HOST, CPU1]
    return device


def values(parallel, x):
    parts = parallel.unpack(x)
    assert [om.device_of(part) for part in parts] == parallel.components
    return [part.tolist() for part in parts]


def test_ops_run_on_every_component(parallel):
    outside = torch.zeros(2)
    with parallel:
        total = torch.tensor(1) + torch.tensor(2)
        assert values(parallel, parallel.pack([torch.tensor(5), torch.tensor(6)])) == [5, 6]
        shifted = outside + parallel.device_ids
        outside[1:] += 1
        with om.device(HOST):
            single = torch.ones(1)
        assert (total.item(), total.shape, outside.tolist()) == (3, (), [0, 1])
        with pytest.raises(om.errors.InvalidArgumentError, match="different values"):
            shifted.tolist()
    assert values(parallel, total) == [3, 3]
    assert values(parallel, parallel.device_ids) == [0, 1]
    assert values(parallel, shifted) == [[0, 0], [1, 1]]
    assert om.device_of(single) == HOST


@pytest.mark.parametrize("streaming", [True, False])
def test_collectives_span_the_components(parallel, streaming):
    x = parallel.pack([-1.5, torch.tensor(3.5)])
    reduce = om.function(lambda t: om.collective.all_reduce(t, 2, 1, 1))
    with om.executor_scope(om.Executor(False, streaming)), parallel:
        results = [om.collective.all_reduce(x, 2, 1, 1), om.all_reduce(x), reduce(x)]
    assert [values(parallel, result) for result in results] == [[2, 2]] * 3


def test_each_component_has_its_own_variables_and_gradients(parallel):
    with parallel:
        v = om.Variable(2.0)
        v.assign_add(parallel.device_ids)
        (v * v).backward()
        layer = nn.Linear(2, 1)
        layer(torch.ones(2) * parallel.device_ids).sum().backward()
    assert values(parallel, v.grad) == [4, 6]
    assert values(parallel, layer.weight.grad) == [[[0, 0]], [[1, 1]]]


def test_a_generator_that_is_made_under_a_parallel_device_draws_alike_on_each(pair):
    both = om.ParallelDevice(pair)
    with both:
        generator = om.Generator(1)
        draws = generator.normal([2]) + generator.split(1)[0].uniform([2])
    generator.reset(1)
    expected = generator.normal([2]) + generator.split(1)[0].uniform([2])
    assert [part.tolist() for part in both.unpack(draws)] == [expected.tolist()] * 2
