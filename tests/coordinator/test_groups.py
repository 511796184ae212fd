import time
import types

import grpc
import pytest
from prometheus_client import CollectorRegistry

from opmesh_coordinator import groups
from opmesh_coordinator.groups import GroupsServicer
from opmesh_protos.v1 import groups_pb2, groups_pb2_grpc
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import ResourceExhaustedError
from opmesh_runtime.base.limits import MAX_STORE_VALUE_BYTES
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server

KEY = groups_pb2.StoreKey(namespace="n", communicator=1, name="0/0")
Code = grpc.StatusCode


@pytest.fixture
def service():
    registry, credentials = CollectorRegistry(), Credentials(None)
    servicer = GroupsServicer(registry)
    server = Server(Address("127.0.0.1", 0), credentials, registry, role="coordinator")
    servicer.add_to_server(server.grpc)
    server.start([])

    def await_gauge(name, value):
        deadline = time.monotonic() + 60
        while registry.get_sample_value(f"opmesh_coordinator_{name}") != value:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    with open_channel(str(server.address), credentials) as channel:
        stub = groups_pb2_grpc.GroupsStub(channel)
        yield types.SimpleNamespace(servicer=servicer, stub=stub, await_gauge=await_gauge)
    servicer.close()
    server.close()


def join(service, task, size=2):
    endpoint = {"task": f"/job:worker/replica:0/task:{task}", "incarnation": 100 + task}
    request = groups_pb2.JoinRequest(
        namespace="n",
        ticket=task + 1,
        spec={"group_size": size},
        member={"device": f"{endpoint['task']}/device:CPU:0", "endpoint": endpoint},
    )
    return service.stub.Join.future(request)


def test_joins_wait_until_the_group_is_full(service):
    first = join(service, 1)
    service.await_gauge("group_joins_waiting", 1)
    group = join(service, 0).result().group
    assert first.result().group == group
    assert [member.endpoint.incarnation for member in group.members] == [100, 101]
    service.await_gauge("groups", 1)


def test_a_malformed_join_is_refused(service):
    assert join(service, 0, size=0).code() == Code.INVALID_ARGUMENT


def test_a_device_keeps_its_place_when_its_call_ends_and_may_ask_again(service):
    first = join(service, 0, size=3)
    service.await_gauge("group_joins_waiting", 1)
    second = join(service, 0, size=3)
    assert first.code() == Code.CANCELLED
    second.cancel()
    others = [join(service, task, size=3) for task in (1, 2)]
    assert others[0].result().group == join(service, 0, size=3).result().group


def test_leaving_gives_the_outcome_to_the_join(service):
    waiting = join(service, 0)
    service.stub.Leave(groups_pb2.LeaveRequest(withdrawal={"ticket": 1, "waited": {"seconds": 3}}))
    assert waiting.code() == Code.DEADLINE_EXCEEDED
    assert "waiting for other workers" in waiting.details()


def test_a_member_that_is_lost_is_named_to_the_others(service):
    staying, going = join(service, 0, size=3), join(service, 1, size=3)
    service.await_gauge("group_joins_waiting", 2)
    going.cancel()
    service.servicer.task_lost("/job:worker/replica:0/task:1", 101)
    assert error_codec.sent_by_peer(staying.exception()).task == "/job:worker/task:1"


def test_a_read_waits_for_its_key(service):
    read = service.stub.StoreGet.future(groups_pb2.StoreGetRequest(key=KEY))
    service.stub.StoreSet(groups_pb2.StoreSetRequest(key=KEY, value=b"\0\xff"))
    assert read.result().value == b"\0\xff"
    elsewhere = groups_pb2.StoreGetRequest(key={"namespace": "m", "communicator": 1, "name": "0/0"})
    assert service.stub.StoreGet.future(elsewhere, timeout=0.05).code() == Code.DEADLINE_EXCEEDED


def test_the_store_refuses_large_values(service):
    request = groups_pb2.StoreSetRequest(key=KEY, value=bytes(MAX_STORE_VALUE_BYTES + 1))
    assert service.stub.StoreSet.future(request).code() == Code.INVALID_ARGUMENT


def test_a_full_store_refuses_values_until_others_have_gone(monkeypatch):
    monkeypatch.setattr(groups, "MAX_STORE_BYTES", 10_000)
    now = [0.0]
    values = groups.KeyValueStore(clock=lambda: now[0])
    other = groups_pb2.StoreKey(namespace="m", name="other")
    for _ in range(3):
        values.set(KEY, bytes(8000))
    with pytest.raises(ResourceExhaustedError, match="store is full"):
        values.set(other, bytes(8000))
    values.namespace_ended(KEY.namespace)
    values.set(other, bytes(8000))
    now[0] += groups.LIFETIME + 1
    values.set(KEY, bytes(8000))
    assert len(values) == 1


def test_stored_values_expire():
    now = [0.0]
    values = groups.KeyValueStore(clock=lambda: now[0])
    values.set(KEY, b"old")
    now[0] += groups.LIFETIME + 1
    values.set(groups_pb2.StoreKey(name="other"), b"new")
    assert not values.get(KEY).done


def test_everything_ends_with_its_namespace(service):
    waiting = join(service, 0)
    service.stub.StoreSet(groups_pb2.StoreSetRequest(key=KEY))
    service.await_gauge("group_joins_waiting", 1)
    service.await_gauge("store_keys", 1)
    service.servicer.namespace_ended("n")
    assert waiting.code() == Code.CANCELLED
    service.await_gauge("groups", 0)
    service.await_gauge("store_keys", 0)


def test_closing_ends_every_wait(service):
    calls = [join(service, 0), service.stub.StoreGet.future(groups_pb2.StoreGetRequest(key=KEY))]
    service.await_gauge("group_joins_waiting", 1)
    service.servicer.close()
    assert [call.code() for call in [*calls, join(service, 1)]] == [Code.UNAVAILABLE] * 3
