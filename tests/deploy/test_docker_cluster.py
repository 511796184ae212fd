"""`om.docker_cluster`, under the same faults as a cluster of processes."""

import contextlib
import io
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch

import opmesh as om
from opmesh._cluster.containers import launcher
from tests.client.cluster.test_relay import RELAYED, divert
from tests.client.training.faults import check_training_through_kills
from tests.deploy.containers import cluster_of, containers_of, inspect, leftovers
from tests.outages import WORKERS, check_kill_and_restart, check_loss_and_return, frozen, loss_of
from tests.support import W0, W1, W2, eventually, metric, metrics_page

ALL_ALIVE = 'opmesh_coordinator_members{state="alive"} 3.0'

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it signals another user's process")


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    return tmp_path_factory.mktemp("mounted")


@pytest.fixture
def folder(mounted, tmp_path):
    """One that the workers can write to."""
    (path := mounted / tmp_path.name).mkdir()
    path.chmod(0o777)
    mounted.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def shared(image, mounted):
    om.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOME_SECRET", "stays here")
        patch.setenv("NCCL_DEBUG", "WARN")
        patch.delenv("OMP_NUM_THREADS", raising=False)
        cluster = om.docker_cluster(3, image=image, mounts=[mounted])
    with cluster:
        name = cluster_of(cluster.address)
        yield cluster
    assert not leftovers(name)
    cluster.kill(W0)
    with pytest.raises(om.errors.FailedPreconditionError, match="closed"):
        cluster.add_worker()


@pytest.fixture
def cluster(shared, fresh):
    """Of its three workers, those that an earlier test killed are started again."""
    om.connect(shared.address, token=shared.token)
    for task in WORKERS:
        if not om.check_alive(task):
            shared.restart(task)
    return shared


def test_containers_are_confined_and_share_the_cores(cluster):
    def look_around():
        shm = os.statvfs("/dev/shm")
        cores = max(1, len(os.sched_getaffinity(0)) // 3)
        return (
            os.getuid() != 0,
            shm.f_blocks * shm.f_frsize,
            torch.get_num_threads() == cores,
            os.environ.get("SOME_SECRET"),
            os.environ.get("NCCL_DEBUG"),
        )

    assert om.remote_call(look_around, target=W0) == (True, 64 << 20, True, None, "WARN")
    name = cluster_of(cluster.address)
    for details in inspect(*containers_of(name)):
        settings = details["NetworkSettings"]
        assert list(settings["Networks"]) == [name]
        published = {port: to for port, to in settings["Ports"].items() if to}
        assert {to["HostIp"] for each in published.values() for to in each} == {"127.0.0.1"}
        assert "7471/tcp" not in published
        assert not details["HostConfig"]["DeviceRequests"]
    for task in ("coordinator", W0):
        command = " ".join(psutil.Process(cluster.pid(task)).cmdline())
        assert cluster.token not in command
        assert "docker-init" not in command


def test_a_killed_worker_ends_all_that_waits_for_it_and_comes_back(cluster):
    check_kill_and_restart(lambda: cluster.kill(W1), cluster.restart)


@needs_root
def test_a_frozen_worker_is_declared_lost_and_fenced_when_it_wakes(cluster, folder):
    check_loss_and_return(W0, frozen(cluster.pid(W0)), folder)


def test_the_coordinator_comes_back_at_its_address_with_its_state(cluster):
    kept = om.to(torch.ones(1), W0)
    before = om.get_server_def()
    filtered = om.update_server_def(om.ServerDef(before.cluster, {W2: ["/job:worker"]}))
    om.async_wait()
    cluster.kill("coordinator")
    cluster.kill("coordinator")
    assert om.to(kept, W1).item() == 1
    cluster.restart("coordinator")
    after = om.get_server_def()
    assert (after.version, after.device_filters) == (filtered.version, filtered.device_filters)
    om.update_server_def(before)
    eventually(lambda: ALL_ALIVE in metrics_page(cluster, "coordinator"))
    assert om.to(kept, W2).item() == 1


def test_a_client_that_reaches_only_published_ports_uses_the_relay(cluster, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        divert(monkeypatch, cluster, f"127.0.0.1:{closed.getsockname()[1]}")
        before, large = metric(cluster, "coordinator", RELAYED), torch.randn(1 << 20)
        total = om.all_reduce([om.to(large, W0), om.to(large, W1)])[1]
        assert torch.equal(om.fetch(total), 2 * large)
        assert metric(cluster, "coordinator", RELAYED) - before >= 3 * large.nbytes
        assert metric(cluster, W1, "opmesh_handle_bytes") >= large.nbytes


def test_what_a_worker_writes_to_its_own_stderr_is_shown(cluster):
    # Not capfd, which loses what another thread writes while it is being read.
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        om.remote_call(os.write, 2, b"from below Python\n", target=W0)
        eventually(lambda: "from below Python" in stderr.getvalue())


@needs_root
def test_a_newcomer_does_not_pass_for_a_terminated_worker(cluster, monkeypatch, tmp_path):
    held = om.to(torch.ones(1), W2)
    before = om.get_server_def().cluster.as_dict()["worker"]
    om.async_wait()
    os.kill(cluster.pid(W2), signal.SIGTERM)
    eventually(lambda: not om.check_alive(W2))
    assert loss_of(held.item) == W2
    cluster.kill(W2)
    # As under Docker Desktop, the engine's processes are not among this machine's.
    monkeypatch.setattr(launcher, "Path", lambda _: Path(tmp_path))
    server = cluster.add_worker("ps")
    assert om.to(torch.ones(1), server).item() == 1
    assert om.get_server_def().cluster.as_dict()["ps"][0] not in before.values()
    with pytest.raises(om.errors.FailedPreconditionError, match=r"no process id.*docker pause"):
        cluster.pid(server)
    cluster.kill(server)


def test_training_is_exact_through_kills_around_the_reduction_and_a_join(cluster, folder):
    assert cluster.add_worker() == "/job:worker/task:3"
    check_training_through_kills(cluster, folder)
