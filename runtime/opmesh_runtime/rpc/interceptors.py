"""What happens around every RPC of a server: the check of the token, and the metrics."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import UnauthenticatedError
from opmesh_runtime.rpc.credentials import HEADER, Credentials

_HEALTH = "/grpc.health.v1.Health/"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600)

_Continuation = Callable[[grpc.HandlerCallDetails], Any]


class Authenticator(grpc.ServerInterceptor):
    """Refuses every RPC but health unless it shows the token. The request is never read."""

    def __init__(self, credentials: Credentials, role: str) -> None:
        self._expected = _digest(dict(credentials.metadata)[HEADER])
        self._role = role

    def intercept_service(self, continuation: _Continuation, details: Any) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith(_HEALTH):
            return handler
        shown = next((value for key, value in details.invocation_metadata if key == HEADER), None)
        if shown is not None and hmac.compare_digest(_digest(shown), self._expected):
            return handler
        problem = "needs a token, and none was given" if shown is None else "refused the token"
        error = UnauthenticatedError(
            f"The {self._role} {problem}. Set OPMESH_TOKEN to the token that the cluster's "
            f"services were started with."
        )
        # As a stream, whatever the method's real shape, so that gRPC waits for no request.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: error_codec.abort(context, error)
        )


class RpcMetrics(grpc.ServerInterceptor):
    """Counts and times whole RPCs. The messages of a stream do not pass through it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._ended = Counter(
            "opmesh_rpcs", "RPCs that have ended.", ["method", "code"], registry=registry
        )
        self._open = Gauge("opmesh_open_rpcs", "RPCs in progress.", ["method"], registry=registry)
        self._seconds = Histogram(
            "opmesh_rpc_duration_seconds",
            "How long RPCs took. For a stream, how long it was open.",
            ["method"],
            buckets=_BUCKETS,
            registry=registry,
        )

    def declare(self, service: str) -> None:
        """Starts the series that queries watch at zero, so that their first event shows."""
        with contextlib.suppress(KeyError):  # It has no descriptor.
            for method in descriptor_pool.Default().FindServiceByName(service).methods:
                name = f"{service}/{method.name}"
                self._open.labels(name)
                self._seconds.labels(name)
                for code in (grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED):
                    self._ended.labels(name, code.name)

    def intercept_service(self, continuation: _Continuation, details: Any) -> Any:
        handler = continuation(details)
        # Unknown methods are not counted, so that callers cannot make up labels.
        if handler is None or details.method.startswith(_HEALTH):
            return handler
        shape = "_".join(
            "stream" if streams else "unary"
            for streams in (handler.request_streaming, handler.response_streaming)
        )
        return getattr(grpc, f"{shape}_rpc_method_handler")(
            self._measured(getattr(handler, shape), details.method.lstrip("/"), handler),
            handler.request_deserializer,
            handler.response_serializer,
        )

    def _measured(self, behaviour: Any, method: str, handler: Any) -> Any:
        def measured(request: Any, context: Any, *rest: Any) -> Any:
            start = time.perf_counter()
            self._open.labels(method).inc()

            def record(default: grpc.StatusCode) -> None:
                self._open.labels(method).dec()
                self._seconds.labels(method).observe(time.perf_counter() - start)
                self._ended.labels(method, (context.code() or default).name).inc()

            try:
                response = behaviour(request, context, *rest)
            except BaseException:
                record(grpc.StatusCode.UNKNOWN)
                raise
            # gRPC does not say who ended a stream, so one that its caller cancels counts as OK.
            if not (
                handler.response_streaming
                and context.add_callback(lambda: record(grpc.StatusCode.OK)) is not False
            ):
                record(grpc.StatusCode.OK)
            return response

        # gRPC reads its per-method options, such as `experimental_non_blocking`, from here.
        measured.__dict__.update(getattr(behaviour, "__dict__", {}))
        return measured


def _digest(header: str) -> bytes:
    """Hashed, so that the time to compare two does not depend on their lengths either."""
    return hashlib.sha256(header.encode(errors="replace")).digest()
