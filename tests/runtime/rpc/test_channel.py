import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from opmesh_runtime.rpc import channel as channel_module
from opmesh_runtime.rpc.channel import open_channel
from tests.coordinator.harness import CREDENTIALS, PATIENCE, Stage, until


def test_a_channel_is_replaced_while_it_fails_and_not_once_it_works(tmp_path, monkeypatch):
    monkeypatch.setattr(channel_module, "_REOPEN_SECONDS", 0)
    request, opened = health_pb2.HealthCheckRequest(), []

    def open_one():
        opened.append(address)
        return open_channel(address, CREDENTIALS)

    def answers():
        try:
            return stub.Check(request, timeout=PATIENCE)
        except grpc.RpcError as failure:
            assert failure.code() == grpc.StatusCode.UNAVAILABLE

    with Stage(tmp_path) as stage:
        address = stage.reserved_address()
        with channel_module.ReopeningChannel(open_one) as channel:
            stub = health_pb2_grpc.HealthStub(channel)
            assert not answers()
            address = stage.coordinator().address
            until(answers)
            watch = stub.Watch(request, metadata=CREDENTIALS.metadata)
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            count = len(opened)
            assert all(answers() for _ in range(5))
            assert len(opened) == count
            assert watch.is_active()
        with pytest.raises(ValueError, match="closed"):
            stub.Check(request)
