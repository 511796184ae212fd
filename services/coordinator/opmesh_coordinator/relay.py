"""Passes `Worker` RPCs on for callers that can reach only the coordinator. It parses nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, Counter

from opmesh_coordinator.cluster import Cluster
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.options import RELAY_HEADER

_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["Worker"]
_METHODS = frozenset(f"/{_SERVICE.full_name}/{method.name}" for method in _SERVICE.methods)
# gRPC gives a call with no deadline one that is centuries away, and cannot pass that on.
_NO_DEADLINE = 1e9


class Relay(grpc.GenericRpcHandler):
    """A proxy for `Worker` RPCs. It dials only live tasks, so it opens no other way in."""

    def __init__(
        self, cluster: Cluster, credentials: Credentials, registry: CollectorRegistry
    ) -> None:
        self._cluster, self._credentials = cluster, credentials
        relayed = Counter(
            "opmesh_coordinator_relayed_bytes",
            "Bytes passed on for clients that cannot reach the workers.",
            ["direction"],
            registry=registry,
        )
        self._inward, self._outward = relayed.labels("to_worker"), relayed.labels("from_worker")

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        task = dict(handler_call_details.invocation_metadata).get(RELAY_HEADER)
        if not isinstance(task, str) or method not in _METHODS:
            return None
        # On the wire, a unary call is a stream of one message.
        return grpc.stream_stream_rpc_method_handler(functools.partial(self._pass, method, task))

    def _pass(
        self, method: str, task: str, requests: Iterator[bytes], rpc: grpc.ServicerContext
    ) -> Iterator[bytes]:
        try:
            address = self._cluster.address_of(task)
        except OpmeshError as error:
            # Without opmesh's own trailer, which would read as the worker's last word.
            rpc.abort(error.code, error.message)
        left = rpc.time_remaining()
        with open_channel(address, self._credentials) as channel:
            start: Any = channel.stream_stream(method)
            call = start(
                self._counted(requests),
                metadata=self._credentials.metadata,
                timeout=left if left < _NO_DEADLINE else None,
            )
            if rpc.add_callback(call.cancel) is False:
                call.cancel()
            with contextlib.suppress(grpc.RpcError):
                for response in call:
                    self._outward.inc(len(response))
                    yield response
                    del response
            rpc.set_trailing_metadata(tuple(call.trailing_metadata() or ()))
            rpc.set_code(call.code())
            rpc.set_details(call.details() or "")

    def _counted(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        with contextlib.suppress(grpc.RpcError):  # The caller has gone, which cancels the call.
            for request in requests:
                self._inward.inc(len(request))
                yield request
                del request
