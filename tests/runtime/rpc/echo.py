"""A real server in this process, which answers with what it is sent."""

import threading

import grpc
from prometheus_client import CollectorRegistry

from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import (
    NotFoundError,
)
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.calls import unary_call
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.server import Server
from tests.coordinator.harness import CREDENTIALS, PATIENCE

ANY = Address("127.0.0.1", 0)


class Echo:
    def __init__(self, cleanup, credentials=CREDENTIALS, listen=ANY):
        self.registry = CollectorRegistry()
        self.read = []
        self.on_hang = lambda: None
        self.server = Server(listen, credentials, self.registry, role="worker")
        cleanup.callback(self.server.close)
        methods = {
            "One": grpc.unary_unary_rpc_method_handler(self._one, self._deserialize),
            "Many": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        }
        self.server.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("test.Echo", methods)]
        )
        self.server.start(["test.Echo"])
        self.channel = cleanup.enter_context(open_channel(str(self.server.address), credentials))

    def call(self, request, credentials=CREDENTIALS):
        method = self.channel.unary_unary("/test.Echo/One")
        return unary_call(method, request, credentials, "the echo", PATIENCE)

    def count(self, name, method, **labels):
        return self.registry.get_sample_value(name, {"method": f"test.Echo/{method}", **labels})

    def _deserialize(self, data):
        self.read.append(len(data))
        return data

    def _one(self, request, context):
        if request == b"fail":
            error_codec.abort(context, NotFoundError("No such thing."))
        if request == b"hang":
            ended = threading.Event()
            context.add_callback(ended.set)
            self.on_hang()
            ended.wait()
        return request
