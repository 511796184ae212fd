"""Checks the token of each RPC before its request is read, and tells the port who has shown it."""

from __future__ import annotations

import functools
import hashlib
import hmac
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from opmesh_runtime.base import error_codec, limits
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.rpc.credentials import (
    HEADER,
    TLS_OFF_HEADER,
    Credentials,
    bad_token,
    tls_is_off,
)
from opmesh_runtime.rpc.port import GrpcPort
from opmesh_runtime.rpc.strangers import Strangers

HEALTH = "/grpc.health.v1.Health/"

# What a health check takes of a stranger's allowance. It gets that back, so that it may poll.
_HEALTH_CALL_BYTES = 256


class Authenticator(grpc.ServerInterceptor):
    """Refuses every RPC but health unless it shows the token."""

    def __init__(self, credentials: Credentials, role: str, port: GrpcPort) -> None:
        self._expected = _digest(dict(credentials.metadata)[HEADER])
        self._encrypts = credentials.certificates is not None
        self._service, self._port = f"the {role}", port
        self._lock = threading.Lock()  # Guards `_health_calls`.
        self._health_calls = Strangers[grpc.ServicerContext](limits.MAX_STRANGER_HEALTH_CALLS)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if (handler := continuation(details)) is None:
            return None
        headers = dict(reversed(details.invocation_metadata))
        shown = headers.get(HEADER)
        if shown is None or not hmac.compare_digest(_digest(shown), self._expected):
            if details.method.startswith(HEALTH):
                return _preceded(handler, self._note_health_call)
            return _refusal(bad_token(self._service, given=shown is not None))
        if self._encrypts and TLS_OFF_HEADER in headers:
            return _refusal(tls_is_off(self._service))
        return _preceded(handler, self._admit)

    def _admit(self, rpc: grpc.ServicerContext) -> None:
        self._port.allow(rpc.peer(), math.inf)

    def _note_health_call(self, rpc: grpc.ServicerContext) -> None:
        """One whose request never comes holds a thread, and a watch holds memory."""

        def ended() -> None:
            with self._lock:
                self._health_calls.discard(rpc)

        peer = rpc.peer()
        self._port.allow(peer, _HEALTH_CALL_BYTES)
        with self._lock:
            displaced = self._health_calls.add(rpc, self._port.host_of(peer))
        if displaced is not None:
            displaced.cancel()
        if rpc.add_callback(ended) is False:
            ended()


def _refusal(error: OpmeshError) -> Any:
    # As a stream, whatever the method's real shape, so that gRPC waits for no request.
    return grpc.stream_stream_rpc_method_handler(lambda _, rpc: error_codec.abort(rpc, error))


def _preceded(handler: Any, first: Callable[[grpc.ServicerContext], None]) -> Any:
    """The handler, with `first` called before gRPC waits for a request.

    An interceptor is not told whose connection a call is on. So a single request is taken as a
    stream of one: the port would hold a large one back until its connection had been admitted.
    """
    responses = "stream" if handler.response_streaming else "unary"
    behaviour = getattr(
        handler, f"{'stream' if handler.request_streaming else 'unary'}_{responses}"
    )

    @functools.wraps(behaviour)  # gRPC reads a method's options from its attributes.
    def serve(requests: Iterator[Any], rpc: grpc.ServicerContext, *rest: Any) -> Any:
        first(rpc)
        if handler.request_streaming:
            return behaviour(requests, rpc, *rest)
        if (request := next(requests, None)) is None:
            error_codec.abort(rpc, InvalidArgumentError("The call ended with no request."))
        return behaviour(request, rpc, *rest)

    make = getattr(grpc, f"stream_{responses}_rpc_method_handler")
    return make(serve, handler.request_deserializer, handler.response_serializer)


def _digest(header: str) -> bytes:
    """Hashed, so that the time to compare two does not depend on their lengths either."""
    return hashlib.sha256(header.encode(errors="replace")).digest()
