import pytest

import opmesh as om
from tests.support import DEVICE_TYPE, ON_CPUS, W0, W1, W2, split_cpu


@pytest.fixture(params=["logical", "workers"] if ON_CPUS else ["workers"])
def strategy(request, fresh):
    """Three mirrored replicas: in this process, or on workers."""
    if request.param == "logical":
        split_cpu(3)
    else:
        request.getfixturevalue("cluster")
    # By itself it takes GPUs or else CPUs.
    return om.MirroredStrategy([W0, W1, W2] if DEVICE_TYPE == "XLA" else None)
