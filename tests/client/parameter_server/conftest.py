"""One cluster for all these files, since starting tasks is what costs."""

import contextlib
import threading

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from tests.client.parameter_server.training import PS0, PS1, WORKERS
from tests.support import eventually, warm_up


@pytest.fixture(scope="session")
def _launcher():
    with contextlib.closing(ProcessLauncher(workers=3, ps=2)) as launcher:
        warm_up(launcher)
        yield launcher


@pytest.fixture(scope="module")
def processes(_launcher):
    """With every task that an earlier file has killed started again."""
    for task in (*WORKERS, PS0, PS1):
        if _launcher._find(task).how_it_ended():
            _launcher.restart(task)
    return _launcher


@pytest.fixture
def strategy(processes, fresh):
    om.connect(processes.address, token=processes.token)
    yield om.ParameterServerStrategy()
    om.reset()
    eventually(lambda: not any("opmesh-sched" in t.name for t in threading.enumerate()))


@pytest.fixture
def scheduler(strategy):
    return om.Scheduler(strategy)
