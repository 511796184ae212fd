"""The worker's port, and the sockets that it hands to contexts' processes."""

import contextlib
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client import CollectorRegistry

import opmesh as om
from opmesh_protos.v1 import worker_pb2 as pb
from opmesh_protos.v1 import worker_pb2_grpc
from opmesh_runtime.base.errors import NotFoundError
from opmesh_runtime.rpc import tls
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server
from opmesh_runtime.transport.frame_socket import ACCEPTED, MAGIC, Finished, FrameSocket
from opmesh_worker.supervisor.port import Port
from tests.certificates import Authority
from tests.outages import frozen
from tests.support import W0, W1
from tests.worker.caller import new_context


def test_work_goes_on_while_the_supervisors_are_frozen(cluster):
    def work():
        copy = om.to(x + 1, W1)
        return om.remote_call(lambda y: y.sum().item(), om.all_reduce([x, copy])[1], target=W1)

    x = om.to(torch.ones(1 << 20), W0)
    assert work() == 3 << 20
    with frozen(cluster.pid(W0)), frozen(cluster.pid(W1)):
        assert work() == 3 << 20


@pytest.fixture
def offer(cluster):
    """An open `OpenLink`: the worker's address, its response, and the frame to begin with."""
    address = Address.parse(om.get_server_def().cluster.as_dict()["worker"][0])
    credentials, hello = Credentials(cluster.token), pb.Hello(context=new_context())
    with open_channel(str(address), credentials) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        call = stub.OpenLink(pb.OpenLinkRequest(hello=hello), metadata=credentials.metadata)
        yield (address.host, address.port), next(call), pb.Frame(hello=hello).SerializeToString()
        closing = pb.CloseContextRequest(context=hello.context.id)
        stub.CloseContext(closing, metadata=credentials.metadata)


@pytest.fixture
def secure(cluster):
    return Credentials(cluster.token).dialling("anywhere")


def greet(address, greeting):
    plain = socket.create_connection(address, 60)
    plain.sendall(greeting)
    with contextlib.suppress(ConnectionResetError):
        if plain.recv(1) == ACCEPTED:
            return FrameSocket(plain)
    plain.close()
    return None


def test_a_ticket_works_once_and_nothing_else_does(offer, secure):
    address, response, first = offer
    assert greet(address, MAGIC + bytes(16)) is None
    assert greet(address, b"\0opmesh2" + response.ticket) is None
    with greet(address, MAGIC + response.ticket) as connection:
        connection.start_tls(*secure)
        connection.send_each([response.secret, first])
        assert pb.Frame.FromString(connection.receive()).hello.sender.task.endswith("task:0")
        assert greet(address, MAGIC + response.ticket) is None
        connection.finish(None)
        with pytest.raises(Finished):
            connection.receive()


def test_the_local_socket_takes_tickets_and_nothing_else():
    port = Port(Address("127.0.0.1", 0))
    server = Server(port, Credentials(None), CollectorRegistry(), role="worker")
    with contextlib.closing(server), port.expect() as (ticket, arrived):
        server.start([])
        for greeting, answer in ((b"P", b""), (MAGIC + bytes(16), b""), (MAGIC + ticket, ACCEPTED)):
            with socket.socket(socket.AF_UNIX) as local:
                local.connect(f"\0{port.local_socket}")
                local.sendall(greeting)
                assert local.recv(1) == answer
        assert arrived.result().family == socket.AF_UNIX


@pytest.mark.parametrize("secret", [bytes(16), b"", bytes(1 << 20)], ids=["wrong", "none", "long"])
def test_a_ticket_without_its_secret_gets_no_answer(offer, secure, secret):
    address, response, first = offer
    with greet(address, MAGIC + response.ticket) as connection:
        connection.start_tls(*secure)
        connection.send_each([secret, first])
        with pytest.raises(ConnectionError):
            connection.receive()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_messages_of_any_size_arrive_whole_while_both_ends_send(tmp_path, secure):
    chance = random.Random(0)
    messages = [chance.randbytes(int(2 ** chance.uniform(0, 21)) - 1) for _ in range(60)]
    certificates = Authority(tmp_path).issue("opmesh", "localhost").tls()

    def talk(plain, context, name):
        with FrameSocket(plain) as connection:
            if secure:
                connection.start_tls(context, name)
            writer = threading.Thread(target=connection.send_each, args=[messages])
            writer.start()
            assert [connection.receive() for _ in messages] == messages
            writer.join()
            connection.finish(NotFoundError("That is all."))
            with pytest.raises(Finished) as end:
                connection.receive()
            return type(end.value.error)

    contexts = tls.python_context(certificates), tls.python_server_context(certificates, True)
    with ThreadPoolExecutor() as pool:
        ends = pool.map(talk, socket.socketpair(), contexts, ("localhost", None))
        assert list(ends) == [NotFoundError] * 2


def test_a_socket_for_a_collective_is_closed_without_its_secret(cluster, secure):
    address = Address.parse(om.get_server_def().cluster.as_dict()["worker"][0])
    credentials, hello = Credentials(cluster.token), pb.Hello(context=new_context())
    request = pb.OpenLinkRequest(hello=hello, peer_socket=pb.PeerSocket(communicator=1))
    with open_channel(str(address), credentials) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        call = stub.OpenLink(request, metadata=credentials.metadata)
        with greet((address.host, address.port), MAGIC + next(call).ticket) as connection:
            assert next(call, None) is None
            connection.start_tls(*secure)
            connection.send(bytes(12))
            with pytest.raises(ConnectionError):
                connection.receive()
        closing = pb.CloseContextRequest(context=hello.context.id)
        stub.CloseContext(closing, metadata=credentials.metadata)
