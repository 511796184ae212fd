import pytest

from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from tests.runtime.collectives.rig import Rig, until
from tests.runtime.collectives.stand_ins import Nccl


def _rig(cluster):
    before = set(exit_guard.owners)
    rig = Rig(cluster)
    yield rig
    rig.close()
    until(lambda: exit_guard.owners <= before)  # Every process group has been destroyed.


@pytest.fixture
def nccl(monkeypatch):
    return Nccl(monkeypatch)


@pytest.fixture(params=["sockets", "shared memory"])
def rig(request, monkeypatch):
    monkeypatch.setenv("OPMESH_SHARED_MEMORY", str(int(request.param != "sockets")))
    yield from _rig(cluster=True)


@pytest.fixture(
    params=["one process", "GPUs"]
    + [
        (who, how)
        for who in ("three workers", "a client and a worker")
        for how in ("sockets", "shared memory")
    ],
    ids=lambda param: param if isinstance(param, str) else " over ".join(param),
)
def devices(request, monkeypatch):
    """Three devices, in rank order."""
    monkeypatch.setenv("OPMESH_SHARED_MEMORY", str(int("sockets" not in request.param)))
    for rig in _rig(cluster=request.param != "one process"):
        if request.param == "one process":
            client = rig.client()
            yield [client.device(index) for index in range(3)]
        elif request.param == "GPUs":
            Nccl(monkeypatch)
            first, second = rig.worker(0), rig.worker(1)
            yield [first.gpu("a"), second.gpu("b"), second.gpu("c")]
        elif "three workers" in request.param:
            yield [rig.worker(index).device() for index in range(3)]
        else:
            client, worker = rig.client(), rig.worker(0)
            yield [client.device(), worker.device(0), worker.device(1)]
