"""Whom a member takes for lost while its group forms. A false alarm strands those who come late."""

import pytest

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.collectives.control.process import LocalProcess
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import Exits, process_endpoint
from opmesh_runtime.rpc.credentials import Credentials

CONTEXT, TASK = 7, "/job:worker/replica:0/task:1"
WORKER = common_pb2.Endpoint(task=TASK, address="localhost:1", incarnation=1234)


@pytest.fixture
def directory(monkeypatch):
    """It is never started, and hears only what the test applies."""
    directory = Directory("localhost:1", Credentials("token"))
    directory.focus(common_pb2.Context(id=CONTEXT))
    monkeypatch.setattr(directory, "refresh", lambda: True)
    yield directory
    directory.close()


def listing(endpoint=WORKER, crashes=0):
    exits = [Exits(CONTEXT, crashes, "it crashed").to_proto()] if crashes else []
    return coordinator_pb2.Task(endpoint=endpoint, alive=True, exits=exits)


def lost(directory, crashes):
    incarnation = process_endpoint(WORKER, CONTEXT, crashes).incarnation
    spec = CollectiveSpec(devices=[f"{TASK}/device:CPU:0"], incarnations=[incarnation])
    return LocalProcess(common_pb2.Endpoint(), directory, None, dict).lost_member(spec)


def test_a_process_is_not_lost_because_the_coordinator_has_yet_to_hear_of_the_crash_before_it(
    directory,
):
    directory.apply(coordinator_pb2.WatchResponse(tasks=[listing(crashes=1)]))
    assert [lost(directory, crashes) for crashes in (0, 1, 2, 40)] == [TASK, None, None, None]
    restarted = common_pb2.Endpoint(task=TASK, incarnation=4321)
    directory.apply(coordinator_pb2.WatchResponse(tasks=[listing(restarted)]))
    assert lost(directory, 40) == TASK


def test_a_task_that_a_recovering_coordinator_does_not_list_may_yet_come_back(directory):
    directory.apply(coordinator_pb2.WatchResponse(recovering=True))
    assert lost(directory, 0) is None
    directory.apply(coordinator_pb2.WatchResponse())
    assert lost(directory, 0) == TASK


def test_a_crash_on_a_task_that_was_not_followed_outlasts_the_coordinator(directory):
    directory.apply(coordinator_pb2.WatchResponse(losses=[listing(crashes=1)]))
    directory.apply(coordinator_pb2.WatchResponse(tasks=[listing()], recovering=True))
    assert directory.tasks[TASK].endpoint == process_endpoint(WORKER, CONTEXT, 1)
