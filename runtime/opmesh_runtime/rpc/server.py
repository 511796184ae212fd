"""A gRPC server with authentication, health, reflection and metrics."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from opmesh_runtime.base import threads
from opmesh_runtime.rpc import tls
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.authenticator import HEALTH, Authenticator
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.options import LIVENESS_TIMEOUT, server_options
from opmesh_runtime.rpc.port import Entry, GrpcPort, socket_name
from opmesh_runtime.rpc.validation import RequestValidator

_HANDLER_EXIT_SECONDS = 5.0

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600)

_Continuation = Callable[[grpc.HandlerCallDetails], Any]


class _Health(health.HealthServicer):  # type: ignore[misc]
    """A health service that, unlike gRPC's, keeps no unknown name. Its callers need no token."""

    def __init__(self) -> None:
        super().__init__()
        self._known = {""}

    def set(self, service: str, status: Any) -> None:
        self._known.add(service)
        super().set(service, status)

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        if request.service not in self._known:  # None is added once the server has started.
            request = health_pb2.HealthCheckRequest(service="unknown")
        return super().Watch(request, context, send_response_callback)


class Server:
    """A gRPC server, which binds when it is made. Add services to `.grpc`, then `start` it.

    Args:
        listen: An address, or a port that is bound already. The server starts and closes that.

    Attributes:
        address: What it bound, with the port that was picked for port 0.
        mutual_tls: Whether callers must show a certificate.
    """

    def __init__(
        self,
        listen: Address | GrpcPort,
        credentials: Credentials,
        registry: CollectorRegistry,
        *,
        role: str,
        liveness_timeout: float = LIVENESS_TIMEOUT,
        mutual_tls: bool = False,
    ) -> None:
        self._port = GrpcPort(listen) if isinstance(listen, Address) else listen
        self.address = self._port.address
        self.mutual_tls, self.liveness_timeout = mutual_tls, liveness_timeout
        self._metrics = RpcMetrics(registry)
        interceptors: list[grpc.ServerInterceptor] = [self._metrics]
        if credentials.token is not None:
            interceptors.append(Authenticator(credentials, role, self._port))
        interceptors.append(RequestValidator())
        self._pool = UnboundedPool()
        self._health = _Health()
        self._started = False  # Owned by the thread that starts and closes it.
        self.grpc = grpc.server(
            self._pool, interceptors=interceptors, options=server_options(liveness_timeout)
        )
        encrypted = plain = None
        if (certificates := credentials.certificates) is not None:
            encrypted, secured = socket_name(), tls.for_serving(certificates, mutual_tls)
            self.grpc.add_secure_port(f"unix-abstract:{encrypted}", secured)
        # A user's own certificates may be there to keep callers out, on loopback too.
        if credentials.tls is None:
            plain = socket_name()
            self.grpc.add_insecure_port(f"unix-abstract:{plain}")
        self._entry = Entry(encrypted, plain, credentials.token is not None, liveness_timeout)

    def start(self, services: Iterable[str], aliases: Iterable[str] = ()) -> None:
        """Serves, and reports the services, given by their full names, and aliases as healthy."""
        names = tuple(services)
        for name in names:
            self._metrics.declare(name)
        for name in (*names, *aliases):
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            (*names, health.SERVICE_NAME, reflection.SERVICE_NAME), self.grpc
        )
        self.grpc.start()
        self._started = True
        self._port.start(self._entry)

    def close(self, grace: float | None = None) -> None:
        """Frees the port, and cancels the RPCs that do not end within `grace` seconds."""
        if not self._started:  # gRPC keeps the sockets of a server that never ran.
            self.grpc.start()
            self._started = True
        self._health.enter_graceful_shutdown()
        self.grpc.stop(grace).wait()
        self._port.close()
        self._pool.drain(_HANDLER_EXIT_SECONDS)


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
        if handler is None or details.method.startswith(HEALTH):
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
        @functools.wraps(behaviour)  # gRPC reads a method's options from its attributes.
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

        return measured


class UnboundedPool(ThreadPoolExecutor):
    """An executor that starts each job at once, on one of the process's pooled threads.

    The standard pool has a bound, which long-lived streams would fill, and lets one stuck handler
    hold up the interpreter's exit. gRPC asks for its type, but none of it is used.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._lock = threading.Lock()  # Guards `_running`.
        self._running: set[Future[None]] = set()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[None] = Future()  # gRPC only asks to be told when it is done.

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                with self._lock:
                    self._running.discard(future)
                future.set_result(None)

        with self._lock:
            self._running.add(future)
        # An exception here would end the one thread on which gRPC serves all calls.
        threads.spawn(run, "opmesh-rpc", may_wait=True)
        return future

    def drain(self, timeout: float) -> None:
        """Waits for the jobs, and abandons any that has not ended in time."""
        with self._lock:
            running = list(self._running)
        wait(running, timeout)
