from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmesh as om
from opmesh._collectives import reducer as reducer_module
from opmesh.collective import Options, Reducer
from tests.client.collectives.collecting import ONES, failure_of
from tests.counting import lines_run
from tests.support import W0, W1, metric

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("one_executor", [False, True])
def test_threads_that_share_a_reducer_each_get_their_own_sum(devices, one_executor):
    reducer, shared = Reducer(devices), om.Executor()

    def work(thread):
        with om.executor_scope(shared if one_executor else om.Executor()):
            sums = [reducer.reduce([ONES * (thread + step)] * 3) for step in range(3)]
            return [[total[0].item() for total in totals] for totals in sums]

    with ThreadPoolExecutor(8) as pool:
        for thread, sums in enumerate(pool.map(work, range(8))):
            assert sums == [[3 * (thread + step)] * 3 for step in range(3)]


def test_batch_reduce_equals_reducing_one_by_one(devices):
    torch.manual_seed(0)
    forms = [((2, 3), torch.float), ((), torch.int64), ((0,), torch.float), ((50,), torch.float)]
    lists = [
        [(torch.randn(shape) * 9).to(dtype).t() for _ in devices] for shape, dtype in forms * 2
    ]
    for size in (0, 1, 40):
        results = Reducer(devices).batch_reduce(lists, "max", Options(bytes_per_pack=size))
        assert [[om.device_of(t) for t in totals] for totals in results] == [devices] * 8
        expected = [[torch.stack(tensors).amax(0)] * 3 for tensors in lists]
        torch.testing.assert_close(om.fetch(results), expected)
    assert Reducer(devices).batch_reduce([]) == []


def test_batch_reduce_packs_small_tensors_as_the_options_say(cluster):
    reducer = Reducer([W0, W1], options=Options(bytes_per_pack=64))

    def collectives(options):
        before = metric(cluster, W0, "opmesh_collective_duration_seconds_count")
        om.fetch(reducer.batch_reduce([[ONES, ONES]] * 12, options=options))
        return metric(cluster, W0, "opmesh_collective_duration_seconds_count") - before

    assert collectives(None) == collectives(Options(timeout=60)) == 3
    assert collectives(Options(bytes_per_pack=1 << 20)) == 1


def test_reducers_in_several_functions_make_one_group(devices):
    @om.function
    def member(device, value):
        reducer = Reducer([device], group_size=3)
        (first,) = reducer.reduce([value * ONES])
        ((second,), (third,)) = reducer.batch_reduce([[ONES], [[value]]], op="max")
        return type(first) is torch.Tensor, first[0].item(), second[0].item(), third.item()

    futures = []
    for value, device in enumerate(devices, 1):
        with om.device(device):
            futures.append(member.submit(device, value))
    assert [future.result() for future in futures] == [(True, 6, 1, 3)] * 3


def test_a_calls_timeout_overrides_the_reducers(devices):
    reducer = Reducer(devices[2:], group_size=2, options=Options(timeout=600))
    (result,) = reducer.reduce([ONES], options=Options(timeout=0.1))
    assert "waited 0.1 s" in failure_of(result, om.errors.DeadlineExceededError).message


def test_a_reduction_costs_its_caller_in_proportion_to_the_devices(monkeypatch):
    monkeypatch.setattr(reducer_module, "_incarnation", lambda tensor: 1 << 60)

    def cost(count):
        def make():
            specs.extend(reducer_module._private_specs(names, [ONES] * count, "sum", Options()))

        names, specs = [f"/job:worker/task:{n:04}/device:CPU:0" for n in range(count)][::-1], []
        lines = lines_run(make)
        assert all(name in spec.devices for name, spec in zip(names, specs, strict=True))
        assert count > 16 or all(len(spec.devices) == count for spec in specs)
        return lines, sum(spec.ByteSize() for spec in specs)

    for _, small, large in zip(cost(16), cost(160), cost(1600), strict=True):
        assert large < 11 * small


def test_options_merge_field_by_field():
    base = Options("ring", 5, 64)
    assert base.merge(Options()) == base.merge(None) == base
    assert base.merge(Options(timeout=0)) == Options("ring", 0, 64)
    assert base.merge(Options("nccl", bytes_per_pack=8)) == Options("nccl", 5, 8)
    for bad in ({"implementation": "mpi"}, {"timeout": -1}, {"bytes_per_pack": -1}):
        with pytest.raises(ValueError):
            Options(**bad)


def test_a_bad_reducer_or_call_is_refused(pair):
    for size in (3, 1, 0):
        with pytest.raises(ValueError, match="divisible by the number of devices"):
            Reducer(pair, group_size=size)
    with pytest.raises(ValueError, match="must all differ"):
        Reducer([pair[0]] * 2)
    with pytest.raises(ValueError, match="one for each device"):
        Reducer(pair).reduce([ONES])
    with pytest.raises(om.errors.InvalidArgumentError, match="one shape and dtype"):
        Reducer(pair).batch_reduce([[ONES, ONES], [ONES, ONES.int()]])
