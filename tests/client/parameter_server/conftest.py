"""One cluster for each file, since starting tasks is what costs."""

import threading

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from tests.support import eventually


@pytest.fixture(scope="module")
def processes():
    processes = ProcessLauncher(workers=3, ps=2)
    yield processes
    processes.close()


@pytest.fixture
def strategy(processes, fresh):
    om.connect(processes.address, token=processes.token)
    yield om.ParameterServerStrategy()
    om.reset()
    eventually(lambda: not any("opmesh-sched" in t.name for t in threading.enumerate()))


@pytest.fixture
def scheduler(strategy):
    return om.Scheduler(strategy)
