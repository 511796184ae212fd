"""A gRPC server with authentication, health, reflection and metrics."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError
from opmesh_runtime.rpc import forking, tls
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.interceptors import Authenticator, RpcMetrics
from opmesh_runtime.rpc.options import LIVENESS_TIMEOUT, server_options
from opmesh_runtime.rpc.pool import UnboundedPool
from opmesh_runtime.rpc.screening import RequestValidator

_HANDLER_EXIT_SECONDS = 5.0


class _Health(health.HealthServicer):  # type: ignore[misc]
    """gRPC's keeps every name that was ever watched, and this service needs no token."""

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
    """Binds when it is made. Add services to `.grpc`, then `start` it.

    Attributes:
        address: What it bound, with the port that was picked for port 0.
        mutual_tls: Whether callers must show a certificate.
    """

    def __init__(
        self,
        listen: Address,
        credentials: Credentials,
        registry: CollectorRegistry,
        *,
        role: str,
        liveness_timeout: float = LIVENESS_TIMEOUT,
        mutual_tls: bool = False,
    ) -> None:
        check_bindable(listen)
        self.mutual_tls = mutual_tls
        self._metrics = RpcMetrics(registry)
        interceptors: list[grpc.ServerInterceptor] = [self._metrics]
        if credentials.token is not None:
            interceptors.append(Authenticator(credentials, role))
        interceptors.append(RequestValidator())
        self._pool = UnboundedPool()
        self._health = _Health()
        self._started = False  # Owned by the thread that starts and closes it.
        self.grpc = grpc.server(
            self._pool, interceptors=interceptors, options=server_options(liveness_timeout)
        )
        try:
            if credentials.tls is None:
                port = self.grpc.add_insecure_port(str(listen))
            else:
                secured = tls.for_serving(credentials.tls, mutual_tls)
                port = self.grpc.add_secure_port(str(listen), secured)
        except RuntimeError:
            raise cannot_listen(listen, OSError("gRPC could not bind it"), "--listen") from None
        self.address = Address(listen.host, port)
        forking.served_ports.add(port)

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

    def close(self, grace: float | None = None) -> None:
        """Frees the port, and cancels the RPCs that do not end within `grace` seconds."""
        if not self._started:  # gRPC keeps the port of a server that never ran.
            self.grpc.start()
            self._started = True
        self._health.enter_graceful_shutdown()
        self.grpc.stop(grace).wait()
        forking.served_ports.discard(self.address.port)
        self._pool.drain(_HANDLER_EXIT_SECONDS)


def cannot_listen(address: Address, cause: OSError, flag: str) -> OpmeshError:
    if cause.errno == errno.EADDRINUSE:
        problem = "the port is already in use. Stop the program that has it, or choose another"
    elif cause.errno == errno.EADDRNOTAVAIL or isinstance(cause, socket.gaierror):
        problem = f"{address.host} is not an address of this machine. Choose one that is"
    else:
        problem = f"{cause.strerror or cause}. Choose another address"
    return FailedPreconditionError(f"Cannot listen on {address}: {problem} with {flag}.")


def check_bindable(address: Address) -> None:
    """Binds the address for a moment, since gRPC gives the cause of a failure only to its log.

    gRPC is also content with one of a name's addresses, when another program has the other.
    """
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError as cause:
        raise cannot_listen(address, cause, "--listen") from None
    failures = []
    for family, kind, protocol, _, target in found:
        try:
            with socket.socket(family, kind, protocol) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(target)
        except OSError as cause:
            failures.append(cause)
    taken = [cause for cause in failures if cause.errno == errno.EADDRINUSE]
    if taken or len(failures) == len(found):
        raise cannot_listen(address, (taken or failures)[0], "--listen")
