"""When ops run, and when their errors are raised."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmesh as om
from tests.support import HOST, W0, W1, eventually, full, needs_checked_kernels

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("cluster")]

MODES = [(a, s) for a in (False, True) for s in (False, True)]


def divide(a, b):
    with om.device(W0):
        return torch.tensor(a) // torch.tensor(b)


@needs_checked_kernels
def test_with_streaming_off_an_op_raises_at_its_call_and_nothing_lingers():
    executor = om.Executor(enable_streaming_enqueue=False)
    with om.executor_scope(executor):
        with pytest.raises(om.errors.InvalidArgumentError, match="division by zero") as raised:
            divide(3, 0)
        assert divide(4, 2).add_(1).item() == 3
    executor.wait()
    om.async_wait()
    assert "floor_divide" in raised.value.message
    assert full(W0) in raised.value.message
    assert "Traceback" in str(raised.value.__cause__)


@pytest.mark.parametrize(("enable_async", "streaming"), MODES)
@pytest.mark.parametrize("rows", [2, 2000])
def test_a_bad_shape_raises_at_its_call_under_every_executor(enable_async, streaming, rows):
    executor = om.Executor(enable_async, streaming)
    with om.executor_scope(executor), om.device(W0):
        a, b = torch.ones(rows, 3), torch.ones(2, rows)
        with pytest.raises(om.errors.InvalidArgumentError, match="aten::mm"):
            a @ b
    executor.wait()


@needs_checked_kernels
def test_a_reported_failure_is_not_raised_again_through_another_worker():
    p = om.to(torch.zeros(1), W0)
    read = om.function(lambda t: t.item())
    for _ in range(50):
        divide(3, 0)
        p.add_(1)
        with pytest.raises(om.errors.InvalidArgumentError):
            om.async_wait()
        with om.device(W1):
            assert read(p) == 0


@needs_checked_kernels
def test_a_function_that_reads_a_failure_has_not_told_the_user():
    p = om.to(torch.zeros(1), W0)
    with om.device(W1):
        future = om.function(lambda t: t.item()).submit(divide(3, 0))
    eventually(future.done)
    p.add_(1)
    with pytest.raises(om.errors.InvalidArgumentError, match="division by zero"):
        future.result()
    om.async_wait()
    assert p.item() == 0


@needs_checked_kernels
def test_cancelling_a_function_loses_neither_its_links_nor_its_callers_failure(tmp_path):
    def busy(x, flag):
        with om.device(W0):
            x + 1
        flag.touch()
        while True:
            om.to(torch.ones(100_000), HOST)

    kept, bad = om.to(torch.ones(1), W1), divide(3, 0)
    for attempt in range(10):
        flag = tmp_path / str(attempt)
        with om.device(W1):
            future = om.function(busy).submit(bad, flag)
        eventually(flag.exists)
        assert future.cancel()
    assert kept.item() == 1
    with pytest.raises(om.errors.InvalidArgumentError, match="division by zero"):
        om.async_wait()


def test_an_async_executor_without_streaming_runs_one_item_at_a_time():
    gate, log = om.FIFOQueue(1), om.FIFOQueue(100)

    @om.function
    def work(number):
        log.enqueue(("start", number))
        if number == 0:
            gate.dequeue()
        log.enqueue(("end", number))

    executor = om.Executor(enable_async=True, enable_streaming_enqueue=False)
    with om.executor_scope(executor):
        for number, task in enumerate((W0, W1, HOST, W1, W0)):
            with om.device(task):
                work.submit(number)
                total = torch.ones(1) + number
    assert log.dequeue() == ("start", 0)
    assert om.to(torch.ones(1), W1).item() == 1
    assert log.size() == 0
    gate.enqueue(None)
    executor.wait()
    expected = [(edge, number) for number in range(5) for edge in ("start", "end")]
    assert [log.dequeue() for _ in range(9)] == expected[1:]
    assert total.item() == 5


def test_a_blocked_executor_blocks_no_other_and_hands_over_its_writes():
    gate = om.FIFOQueue(1)
    x, y = om.to(torch.zeros(1), W0), om.to(torch.zeros(1), W0)
    with om.executor_scope(om.Executor()), om.device(W0):
        x += 1
        om.function(gate.dequeue).submit()
        old = x * 1
        y += 5
        view = x[:1]
    assert (x + 1).item() == 2
    x += 100
    total = view + y
    gate.enqueue(None)
    assert (old.item(), total.item()) == (1, 106)


def test_threads_share_tensors_in_the_order_of_their_hand_overs():
    x = om.to(torch.zeros(1), W0)
    with ThreadPoolExecutor(4) as pool:
        for step in range(40):
            pool.submit(lambda: x.mul_(-1).add_(1)).result()
            assert pool.submit(om.to, x, W1).result().item() == (step + 1) % 2
