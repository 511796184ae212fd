"""A service's HTTP port: Prometheus metrics, and the answers to probes."""

from __future__ import annotations

import importlib.metadata
import platform
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Info, Metric, make_wsgi_app

from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.server import cannot_listen

#: For durations from an eager op's to a long function's, in seconds.
BUCKETS = (1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)

_SHUTDOWN_POLL = 0.1


def new_registry(role: str) -> CollectorRegistry:
    """A registry apart from the global one, which belongs to the user's code."""
    registry = PlainRegistry()
    Info("opmesh_build", "What this process runs.", registry=registry).info(
        {
            "role": role,
            "version": _installed("opmesh"),
            "torch": _installed("torch"),
            "python": platform.python_version(),
        }
    )
    return registry


class PlainRegistry(CollectorRegistry):
    def collect(self) -> Iterable[Metric]:
        """Without the `_created` twin of each series. The library's switch for that is global."""
        for metric in super().collect():
            metric.samples = [s for s in metric.samples if s.name != f"{metric.name}_created"]
            yield metric


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


class MetricsEndpoint:
    """Serves /metrics, /healthz and /readyz from when it is made. Port 0 picks a port."""

    def __init__(
        self, listen: Address, registry: CollectorRegistry, ready: Callable[[], bool] = lambda: True
    ) -> None:
        self._metrics, self._ready = make_wsgi_app(registry), ready
        try:
            self._server = _Server(listen)
        except OSError as cause:
            raise cannot_listen(listen, cause, "--metrics-port") from None
        self._server.set_app(self._answer)
        self.url = f"http://{Address(listen.host, self._server.server_port)}/metrics"
        self._thread = threading.Thread(
            target=self._server.serve_forever,
            args=(_SHUTDOWN_POLL,),
            name="opmesh-metrics",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def _answer(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = self._metrics(environ, respond)
            return body
        if path == "/healthz" or (path == "/readyz" and self._ready()):
            status, text = "200 OK", "ok"
        elif path == "/readyz":
            status, text = "503 Service Unavailable", "starting or stopping"
        else:
            status, text = "404 Not Found", "Try /metrics, /healthz or /readyz."
        respond(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]


class _Handler(WSGIRequestHandler):
    timeout = 10  # A caller that says nothing must not hold a thread for ever.

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, listen: Address) -> None:
        self.address_family, *_, target = socket.getaddrinfo(
            listen.host, listen.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        super().__init__((str(target[0]), listen.port), _Handler)

    def server_bind(self) -> None:
        """Without the inherited look-up of its own name, which is slow where DNS is away."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Only for a caller that hung up or timed out. wsgiref reports the application's errors."""
