"""Processes that all run one script. Those that are killed are in the slow suite."""

import json
import socket

import pytest
import torch

import opmesh as om
from opmesh._cluster import resolver
from opmesh._cluster.resolver import device_choice, role_of
from tests.client.training.oracle import assert_same_model, batches, network, step, train_here
from tests.client.training.strategies.launching import Launcher, outcome
from tests.support import HOST

WORKERS = {"worker": ["127.0.0.1:7471", "127.0.0.1:7472"]}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in ("TF_CONFIG", "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "OPMESH_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.slow
def test_two_processes_train_fail_and_leave_together(tmp_path):
    with Launcher(tmp_path, worker=2) as launcher:
        scripts = [launcher.task("worker", index, "everything") for index in (1, 0)]
        assert [outcome(script) for script in scripts] == [(0, "passed\n")] * 2


@pytest.mark.parametrize(
    "config", [{}, {"cluster": WORKERS, "task": {"type": "evaluator", "index": 0}}]
)
def test_an_evaluator_or_a_lone_process_starts_nothing(fresh, monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    strategy = om.MultiWorkerMirroredStrategy()
    assert (strategy.num_replicas, strategy.devices, om.list_devices()) == (1, [HOST], [HOST])
    model = network()
    objects, data = (model, torch.optim.SGD(model.parameters(), 0.1)), batches(4, 3)
    handles = strategy.replicate(*objects)
    results = [strategy.run(step, *handles, batch) for batch in strategy.distribute(data)]
    strategy.barrier()
    (expected, _), losses = train_here(step, objects, data)
    assert_same_model(om.fetch(handles[0]), expected)
    torch.testing.assert_close(strategy.reduce(results[-1]), losses[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((WORKERS,), "must also specify this process's task"),
        ((WORKERS, "worker"), "must also specify this process's task"),
        ((WORKERS, "worker", 2), "must also specify that task"),
        ((WORKERS, "chief", 0), "must also specify that task"),
        (({"ps": ["127.0.0.1:7471"]}, "ps", 0), "must also specify a job 'worker'"),
        (({"ps": ["127.0.0.1:7473"], **WORKERS}, "ps", 0), "is no replica"),
    ],
)
def test_a_cluster_with_no_place_for_this_process_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        om.MultiWorkerMirroredStrategy(om.ClusterResolver(*arguments))


def test_it_needs_a_resolver_and_a_token(fresh):
    with pytest.raises(TypeError, match=r"must be an om\.ClusterResolver"):
        om.MultiWorkerMirroredStrategy(WORKERS)
    with pytest.raises(om.errors.InvalidArgumentError, match="export OPMESH_TOKEN="):
        om.MultiWorkerMirroredStrategy(om.ClusterResolver(WORKERS, "worker", 0))


def test_a_process_that_has_a_cluster_cannot_join_another(cluster):
    with pytest.raises(om.errors.FailedPreconditionError, match="already connected"):
        om.MultiWorkerMirroredStrategy(om.ClusterResolver(WORKERS, "worker", 0))


def test_the_chiefs_port_is_taken(fresh, monkeypatch):
    monkeypatch.setenv("OPMESH_TOKEN", "secret")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        jobs = {"worker": [f"127.0.0.1:{taken.getsockname()[1]}"]}
        with pytest.raises(om.errors.FailedPreconditionError, match="already in use"):
            om.MultiWorkerMirroredStrategy(om.ClusterResolver(jobs, "worker", 0))


@pytest.mark.parametrize(
    ("hosts", "found", "listen", "advertise"),
    [
        (["127.0.0.1", "localhost"], "127.0.0.1", "localhost:2", "localhost:2"),
        (["a", "b"], "192.0.2.2", "b:2", "b:2"),
        (["b", "b"], "127.0.1.1", "b:2", "b:2"),
        (["a", "b"], "127.0.1.1", "0.0.0.0:2", "192.0.2.9:2"),
        (["a", "b"], None, "0.0.0.0:2", "b:2"),
    ],
)
def test_a_worker_listens_only_as_widely_as_it_must(monkeypatch, hosts, found, listen, advertise):
    def local_ip(*_, **__):
        if found is None:
            raise OSError
        return found

    monkeypatch.setattr(resolver, "local_ip", local_ip)
    monkeypatch.setattr(resolver, "outward_ip", lambda allow_ipv6: "192.0.2.9")
    jobs = {"worker": [f"{host}:{port}" for port, host in enumerate(hosts, 1)]}
    own = role_of(om.ClusterResolver(jobs, "worker", 1))
    assert tuple(map(str, own.binding(own.address))) == (listen, advertise)


def test_a_process_takes_every_gpu_or_that_of_its_local_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert device_choice(0, 1) == ("cpu:1", {})
    assert device_choice(2, None) == ("gpu", {})
    assert device_choice(2, 1) == ("gpu:1", {"CUDA_VISIBLE_DEVICES": "6"})
    with pytest.raises(ValueError, match="--nproc-per-node"):
        device_choice(2, 2)
