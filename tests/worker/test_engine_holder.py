"""Which engine a stream gets while the worker is between tasks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.membership.view import TaskInfo
from opmesh_worker.servicer import EngineHolder
from tests.coordinator.harness import PATIENCE, task

PROCESS = 7


def engine(index, incarnation):
    return mock.Mock(endpoint=common_pb2.Endpoint(task=task(index), incarnation=incarnation))


@pytest.fixture
def directory():
    """It has heard that the worker is to be task 1, as incarnation 2."""
    info = TaskInfo(task(1), "w:1", 2, (), alive=True, process=PROCESS)
    return mock.Mock(tasks={info.name: info}, **{"is_lost.return_value": False})


@pytest.mark.parametrize("coordinator_is_up", [True, False])
def test_a_caller_that_hears_of_an_incarnation_first_waits_for_it(directory, coordinator_is_up):
    holder, asked, new = EngineHolder(directory, PROCESS), threading.Event(), engine(1, 2)
    holder.set(engine(0, 1))
    directory.refresh = lambda: asked.set() or coordinator_is_up
    with ThreadPoolExecutor() as pool:
        early = pool.submit(holder.for_incarnation, 2)
        assert asked.wait(PATIENCE)
        holder.clear("it was given another task", expecting=True)
        holder.set(new)
        assert early.result() is new
    with pytest.raises(UnavailableError, match="another task") as raised:
        holder.for_incarnation(1)
    assert raised.value.task == "/job:worker/task:0"


def test_a_spare_refuses_work_and_says_why(directory):
    holder, old = EngineHolder(directory, PROCESS), engine(0, 1)
    holder.set(old)
    holder.clear("it was removed", expecting=False)
    old.close.assert_called_once()
    for incarnation in (0, 1, 3):
        with pytest.raises(UnavailableError, match="it was removed"):
            holder.for_incarnation(incarnation)


def test_a_caller_that_still_has_the_old_engine_is_told_which_task_was_lost(directory):
    holder = EngineHolder(directory, PROCESS)
    holder.set(Engine(common_pb2.Endpoint(task=task(0), incarnation=1), tuple, mock.Mock()))
    old = holder.current()
    holder.clear("it was removed from the cluster", expecting=False)
    with pytest.raises(UnavailableError, match="removed") as raised:
        old.open(common_pb2.Context(id=5))
    assert raised.value.task == "/job:worker/task:0"
