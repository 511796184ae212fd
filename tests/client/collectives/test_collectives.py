import contextlib
import math
import time

import pytest
import torch

import opmesh as om
from tests.client.collectives.collecting import ONES, failure_of, issue, issue_all, works
from tests.support import W0, W1, W2, full, metric, needs_checked_kernels, skip_on

pytestmark = pytest.mark.any_device


def test_one_thread_issues_every_members_call_in_overlapping_groups(devices):
    small = issue_all(devices[:2], [ONES] * 2, group=1, instance=1)
    large = issue_all(devices, [2 * ONES] * 3, group=2, instance=1)
    assert [result.tolist() for result in small] == [[2, 2, 2, 2]] * 2
    assert [result.tolist() for result in large] == [[6, 6, 6, 6]] * 3
    assert [om.device_of(result) for result in large] == devices


def test_an_instance_key_can_be_used_again(devices):
    totals = []
    for device, values in zip(devices, [(1, 2), (10, 20)], strict=False):
        with om.device(device):
            first, second = (om.collective.all_reduce([value], 2, 1, 1) for value in values)
            totals.append(first + second)
    assert [total.item() for total in totals] == [33, 33]


def test_each_reduction_may_have_a_fresh_group_key(devices):
    results = [issue_all(devices[1:], [ONES * key] * 2, group=key) for key in range(50)]
    assert [[r[0].item() for r in pair] for pair in results] == [[2 * n] * 2 for n in range(50)]


def test_members_that_differ_on_the_size_both_fail(devices):
    for result in [issue(devices[0], ONES, 2), issue(devices[2], ONES, 3)]:
        assert "but that group has size" in failure_of(result, om.errors.InternalError).message
    assert works(devices, group=2)


def test_a_member_too_many_is_refused(devices):
    assert works(devices[:2])
    error = failure_of(issue(devices[2], ONES, 2), om.errors.InternalError)
    assert "already full" in error.message
    assert works(devices[:2])


def test_members_that_differ_on_the_instance_all_hear_who_said_what(devices):
    for value, op, words in [
        (ONES, "max", "op=max"),
        (ONES.int(), "sum", "dtype=int32"),
        (torch.ones(400), "sum", "shape=[400]"),
    ]:
        results = [issue(device, ONES, 3) for device in devices[:2]]
        for result in [*results, issue(devices[2], value, 3, op=op)]:
            message = failure_of(result, om.errors.InvalidArgumentError).message
            assert f"{devices[0]} and {devices[1]} said all_reduce(op=sum, dtype=float32" in message
            assert words in message.partition(f"{devices[2]} said")[2]
    assert works(devices)


def test_ops_and_dtypes_equal_pytorch_and_leave_the_inputs_alone(devices):
    torch.manual_seed(0)
    for dtype in (torch.int16, torch.int64, torch.bfloat16, torch.float, torch.cdouble):
        values = [(torch.randn(3, 5) * 8).to(dtype).T for _ in devices]
        inputs = [om.to(value, device) for value, device in zip(values, devices, strict=True)]
        stacked = torch.stack(values).to(torch.cdouble if dtype.is_complex else torch.double)
        for op in ("sum", "mean", "prod", *(() if dtype.is_complex else ("min", "max"))):
            expected = getattr(stacked, {"min": "amin", "max": "amax"}.get(op, op))(0)
            results = om.fetch(om.all_reduce(inputs, op=op))
            torch.testing.assert_close(results[0], expected.to(dtype))
            assert all(torch.equal(result, results[0]) for result in results)
        assert all(map(torch.equal, om.fetch(inputs), values))


def test_picked_keys_never_meet_the_users_or_each_other(devices):
    assert works(devices)
    parts = [om.to(ONES * 10**rank, device) for rank, device in enumerate(devices)]
    sums = [om.all_reduce(some) for some in (parts, parts[::-1], parts[1:], parts[:1])]
    assert [[r[0].item() for r in results] for results in sums] == [
        [111] * 3,
        [111] * 3,
        [110] * 2,
        [1],
    ]
    assert [om.device_of(result) for result in sums[1]] == devices[::-1]


def test_inside_a_function_it_waits_and_returns_a_plain_tensor(devices):
    @om.function
    def member(rank):
        total = om.collective.all_reduce(torch.full((2,), float(rank)), 3, 1, 1, op="mean")
        return type(total) is torch.Tensor, total.tolist()

    futures = []
    for rank, device in enumerate(devices):
        with om.device(device):
            futures.append(member.submit(rank))
    assert [future.result() for future in futures] == [(True, [1, 1])] * 3


def test_a_function_may_issue_the_calls_of_other_devices(devices):
    def both():
        results = []
        for device in devices[:2]:
            with om.device(device):
                results.append(om.collective.all_reduce(torch.ones(2), 2, 1, 1))
        return [result.tolist() for result in results]

    assert om.remote_call(both, target=devices[2]) == [[2, 2]] * 2


def test_with_streaming_off_a_member_finishes_at_its_call(devices):
    queued = issue(devices[0], ONES, 2)
    with om.executor_scope(om.Executor(enable_streaming_enqueue=False)):
        assert issue(devices[2], ONES, 2).tolist() == queued.tolist() == [2] * 4


def test_a_timeout_names_who_was_absent_and_breaks_only_that_group(devices):
    pair = devices[1:]
    assert works(pair)
    started = time.monotonic()
    first = failure_of(issue(pair[1], ONES, 2, timeout=0.3), om.errors.DeadlineExceededError)
    assert time.monotonic() - started >= 0.3
    second = failure_of(issue(pair[0], ONES, 2, timeout=math.inf), om.errors.DeadlineExceededError)
    for error in (first, second):
        assert "Collective has timed out during execution" in error.message
        assert f"waited 0.3 s for {pair[0]}" in error.message
    assert works(pair, group=2)


def test_a_group_that_never_forms_says_so(devices):
    error = failure_of(issue(devices[2], ONES, 2, timeout=0.1), om.errors.DeadlineExceededError)
    assert "waiting for other workers" in error.message


@needs_checked_kernels
def test_a_poisoned_input_fails_every_member(devices):
    def inputs():
        parts = [om.to(torch.tensor([3]), device) for device in devices]
        with om.device(devices[2]):
            return [*parts[:2], parts[2] // torch.tensor([0])]

    for reduce in (om.all_reduce, lambda values: issue_all(devices, values)):
        for result in reduce(inputs()):
            assert "division by zero" in failure_of(result, om.errors.InvalidArgumentError).message
        om.async_wait()
    assert works(devices)


def test_cancelling_a_member_that_waits_alone_leaves_its_keys_free(devices):
    @om.function
    def twice():
        for instance in (1, 2):
            om.collective.all_reduce(9 * torch.ones(4), 2, 1, instance)

    pair = [devices[0], devices[2]]
    with om.device(pair[1]):
        future = twice.submit()
    assert issue(pair[0], ONES, 2, instance=1).tolist() == [10] * 4
    future.cancel()
    with pytest.raises(om.errors.CancelledError):
        future.result()
    assert works(pair, instance=2)


@pytest.mark.slow
def test_a_killed_member_is_named_and_the_rest_go_on(fresh):
    with om.local_cluster(workers=3) as cluster:
        devices = [full(W0), full(W1), full(W2)]
        assert works(devices)
        parts = [om.to(ONES, device) for device in devices]
        assert om.all_reduce(parts)[0].tolist() == [3] * 4
        assert metric(cluster, W0, "opmesh_collective_duration_seconds_count") == 2

        waiting = [issue(device, ONES, 3, timeout=math.inf) for device in devices[:2]]
        cluster.kill(W2)
        for result in waiting:
            error = failure_of(result, om.errors.UnavailableError)
            assert error.task == W2
        assert works(devices[:2], group=2)

        with pytest.raises(om.errors.UnavailableError):
            om.fetch(om.all_reduce(parts, timeout=math.inf))
        with contextlib.suppress(om.errors.UnavailableError):
            om.async_wait()
        cluster.restart(W2)
        parts[2] = om.to(ONES, W2)
        assert [result.tolist() for result in om.all_reduce(parts)] == [[3] * 4] * 3

        assert failure_of(issue(devices[0], ONES, 3), om.errors.UnavailableError).task == W2
        om.collective.reset()
        assert works(devices)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "each"), [(3, 6), pytest.param(10, 2, marks=pytest.mark.long)])
def test_a_large_group_reduces_and_names_a_killed_member(fresh, workers, each):
    """Of so many members, most are not told who the others are. Ten processes have a tree."""
    with om.local_cluster(workers=workers, devices=f"cpu:{each}") as cluster:
        tasks = [f"/job:worker/task:{index}" for index in range(workers)]
        devices = [f"{task}/device:CPU:{index}" for task in tasks for index in range(each)]
        assert works(devices) and works(devices)
        parts = [om.to(ONES * rank, device) for rank, device in enumerate(devices)]
        totals = om.fetch(om.all_reduce(parts))
        assert [total.tolist() for total in totals] == [[sum(range(len(parts)))] * 4] * len(parts)

        issue(devices[-1], ONES, 2, group=2, timeout=math.inf)  # This keeps it from the rest.
        pending = [om.all_reduce(some, timeout=math.inf) for some in (parts, parts[1:])]
        cluster.kill(tasks[-1])
        for results in pending:
            for result in results[:-each]:
                assert failure_of(result, om.errors.UnavailableError).task == tasks[-1]
        with contextlib.suppress(om.errors.UnavailableError):
            om.async_wait()
        assert om.all_reduce(parts[:-each], "max")[0].tolist() == [len(parts) - each - 1] * 4


def test_every_kind_follows_device_order_and_not_arrival(devices):
    values = [torch.arange(6.0).view(3, 2) + 10 * rank for rank in range(3)]

    def results(kind, **options):
        return om.fetch(issue_all(devices[::-1], values[::-1], kind=kind, **options)[::-1])

    same = torch.testing.assert_close
    same(results("all_gather"), [torch.cat(values)] * 3)
    same(results("reduce_scatter", op="mean"), list(values[1].chunk(3)))
    same(results("all_to_all"), list(torch.stack(values, dim=1)))
    sent = [
        issue(device, value, 3, kind="broadcast", is_source=value is values[1])
        for device, value in zip(devices, values, strict=True)
    ]
    same(om.fetch(sent), [values[1]] * 3)


def test_sizes_and_keys_may_be_tensors_and_a_group_of_one_returns_its_input(devices):
    size, key = om.to(torch.tensor(1), devices[1]), torch.tensor(7, dtype=torch.int32)
    for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        assert issue(devices[2], [1.0, 2.0], size, key, key, kind=kind).tolist() == [1, 2]
    assert issue(devices[2], [3], 1, kind="broadcast", is_source=True).tolist() == [3]


def test_members_that_differ_in_kind_or_on_the_source_all_fail(devices):
    for result in [issue(devices[0], ONES, 2), issue(devices[2], ONES, 2, kind="all_gather")]:
        message = failure_of(result, om.errors.InvalidArgumentError).message
        assert f"{devices[2]} said all_gather(dtype=float32, shape=[4])" in message
    for is_source in (False, True):
        for result in issue_all(devices[::2], [ONES] * 2, kind="broadcast", is_source=is_source):
            assert "exactly one source" in str(failure_of(result, om.errors.InvalidArgumentError))
    assert works(devices[::2])


def test_what_the_caller_can_see_is_raised_at_the_call_and_harms_no_group(devices):
    assert works(devices)
    for size, options, words in [
        (0, {}, "at least 1"),
        (3, {"kind": "reduce_scatter"}, "divisible by the group size 3"),
        (3, {"kind": "all_to_all"}, "divisible by the group size 3"),
        (1, {"kind": "broadcast", "is_source": False}, "no source"),
        (3, {"op": "median"}, "op must be one of"),
    ]:
        with pytest.raises(om.errors.InvalidArgumentError, match=words):
            issue(devices[0], ONES, size, **options)
    failure_of(issue(devices[0], ONES, 1), om.errors.InternalError)
    assert works(devices)


def test_a_parallel_device_takes_every_members_part(devices):
    with om.ParallelDevice(devices) as parallel:
        ids = parallel.device_ids
        gathered = om.collective.all_gather(ids, 3, 1, 1)
        sent = om.collective.broadcast(ids, 3, 1, 1, is_source=ids == 2)
    assert [part.tolist() for part in parallel.unpack(gathered)] == [[0, 1, 2]] * 3
    assert [part.item() for part in parallel.unpack(sent)] == [2] * 3


def test_assign_group_finds_the_row():
    assign = om.collective.assign_group
    assert assign([[0, 1], [2, 3]], 2, base_key=10) == (2, 11)
    assert assign(torch.tensor([[0, 2, 4], [1, 3, 5]]), torch.tensor(4)) == (3, 1)
    for table, words in [([[0, 1]], "is not in"), ([[2], [2]], "2 times"), ([0, 2], "rows")]:
        with pytest.raises(om.errors.InvalidArgumentError, match=words):
            assign(table, 2)


@skip_on("GPU", "GPUs do use NCCL")
def test_the_nccl_hint_on_cpus_warns_once_and_works(devices):
    with pytest.warns(RuntimeWarning, match="nccl") as caught:
        assert works(devices, implementation="nccl")
        assert works(devices, implementation="nccl")
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["collecting.py"]


def test_a_token_starts_collectives_in_issue_order_across_executors(devices):
    slow, other = devices[2], devices[0]
    token = om.collective.OrderingToken()
    with om.device(slow):
        gate = om.FIFOQueue(1)
    executors = [om.Executor(), om.Executor()]
    with om.executor_scope(executors[0]), om.device(slow):
        om.function(lambda: gate.dequeue()).submit()
        first = issue(slow, [1], 2, ordering_token=token)
    with om.executor_scope(executors[1]):
        second = issue(slow, [2], 2, ordering_token=token)
    partners = [issue(other, [value], 2) for value in (10, 20)]
    with om.executor_scope(om.Executor()):
        assert works(devices, group=2)  # Time enough for the second to overtake, if it could.
        gate.enqueue(torch.ones(()))
    assert [t.item() for t in (first, second, *partners)] == [11, 22, 11, 22]


def test_members_may_issue_different_instances_in_different_orders(devices):
    token, results = om.collective.OrderingToken(), {}
    keys = [(1, 1), (1, 2), (2, 1)]
    for device, order in zip(devices[1:], (keys, keys[::-1]), strict=True):
        for group, instance in order:
            with om.executor_scope(om.Executor()):
                value = [10 * group + instance]
                results[device, value[0]] = issue(
                    device, value, 2, group, instance, ordering_token=token
                )
    assert all(total.item() == 2 * value for (_, value), total in results.items())


@needs_checked_kernels
def test_a_collective_that_is_skipped_gives_up_its_turn(devices):
    token = om.collective.OrderingToken()
    with om.device(devices[1]):
        bad = torch.tensor([1]) // torch.tensor([0])
    for result in issue_all(devices[1:], [bad, torch.tensor([1])], ordering_token=token):
        failure_of(result, om.errors.InvalidArgumentError)
    om.async_wait()
    assert works(devices[1:], ordering_token=token)
