"""Runs that reach real workers through a tree, as they do in a large cluster."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmesh as om
from opmesh._session.ambient import current_client
from opmesh_runtime.transport import direct
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.reader import SharedReader
from tests.bundles import use_a_chain
from tests.client.training.faults import check_training_through_kills
from tests.client.training.oracle import (
    assert_same_model,
    batches,
    network,
    step,
    train_here,
    with_sgd,
)
from tests.support import W1, eventually


@pytest.fixture(autouse=True)
def chain(monkeypatch):
    use_a_chain(monkeypatch.setattr)


def rank():
    return om.replica_context().replica_id


def test_answers_come_back_in_bundles_and_the_model_is_right(cluster, monkeypatch):
    data, strategy, bundled = batches(*[7, 5, 2, 6] * 3), om.MirroredStrategy(), set()
    receive = Link.receive_bundled
    monkeypatch.setattr(
        Link, "receive_bundled", lambda link, *args: bundled.add(link) or receive(link, *args)
    )
    handles = strategy.replicate(*with_sgd(network()))
    for batch in strategy.distribute(data):
        strategy.run(step, *handles, batch)
    assert_same_model(om.fetch(handles[0]), train_here(step, with_sgd(network()), data)[0][0])
    eventually(lambda: strategy.run(rank).values == [0, 1, 2] and len(bundled) == 2)


def test_output_large_results_and_errors_get_past_the_tree(cluster, capsys):
    def speak():
        print("from", rank())
        return torch.full([(0, 100_000, 2_000_000)[rank()]], rank())

    def fail():
        if rank() == 2:
            raise KeyError("its own")
        return om.replica_context().all_reduce(torch.ones(1))

    strategy = om.MirroredStrategy()
    assert [int(each.sum()) for each in strategy.run(speak).values] == [0, 100_000, 4_000_000]
    assert capsys.readouterr().out.count("from") == 3
    with pytest.raises(KeyError, match="its own"):
        strategy.run(fail).values  # noqa: B018
    assert strategy.run(rank).values == [0, 1, 2]


@pytest.mark.slow
def test_a_lane_does_not_sleep_on_the_clients_socket_while_its_runs_come_in_bundles(cluster):
    def times_listened():
        if not hasattr(SharedReader, "listeners"):
            read, SharedReader.listeners = SharedReader.read_until, []

            def counted(*args):
                SharedReader.listeners.append(threading.get_ident())
                read(*args)

            SharedReader.read_until = counted
        return SharedReader.listeners.count(threading.get_ident())

    def only_the_root_listens():
        counts = [strategy.run(times_listened).values for _ in range(4)]
        return counts[0][0] < counts[-1][0] and counts[0][1:] == counts[-1][1:]

    strategy = om.MirroredStrategy()
    eventually(only_the_root_listens)


@pytest.mark.slow
def test_two_strategies_share_workers_in_opposite_orders(cluster):
    data, names = batches(*[7, 5, 2, 6] * 3), om.MirroredStrategy().devices
    strategies = om.MirroredStrategy(names), om.MirroredStrategy(names[::-1])
    strategies[1]._controller.options.steps_per_run = 3
    models = [strategy.replicate(*with_sgd(network())) for strategy in strategies]

    def train(strategy, handles):
        for batch in strategy.distribute(data):
            strategy.run(step, *handles, batch)
        return om.fetch(handles[0])

    with ThreadPoolExecutor() as pool:
        for model in pool.map(train, strategies, models):
            assert_same_model(model, train_here(step, with_sgd(network()), data)[0][0])
    eventually(lambda: not any(peer.link.bundling.sent for peer in current_client().peers()))


@pytest.mark.slow
def test_a_function_on_a_worker_sends_bundles_of_its_own(cluster):
    def train(names, data):
        use_a_chain()
        strategy = om.MirroredStrategy(names)
        handles = strategy.replicate(*with_sgd(network()))
        for batch in strategy.distribute(data):
            strategy.run(step, *handles, batch)
        return om.fetch(handles[0])

    data, names = batches(7, 5, 2, 6), om.MirroredStrategy().devices
    for devices in (names, names[::2]):
        model = om.fetch(om.remote_call(train, devices, data, target=W1))
        assert_same_model(model, train_here(step, with_sgd(network()), data)[0][0])


@pytest.mark.slow
@pytest.mark.parametrize("sockets", [1.0, 0.5, 0.0], ids=["sockets", "either", "gRPC"])
def test_each_run_is_applied_once_however_the_clients_streams_break(cluster, monkeypatch, sockets):
    chance, connect = random.Random(0), direct.connect

    def connect_sometimes(*args):
        if chance.random() >= sockets:
            raise ConnectionError("There is no socket.")
        return connect(*args)

    monkeypatch.setattr(direct, "connect", connect_sometimes)
    strategy = om.MirroredStrategy()
    log, results = strategy.replicate([]), []
    outboxes = [device.peer.link.outbox for device in strategy._controller.replicas()]
    for number in range(150):
        results.append(strategy.run(lambda log, n: log.append(n) or len(log), log, number))
        writer = chance.choice(outboxes)._writer
        if chance.random() < 0.1 and writer is not None and writer.connection is not None:
            writer.connection.shutdown()
        if chance.random() < 0.2:
            results[-1].values  # noqa: B018
    assert [result.values for result in results] == [[n + 1] * 3 for n in range(150)]
    assert om.fetch(log) == list(range(150))
    eventually(lambda: not any(peer.link.bundling.sent for peer in current_client().peers()))


@pytest.mark.slow
def test_a_stuck_replica_is_named_and_not_those_whose_answers_it_holds(cluster):
    def stuck_at_the_end():
        om.replica_context().all_reduce(torch.ones(1))
        while rank() == 1:
            time.sleep(0.01)

    strategy = om.MirroredStrategy()
    strategy.run(rank).values  # noqa: B018
    strategy._controller._watchdog._timeout = 1
    with pytest.raises(om.errors.DeadlineExceededError, match="Replica 1, on") as raised:
        strategy.run(stuck_at_the_end).values  # noqa: B018
    assert "The replica on" not in str(raised.value)


@pytest.mark.slow
def test_a_frozen_parent_keeps_no_run_from_its_child(cluster, tmp_path):
    def begin():
        (tmp_path / str(rank())).touch()

    strategy = om.MirroredStrategy()
    parent = om.remote_call(os.getpid, target=W1)
    os.kill(parent, signal.SIGSTOP)
    try:
        result = strategy.run(begin)
        eventually((tmp_path / "2").exists)
    finally:
        os.kill(parent, signal.SIGCONT)
    assert result.values == [None] * 3
    eventually(lambda: not any(peer.link.bundling.sent for peer in current_client().peers()))


@pytest.mark.slow
def test_training_is_exact_through_kills_and_a_join(fresh, tmp_path):
    with om.local_cluster(workers=4) as cluster:
        check_training_through_kills(cluster, tmp_path)


@pytest.mark.slow
def test_a_worker_with_several_devices_bundles_all_their_answers(fresh):
    with om.local_cluster(workers=2, devices="cpu:2"):
        data, strategy = batches(*[7, 5, 2, 6] * 3), om.MirroredStrategy()
        handles = strategy.replicate(*with_sgd(network()))
        for batch in strategy.distribute(data):
            strategy.run(step, *handles, batch)
        assert_same_model(om.fetch(handles[0]), train_here(step, with_sgd(network()), data)[0][0])
        assert strategy.run(rank).values == [0, 1, 2, 3]
        eventually(lambda: not any(peer.link.bundling.sent for peer in current_client().peers()))
