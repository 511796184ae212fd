"""UpdateServerDef over real gRPC, with stand-ins for workers."""

import pytest
from prometheus_client import CollectorRegistry

from opmesh_coordinator import probing
from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from opmesh_runtime.membership.spec import ServerDef, server_def_from_proto, server_def_to_proto
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server
from tests.coordinator.harness import PATIENCE, Stage, task, until


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        yield stage


def send(directory, message):
    request = coordinator_pb2.UpdateServerDefRequest(server_def=message)
    assert directory.refresh_with_retry(PATIENCE)
    return directory.call(directory.stub.UpdateServerDef, request, PATIENCE).server_def


def update(directory, jobs, filters=None):
    return server_def_from_proto(send(directory, server_def_to_proto(ServerDef(jobs, filters))))


def alias(address):
    return address.replace("127.0.0.1", "localhost")


@pytest.mark.parametrize("durable", [True, False])
def test_a_spare_stays_one_through_a_restart_and_can_then_be_given_any_name(stage, durable):
    coordinator = stage.coordinator(durable=durable)
    kept, spare = stage.worker(coordinator), stage.worker(coordinator, index=1)
    directory = stage.directory(coordinator)
    update(directory, {"worker": [kept.address]})
    until(lambda: spare.spare)
    coordinator.close()
    coordinator.start()
    until(lambda: coordinator.cluster.status().spares == [spare.address])
    until(lambda: coordinator.cluster.counts()["alive"] == 1)
    assert coordinator.registry.get_sample_value("opmesh_coordinator_members", {"state": "spare"})

    jobs = {"worker": {0: kept.address}, "ps": {7: alias(spare.address)}}
    assert update(directory, jobs).cluster.as_dict() == jobs
    old, new = until(lambda: spare.endpoints[1:] and spare.endpoints)
    assert (new.task, new.address) == (task(7, "ps"), alias(spare.address))
    assert (new.incarnation != old.incarnation, len(kept.endpoints)) == (True, 1)

    coordinator.close()
    coordinator.start(recovery=0 if durable else PATIENCE)
    until(lambda: [t.endpoint.task for t in coordinator.cluster.status().tasks if t.alive][1:])
    assert spare.endpoints[-1].task == task(7, "ps")


def test_filters_reach_watchers_and_outlast_the_coordinator(stage):
    coordinator = stage.coordinator()
    directory = stage.directory(coordinator)
    written = update(directory, {}, {"worker": ["job:ps"]})
    coordinator.close()
    coordinator.start()
    assert server_def_from_proto(coordinator.cluster.server_def()) == written
    assert stage.directory(coordinator).view.device_filters == {"/job:worker": ("/job:ps",)}


def test_a_bad_address_is_named_and_changes_nothing(stage, monkeypatch):
    coordinator = stage.coordinator()
    kept, moved = stage.worker(coordinator), stage.worker(coordinator)
    directory, before = stage.directory(coordinator), coordinator.cluster.status()
    anywhere = Address("127.0.0.1", 0)
    locked = stage.own(Server(anywhere, Credentials("other"), CollectorRegistry(), role="worker"))
    locked.start([])

    def refused(address, kind, problem):
        with pytest.raises(kind, match=problem) as raised:
            update(directory, {"worker": {0: kept.address, 2: address, 3: moved.address}})
        assert all(part in raised.value.message for part in (address, "/job:worker/task:2"))
        assert coordinator.cluster.status() == before

    refused(stage.reserved_address(), UnavailableError, "cannot reach")
    refused(alias(kept.address), InvalidArgumentError, "same worker")
    refused(coordinator.address, FailedPreconditionError, "not a worker")
    foreign = stage.worker(stage.coordinator(durable=False))
    refused(foreign.address, FailedPreconditionError, "not registered with this")
    refused(str(locked.address), FailedPreconditionError, "token|not a worker")
    monkeypatch.setattr(probing, "_ANSWER_SECONDS", 0.1)
    refused(stage.reserved_address(listening=True), UnavailableError, "no answer")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (None, "no server_def"),
        ({"jobs": {"worker": {"tasks": {0: "host"}}}}, "no port"),
        ({"jobs": {"a/b": {"tasks": {0: "host:1"}}}}, "job name"),
        ({"device_filters": {"/job:worker": {"devices": ["nonsense"]}}}, "nonsense"),
    ],
)
def test_a_malformed_definition_is_refused(stage, fields, problem):
    coordinator = stage.coordinator()
    with pytest.raises(InvalidArgumentError, match=problem):
        send(stage.directory(coordinator), fields and coordinator_pb2.ServerDef(**fields))
    assert coordinator.cluster.server_def().version == 0
