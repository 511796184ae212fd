import pytest

import opmesh as om
from tests.support import CPU1, CPU2, HOST, ON_CPUS, W0, W1, W2, full, split_cpu


@pytest.fixture(params=["workers", "logical"] if ON_CPUS else ["workers"])
def pair(request, fresh):
    """The full names of two devices: workers', or this process's own with no cluster."""
    if request.param == "logical":
        split_cpu(3)
        return CPU1, CPU2
    request.getfixturevalue("cluster")
    return full(W0), full(W1)


@pytest.fixture(
    params=["logical", "workers", "mixed", "mixed over sockets"] if ON_CPUS else ["workers"]
)
def devices(request, fresh, monkeypatch):
    """The full names of three devices, in rank order."""
    split_cpu(3)
    if request.param == "logical":
        return [HOST, CPU1, CPU2]
    services = request.getfixturevalue("services")
    if "sockets" in request.param:
        monkeypatch.setenv("OPMESH_SHARED_MEMORY", "0")
    om.connect(services.address, token=services.token)
    if request.param == "workers":
        return [full(W0), full(W1), full(W2)]
    return [CPU1, CPU2, full(W1)]
