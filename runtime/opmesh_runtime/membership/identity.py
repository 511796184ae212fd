"""Asks which worker process an address leads to, and whether it is able to say."""

from __future__ import annotations

from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc
from opmesh_runtime.base.errors import DeadlineExceededError, OpmeshError
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.probe import speaks_http2
from opmesh_runtime.rpc.unary import unary_call


def identify(address: str, credentials: Credentials, timeout: float, incarnation: int = 0) -> int:
    """The process's id. With an `incarnation`, it first waits for the worker to serve as that."""
    request = worker_pb2.IdentifyRequest(incarnation=incarnation)
    with open_channel(address, credentials) as channel:
        method = worker_pb2_grpc.WorkerStub(channel).Identify
        return int(unary_call(method, request, credentials, address, timeout).process)


def is_busy(address: str, credentials: Credentials, timeout: float) -> bool:
    """Whether gRPC answers there but Python does not, as when a function holds the GIL."""
    try:
        if speaks_http2(Address.parse(address), credentials.tls, timeout):
            identify(address, credentials, timeout)
    except OpmeshError as error:
        return isinstance(error, DeadlineExceededError)
    return False
