"""A client and a worker that have different releases of opmesh."""

import contextlib
import importlib.metadata
import os

import pytest
import torch

import opmesh as om
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.transport import versions
from tests.support import W0, W1

OURS = importlib.metadata.version("opmesh")


@contextlib.contextmanager
def refused(task):
    with pytest.raises(om.errors.FailedPreconditionError, match="versions of opmesh") as raised:
        yield
    assert all(word in str(raised.value) for word in (task, "the client", OURS, "9.9.9"))


def pretend(monkeypatch, module):
    other = common_pb2.Versions()
    other.CopyFrom(versions.own_versions())
    other.opmesh = "9.9.9"
    monkeypatch.setattr(f"opmesh_runtime.{module}.own_versions", lambda: other)


def test_connect_refuses_at_once(services, fresh, monkeypatch):
    pretend(monkeypatch, "transport.versions")
    with refused("/job:worker/task:"):
        om.connect(services.address, token=services.token)
    monkeypatch.undo()
    om.connect(services.address, token=services.token)


def test_a_worker_refuses_a_client_that_does_not_check(cluster, monkeypatch):
    pretend(monkeypatch, "engine.links")
    with refused("/job:worker/task:0"):
        om.to(torch.ones(1), W0).item()


@pytest.mark.slow
def test_a_worker_that_joins_later_is_refused_and_training_goes_on(fresh, tmp_path, caplog):
    (tmp_path / "opmesh-9.9.9.dist-info").mkdir()
    (tmp_path / "opmesh-9.9.9.dist-info/METADATA").write_text("Name: opmesh\nVersion: 9.9.9\n")
    with om.local_cluster(workers=1) as cluster:
        strategy = om.MirroredStrategy()
        assert strategy.run(lambda: 1).values == [1]
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        cluster._launcher._environ["PYTHONPATH"] = path
        cluster.add_worker()
        with refused(W1):
            om.wait_for_workers(2)
        for _ in range(3):
            assert strategy.run(lambda: 1).values == [1]
        assert caplog.text.count("/job:worker/task:1 has 9.9.9") == 1
        with refused(W1):
            om.remote_call(lambda: 1, target=W1)
