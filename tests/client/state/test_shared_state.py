"""Variables, queues, objects and random state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import opmesh as om
from tests.support import CPU1, HOST, W0, W1, W2, eventually, metric, split_cpu


def test_functions_on_any_worker_share_variables_on_a_server(cluster):
    with om.device(W2):
        a, b = om.Variable(0), om.Variable(10, name="b")

    @om.function
    def step():
        a.assign_add(1)
        b.assign_sub(2)
        return a + b

    with om.device(W0):
        assert step().item() == 9
    with om.device(W1):
        assert step().item() == 8
    assert (om.fetch(a), b.read_value().item(), b.name, b.trainable) == (2, 6, "b", True)


@pytest.mark.parametrize("where", ["functions", "client", "threads in functions"])
def test_assignments_are_atomic(pair, where):
    with om.device(pair[0]):
        total = om.Variable(torch.zeros(3000))

    def hundred(_=None):
        for _ in range(100):
            total.assign_add(1)

    def four_threads():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(hundred, range(4)))

    with ThreadPoolExecutor(8) as pool:
        if where == "client":
            list(pool.map(hundred, range(8)))
        else:
            body, devices = (hundred, pair * 4) if where == "functions" else (four_threads, pair)
            list(pool.map(lambda device: om.remote_call(body, target=device), devices))
    assert om.fetch(total).unique().tolist() == [800]


def test_a_variable_is_a_copy_with_a_fixed_shape_and_dtype(pair):
    start = om.to(torch.tensor([1, 2]), pair[0])
    with om.device(pair[0]):
        v = om.Variable(start)
    before = v.read_value()
    v.assign([5, 6])
    assert (start.tolist(), before.tolist(), v.tolist()) == ([1, 2], [1, 2], [5, 6])
    for wrong in ([1, 2, 3], 0.5):
        with pytest.raises(om.errors.InvalidArgumentError):
            v.assign_add(wrong)


def test_a_running_function_does_not_hold_up_its_variables(pair):
    flag = om.Variable(0)

    @om.function
    def handshake():
        flag.assign(1)
        while flag.item() != 2:
            pass

    with om.device(pair[0]):
        future = handshake.submit()
    eventually(lambda: flag.item() == 1)
    flag.assign(2)
    future.result()


def test_a_queue_blocks_when_full_and_when_empty(pair):
    with om.device(pair[0]):
        queue = om.FIFOQueue(2)

    @om.function
    def produce():
        value = torch.zeros(1)
        for number in range(4):
            queue.enqueue({"number": number, "value": value.add_(1)})

    with om.device(pair[0]):
        producer = produce.submit()
    eventually(lambda: queue.size() == 2)
    assert not producer.done()
    elements = [queue.dequeue(), om.remote_call(queue.dequeue, target=pair[1])]
    producer.result()
    elements += [queue.dequeue(), queue.dequeue()]
    assert [(e["number"], e["value"].item()) for e in elements] == [(n, n + 1) for n in range(4)]
    assert om.device_of(elements[0]["value"]) == pair[0]
    with ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(queue.dequeue)
        assert queue.size() == 0
        assert not consumer.done()
        om.remote_call(queue.enqueue, "last", target=pair[1])
        assert consumer.result() == "last"


def test_a_closed_queue_drains_and_then_says_so(pair):
    queue = om.FIFOQueue(1)
    queue.enqueue(om.to(torch.ones(1), pair[0]))
    with om.device(pair[1]):
        blocked = om.function(queue.enqueue).submit(2)
    queue.close()
    with pytest.raises(om.errors.FailedPreconditionError, match="closed"):
        blocked.result()
    assert type(queue.dequeue()) is torch.Tensor
    with pytest.raises(om.errors.OutOfRangeError):
        queue.dequeue()


class Counter:
    def __init__(self, farewell=None):
        self.lock, self.count, self.farewell = threading.Lock(), 0, farewell

    def __del__(self):
        if self.farewell:
            self.farewell.touch()

    def bump(self):
        assert self.lock.acquire(blocking=False), "two calls at once"
        seen = self.count
        torch.ones(200, 200).sum()
        self.count = seen + 1
        self.lock.release()
        return self.count


def test_an_object_keeps_its_state_takes_one_call_at_a_time_and_is_freed(pair, tmp_path):
    ref = om.create(Counter, tmp_path / "freed", device=pair[0])
    bump = om.function(Counter.bump)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(bump, [ref] * 40)) == list(range(1, 41))
    holder = om.remote_call(lambda r: om.place([r], pair[1]), ref, target=pair[1])
    assert om.device_of(ref) == pair[0]
    del ref
    om.async_wait()
    with om.device(HOST):
        assert om.function(lambda held: bump(held[0]))(holder) == 41
    assert not (tmp_path / "freed").exists()
    del holder
    eventually((tmp_path / "freed").exists)


def test_a_placed_object_is_a_copy_and_so_is_a_fetched_one(pair):
    model = nn.Linear(2, 1)
    ref = om.place(model, pair[0])
    om.function(lambda m: m.weight.data.fill_(3))(ref)
    fetched = om.fetch(ref)
    assert (type(fetched.weight), fetched.weight.tolist()) == (nn.Parameter, [[3, 3]])
    assert model.weight.tolist() != [[3, 3]]


def test_a_handle_that_a_body_stores_outlives_its_callers(cluster):
    box = om.place([], W1)
    om.function(list.append)(box, om.to(torch.full((4,), 7.0), W0))
    om.async_wait()
    assert om.function(lambda items: items[0].sum().item())(box) == 28
    del box
    eventually(lambda: not any(metric(cluster, task, "opmesh_handles") for task in (W0, W1)))


def draws(devices):
    def sample():
        dropped = torch.native_dropout(torch.ones(40), 0.5, True)[0]
        return torch.cat([torch.randn(3), torch.empty(3).uniform_(), torch.randperm(9), dropped])

    values = []
    for device in devices:
        with om.device(device):
            values += [sample(), om.function(sample)()]
    return [tuple(value.tolist()) for value in values]


def test_one_seed_gives_each_device_its_own_repeatable_stream(services, fresh):
    runs = []
    for seed in (1, 1, 2):
        split_cpu(2)
        om.connect(services.address, token=services.token)
        om.manual_seed(seed)
        runs.append(draws([HOST, CPU1, W0, W1]))
        om.manual_seed(seed)
        assert draws([HOST, CPU1, W0, W1]) == runs[-1]
        om.reset()
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 16


def test_an_explicit_torch_generator_gives_its_local_draws(pair):
    with om.device(pair[0]):
        x = torch.randn(3, generator=torch.Generator().manual_seed(1))
        y = torch.empty(3).normal_(generator=torch.Generator().manual_seed(1))
    assert om.device_of(x) == om.device_of(y) == pair[0]
    assert (
        x.tolist()
        == y.tolist()
        == torch.randn(3, generator=torch.Generator().manual_seed(1)).tolist()
    )


def test_a_generator_repeats_is_shared_with_functions_and_splits(pair):
    with om.device(pair[0]):
        generator = om.Generator(5)
    first = generator.normal((2, 3)).tolist()
    saved = om.fetch(generator.state)
    second, third = generator.uniform([4]).tolist(), generator.uniform([4]).tolist()
    assert second != third
    assert all(0 <= value < 1 for value in second)
    generator.state = saved
    assert om.remote_call(generator.uniform, [4], target=pair[1]).tolist() == second
    assert generator.uniform([4]).tolist() == third
    generator.reset(5)
    assert generator.normal((2, 3)).tolist() == om.Generator(5).normal((2, 3)).tolist() == first
    family = [generator, *generator.split(3), *generator.split(2)]
    assert {om.device_of(member) for member in family} == {pair[0]}
    assert len({tuple(member.normal(4).tolist()) for member in family}) == 6
