import contextlib
import socket
import threading

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry

from opmesh_runtime.base.errors import (
    CancelledError,
    FailedPreconditionError,
    NotFoundError,
    UnauthenticatedError,
)
from opmesh_runtime.base.promise import CancelToken, current_token
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server
from opmesh_runtime.service.metrics import MetricsEndpoint
from tests.coordinator.harness import CREDENTIALS, TOKEN, scrape, until
from tests.runtime.rpc.echo import ANY, Echo


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "x"])
def test_a_request_without_the_token_is_never_read(echo, token):
    with pytest.raises(UnauthenticatedError, match="OPMESH_TOKEN") as caught:
        echo.call(b"x", Credentials(token))
    assert echo.read == []
    assert TOKEN[:-1] not in str(caught.value)
    until(lambda: echo.count("opmesh_rpcs_total", "One", code="UNAUTHENTICATED") == 1)


def test_a_server_with_no_token_serves_anyone(cleanup):
    assert Echo(cleanup, Credentials(None)).call(b"x", Credentials(None)) == b"x"


def test_credentials_never_show_the_token():
    assert TOKEN not in repr(CREDENTIALS)
    with pytest.raises(ValueError, match="printable") as caught:
        Credentials(TOKEN + "\n")
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("service", ["", "test.Echo"])
def test_health_needs_no_token(echo, service):
    stub = health_pb2_grpc.HealthStub(echo.channel)
    request = health_pb2.HealthCheckRequest(service=service)
    assert stub.Check(request).status == health_pb2.HealthCheckResponse.SERVING
    assert next(stub.Watch(request)).status == health_pb2.HealthCheckResponse.SERVING


def test_callers_with_no_token_cannot_fill_memory_with_names_to_watch(echo):
    stub = health_pb2_grpc.HealthStub(echo.channel)
    for number in range(5):
        watch = stub.Watch(health_pb2.HealthCheckRequest(service=f"made.up.{number}"))
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
        watch.cancel()
    assert len(echo.server._health._send_response_callbacks) <= 1


def test_open_streams_keep_no_call_waiting(echo):
    finish = threading.Event()

    def requests():
        yield b"x"
        finish.wait()

    method = echo.channel.stream_stream("/test.Echo/Many")
    streams = [method(requests(), metadata=CREDENTIALS.metadata) for _ in range(100)]
    try:
        assert all(next(stream) == b"x" for stream in streams)
        assert echo.call(b"y") == b"y"
        assert echo.count("opmesh_open_rpcs", "Many") == 100
    finally:
        finish.set()
    assert all(list(stream) == [] for stream in streams)
    until(lambda: echo.count("opmesh_rpcs_total", "Many", code="OK") == 100)
    assert echo.count("opmesh_open_rpcs", "Many") == 0


def test_calls_are_counted_by_their_status(echo, cleanup):
    echo.call(b"x")
    echo.call(b"x")
    with pytest.raises(NotFoundError):
        echo.call(b"fail")
    endpoint = cleanup.enter_context(contextlib.closing(MetricsEndpoint(ANY, echo.registry)))
    samples = scrape(endpoint.url)
    assert samples["opmesh_rpcs_total", "OK", "test.Echo/One"] == 2
    assert samples["opmesh_rpcs_total", "NOT_FOUND", "test.Echo/One"] == 1
    assert samples["opmesh_rpc_duration_seconds_count", "test.Echo/One"] == 3


def test_messages_may_pass_the_default_limit_of_grpc(echo):
    assert len(echo.call(bytes(5 * 2**20))) == 5 * 2**20


def test_a_cancel_token_ends_a_call_on_both_sides(echo, cleanup):
    token = CancelToken()
    echo.on_hang = lambda: token.cancel(CancelledError("Enough."))
    cleanup.callback(current_token.reset, current_token.set(token))
    with pytest.raises(CancelledError, match="Enough"):
        echo.call(b"hang")
    until(lambda: echo.count("opmesh_open_rpcs", "One") == 0)


def test_proxy_variables_are_ignored(cleanup, monkeypatch):
    refuser = cleanup.enter_context(socket.socket())
    refuser.bind(("127.0.0.1", 0))
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{refuser.getsockname()[1]}")
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert Echo(cleanup).call(b"x") == b"x"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_in_use_is_an_error_and_nothing_is_logged(echo, host, capfd):
    taken = Address(host, echo.server.address.port)
    with pytest.raises(FailedPreconditionError, match=f"{taken}.*already in use.*--listen"):
        Server(taken, CREDENTIALS, CollectorRegistry(), role="worker")
    with pytest.raises(FailedPreconditionError, match=r"already in use.*--metrics-port"):
        MetricsEndpoint(echo.server.address, CollectorRegistry())
    assert capfd.readouterr().err == ""


def test_a_server_that_never_started_gives_its_port_back():
    first = Server(ANY, CREDENTIALS, CollectorRegistry(), role="worker")
    first.close()
    Server(first.address, CREDENTIALS, CollectorRegistry(), role="worker").close()
