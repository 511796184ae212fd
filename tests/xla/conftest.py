"""Two workers with four XLA devices each, which run on the CPU."""

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from opmesh_runtime.devices import xla_runtime


@pytest.fixture(scope="session", autouse=True)
def xla_on_the_cpu():
    if not xla_runtime.is_installed():
        pytest.skip("torch_xla is not installed: run `make test-xla`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PJRT_DEVICE", "CPU")
        yield


@pytest.fixture(scope="session")
def xla_services(xla_on_the_cpu):
    processes = ProcessLauncher(workers=2, devices="xla:4")
    yield processes
    processes.close()


@pytest.fixture
def xla_cluster(xla_services, fresh):
    om.connect(xla_services.address, token=xla_services.token)
    return xla_services
