"""What opmesh relies on in gRPC's experimental streaming handler."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from prometheus_client import CollectorRegistry

from opmesh_runtime.compat.grpc_streams import writable_stream_handler
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server


def test_other_threads_write_to_the_stream_through_all_interceptors():
    def echo(requests, context, write):
        with ThreadPoolExecutor(1) as writer:
            list(writer.map(write, requests))
        write(None)

    credentials, methods = Credentials("secret"), {"Up": writable_stream_handler(echo, bytes.upper)}
    server = Server(Address("127.0.0.1", 0), credentials, CollectorRegistry(), role="echo")
    with contextlib.closing(server), open_channel(str(server.address), credentials) as channel:
        server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("E", methods)])
        server.start([])
        call = channel.stream_stream("/E/Up")
        responses = call(iter([b"a", b"b"]), metadata=credentials.metadata, timeout=60)
        assert list(responses) == [b"A", b"B"]
