"""A client for which the workers' addresses lead nowhere, or to some other program."""

import contextlib
from unittest import mock

import grpc
import pytest
import torch
from prometheus_client import CollectorRegistry

import opmesh as om
from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.options import RELAY_HEADER
from opmesh_runtime.rpc.server import Server
from opmesh_runtime.transport import dialer, route
from tests.coordinator.harness import Stage, scrape, task
from tests.support import W0, W1, eventually, metric

RELAYED = "opmesh_coordinator_relayed_bytes_total"


def relayed_streams(cluster):
    key = ("opmesh_open_rpcs", "opmesh.v1.Worker/Enqueue")
    return scrape(cluster.metrics_url("coordinator")).get(key, 0)


def divert(monkeypatch, cluster, elsewhere):
    """Has this process's channels to workers go there."""

    def diverted(address, credentials):
        return open_channel(address if address == cluster.address else elsewhere, credentials)

    monkeypatch.setattr(route, "open_channel", diverted)


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        yield stage


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "silent"])
def test_everything_works_through_the_coordinator(cluster, stage, monkeypatch, silent):
    monkeypatch.setenv("OPMESH_SHARED_MEMORY", "0")
    divert(monkeypatch, cluster, stage.reserved_address(listening=silent))
    before, large = metric(cluster, "coordinator", RELAYED), torch.randn(3 << 20)
    there = om.to(large, W0)
    copy = om.to(there, W1)
    assert torch.equal(om.fetch(om.all_reduce([there, copy])[1]), 2 * large)
    # There and back. What went from one worker to the other is not among it.
    assert 2 <= (metric(cluster, "coordinator", RELAYED) - before) / large.nbytes < 2.5
    callback = om.py_function(lambda x: x + 1)
    assert om.remote_call(lambda: callback(torch.ones(1)).item(), target=W1) == 2
    with pytest.raises(ZeroDivisionError):
        om.remote_call(lambda: 1 / 0, target=W0)
    om.reset()
    eventually(lambda: not relayed_streams(cluster))


def test_a_stranger_at_a_workers_address_never_sees_the_token(cluster, monkeypatch):
    shown = []

    class Spy(grpc.GenericRpcHandler):
        def service(self, details):
            shown.extend(value for _, value in details.invocation_metadata)

    stranger = Server(Address("127.0.0.1", 0), Credentials(None), CollectorRegistry(), role="x")
    with contextlib.closing(stranger):
        stranger.grpc.add_generic_rpc_handlers([Spy()])
        stranger.start(["opmesh.v1.Worker"])
        divert(monkeypatch, cluster, str(stranger.address))
        assert om.remote_call(abs, -1, target=W0) == 1
    assert not any(cluster.token in value for value in shown)


def test_a_link_leaves_the_relay_once_the_worker_answers_and_loses_nothing(cluster, monkeypatch):
    def spied_on(address, credentials):
        channel = open_channel(address, credentials)
        channel.close = mock.Mock(wraps=channel.close)
        relays.extend([channel] * (address == cluster.address))
        return channel

    relays = []
    monkeypatch.setattr(route, "open_channel", spied_on)
    with monkeypatch.context() as unreachable:
        unreachable.setattr(route, "health_name", lambda process: "nobody")
        count, added = om.to(torch.zeros(1), W0), 0
        assert count.item() == 0 and relayed_streams(cluster)

    def direct_after_one_more():
        nonlocal added
        count.add_(1)
        added += 1
        return not relayed_streams(cluster)

    eventually(direct_after_one_more)
    assert count.item() == added
    eventually(lambda: relays and all(channel.close.called for channel in relays))


def test_a_worker_that_first_answers_late_is_not_given_up(cluster, stage, monkeypatch):
    """As after a long freeze, the direct way answers while the relay still waits."""
    silent, names, real_name = (
        stage.reserved_address(listening=True),
        ["nobody"],
        route.health_name,
    )

    def with_a_silent_relay(address, credentials):
        return open_channel(silent if address == cluster.address else address, credentials)

    monkeypatch.setattr(route, "open_channel", with_a_silent_relay)
    monkeypatch.setattr(route, "health_name", lambda id: names.pop() if names else real_name(id))
    monkeypatch.setattr(dialer, "_FIRST_CONTACT", 0)
    assert om.remote_call(abs, -1, target=W0) == 1
    assert not names


def test_stubs_are_relayed_to_live_tasks_and_only_with_the_token(services):
    credentials = Credentials(services.token)
    with open_channel(services.address, credentials) as channel:
        identify = worker_pb2_grpc.WorkerStub(channel).Identify

        def code(*metadata, incarnation=0):
            request = worker_pb2.IdentifyRequest(incarnation=incarnation)
            return identify.future(request, metadata=metadata, timeout=60).code().name

        token = credentials.metadata[0]
        assert code(token, (RELAY_HEADER, task(1))) == "OK"
        assert code(token, (RELAY_HEADER, task(1)), incarnation=1) == "UNAVAILABLE"
        assert code(token, (RELAY_HEADER, task(9))) == "UNAVAILABLE"
        assert code(token, (RELAY_HEADER, services.address)) == "UNAVAILABLE"
        assert code((RELAY_HEADER, task(1))) == "UNAUTHENTICATED"
        assert code(token) == "UNIMPLEMENTED"


def test_a_relayed_client_outlasts_the_coordinator_and_hears_of_a_kill(fresh, stage, monkeypatch):
    with om.local_cluster(workers=1) as cluster:
        divert(monkeypatch, cluster, stage.reserved_address())
        count = om.to(torch.zeros(1), W0)
        om.async_wait()
        cluster.kill("coordinator")
        for _ in range(10):
            count.add_(1)
        cluster.restart("coordinator")
        assert count.item() == 10 and relayed_streams(cluster)
        cluster.kill(W0)
        with pytest.raises(om.errors.UnavailableError, match="was lost"):
            count.item()
