"""Three workers with one GPU each. They take the machine's GPUs in turn, so one is enough."""

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from tests.gpu.probes import need_gpus


@pytest.fixture(scope="session", autouse=True)
def a_gpu():
    need_gpus()


@pytest.fixture(scope="session")
def gpu_services(a_gpu):
    processes = ProcessLauncher(workers=3, devices="gpu:1")
    yield processes
    processes.close()


@pytest.fixture
def gpu_cluster(gpu_services, fresh):
    om.connect(gpu_services.address, token=gpu_services.token)
    return gpu_services
