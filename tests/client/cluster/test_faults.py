"""Workers and clients that are killed or frozen, and clients that share a cluster."""

import contextlib
import math
import multiprocessing
import os
import select
import signal
import socket
import time

import psutil
import pytest
import torch

import opmesh as om
from tests.coordinator.harness import TOKEN, Stage, environment, gone
from tests.other_client import OtherClient
from tests.outages import (
    check_kill_and_restart,
    check_loss_and_return,
    frozen,
    issue_reduction,
    loss_of,
    reduce_once,
    start_loading,
)
from tests.support import W0, W1, W2, eventually, metric

PROXIES = ("grpc_proxy", "http_proxy", "https_proxy", "all_proxy")


class Cluster:
    """Its workers start before its coordinator, and keep their ports when they restart.

    Every process has proxy variables, which name a listener that must never be dialled.
    """

    def __init__(self, stage):
        self._stage = stage
        self.address = stage.reserved_address()
        self.proxy = stage.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{self.proxy.getsockname()[1]}"
        self._variables = {"no_proxy": "", "no_grpc_proxy": "", **dict.fromkeys(PROXIES, url)}
        self._variables |= {name.upper(): value for name, value in self._variables.items()}
        self._ports = {task: stage.reserved_address() for task in (W0, W1, W2)}
        self.other = stage.own(OtherClient(environment(**self._variables)))
        self.workers = {task: self._start(task) for task in self._ports}
        flags = (f"--listen={self.address}", "--liveness-timeout=4")
        stage.service("coordinator", *flags, **self._variables).wait_ready()
        for worker in self.workers.values():
            worker.wait_ready()

    def metrics_url(self, task):
        return self.workers[task].ready.metrics_url

    def restart(self, task):
        self.workers[task] = self._start(task).wait_ready()

    def _start(self, task):
        flags = (f"--coordinator={self.address}", f"--listen={self._ports[task]}")
        return self._stage.service(
            "worker", *flags, f"--task={task[-1]}", "--metrics-port=0", **self._variables
        )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("faults")) as stage:
        yield Cluster(stage)


@pytest.fixture
def cluster(shared, fresh):
    om.connect(shared.address, token=TOKEN, namespace="ours")
    yield shared
    assert not select.select([shared.proxy], [], [], 0)[0], "somebody dialled the proxy"


def connect(kept, address, options):
    om.reset()
    om.connect(address, **options)


def load_in_forks():
    loader = torch.utils.data.DataLoader(torch.arange(8), batch_size=2, num_workers=1)
    return [sum(loader).tolist() for epoch in range(2)]


def leave_a_fork():
    if not (child := os.fork()):
        time.sleep(180)
        os._exit(0)
    return child


@contextlib.contextmanager
def forked_child(run):
    child = psutil.Process(run(leave_a_fork))
    try:
        yield child
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


def test_a_killed_worker_ends_all_that_waits_for_it_and_comes_back_on_its_port(cluster):
    @contextlib.contextmanager
    def with_a_fork():
        # Unlike a data loader's child, this one does not notice that its parent has died.
        with forked_child(lambda function: om.remote_call(function, target=W1)) as child:
            yield
            eventually(lambda: gone(child))

    check_kill_and_restart(cluster.workers[W1].process.kill, cluster.restart, with_a_fork)


def test_a_reduction_does_not_wait_for_the_new_process_of_a_member_that_was_lost(cluster):
    tensors = [om.to(torch.ones(1), task) for task in (W0, W1)]
    gate = om.remote_call(om.FIFOQueue, 1, target=W0)
    with om.device(W0):
        om.function(lambda: gate.dequeue()).submit()
    late, _ = om.all_reduce(tensors, timeout=math.inf)
    cluster.workers[W1].process.kill()
    eventually(lambda: not om.check_alive(W1))
    cluster.restart(W1)
    om.wait_for_workers(3)
    with om.executor_scope(om.Executor()):
        gate.enqueue(None)
    assert loss_of(late.item) == W1
    with contextlib.suppress(om.errors.UnavailableError):
        om.async_wait()
    assert om.all_reduce([tensors[0], om.to(torch.ones(1), W1)])[0].item() == 2


def test_a_frozen_worker_is_declared_lost_and_fenced_when_it_wakes(cluster, tmp_path):
    check_loss_and_return(W0, frozen(cluster.workers[W0].process.pid), tmp_path)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_forked_data_loader_disturbs_neither_a_client_nor_a_worker(cluster):
    x = om.to(torch.zeros(2, dtype=torch.int64), W0)
    reduce_once([W0, W1])
    for batch in torch.utils.data.DataLoader(torch.arange(8), batch_size=2, num_workers=2):
        x += batch
    assert om.remote_call(load_in_forks, target=W0) == [x.tolist()] * 2
    assert om.to(x, W1).tolist() == [12, 16]
    reduce_once([W0, W1])


def test_a_process_that_a_function_forks_can_be_terminated(cluster):
    def fork_and_terminate():
        forking = multiprocessing.get_context("fork")
        started = forking.Event()
        child = forking.Process(target=lambda: (started.set(), time.sleep(30)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        return child.exitcode

    assert om.remote_call(fork_and_terminate, target=W0) == -signal.SIGTERM


def test_local_workers_share_the_cores(services, fresh):
    om.connect(services.address, token=services.token)
    share = int(os.environ.get("OMP_NUM_THREADS", max(1, os.cpu_count() // 3)))
    assert om.remote_call(lambda: torch.get_num_threads(), target=W0) <= share


def test_clients_share_no_handles_and_no_groups(cluster):
    def handle_ids():
        from opmesh._session.ambient import current_client

        return set(current_client().context.table.tensors)

    def other(kept):
        kept.x = om.to(torch.ones(1), W0)
        reduce_once([W0, W1, W2], group=1)
        return om.remote_call(handle_ids, target=W0)

    cluster.other.run(connect, cluster.address, {})
    mine = om.to(torch.full((1,), 5), W0)
    [first] = issue_reduction([W0], 2, group=1)
    theirs = cluster.other.run(other)
    assert theirs
    assert theirs.isdisjoint(om.remote_call(handle_ids, target=W0))
    cluster.other.run(lambda kept: om.reset())
    [second] = issue_reduction([W1], 2, group=1)
    assert (first.tolist(), second.tolist(), mine.item()) == ([2, 2], [2, 2], 5)


def test_clients_of_one_namespace_reduce_together_but_keep_their_own_handles(cluster):
    cluster.other.run(connect, cluster.address, {"namespace": "ours"})
    cluster.other.begin(lambda kept: issue_reduction([W1], 2, group=2)[0].tolist())
    [result] = issue_reduction([W0], 2, group=2)
    assert result.tolist() == cluster.other.result() == [2, 2]
    cluster.other.run(lambda kept: om.reset())
    assert result.tolist() == [2, 2]
    reduce_once([W0, W1], group=2)


def test_a_killed_clients_memory_is_freed_by_its_lease_and_an_idle_ones_is_not(cluster, tmp_path):
    def spin():
        try:
            (tmp_path / "started").touch()
            while True:
                time.sleep(0.01)
        finally:
            (tmp_path / "cancelled").touch()

    def fill(kept):
        kept.x = om.to(torch.ones(1 << 20), W0)
        kept.y = om.to(kept.x, W1)
        om.async_wait()
        kept.loading = start_loading()
        with om.device(W1):
            kept.call = om.function(spin).submit()

    def held():
        return [metric(cluster, task, "opmesh_handle_bytes") for task in (W0, W1)]

    om.reset()
    om.connect(cluster.address, token=TOKEN, lease=0.5)
    idle = om.to(torch.ones(1), W0)
    cluster.other.run(connect, cluster.address, {"lease": 2})
    cluster.other.run(fill)
    eventually((tmp_path / "started").exists)
    assert min(held()) >= 4 << 20
    with forked_child(lambda function: cluster.other.run(lambda kept: function())):
        killed = time.monotonic()
        cluster.other.close()
        eventually(lambda: held() == [idle.nbytes, 0])
    assert time.monotonic() - killed >= 2
    eventually((tmp_path / "cancelled").exists)
    assert idle.item() == 1
