"""A service's HTTP port: Prometheus metrics, and the answers to probes."""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import platform
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Info, Metric, make_wsgi_app

from opmesh_runtime.base import limits
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.listening import cannot_listen
from opmesh_runtime.rpc.strangers import Strangers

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
    def setup(self) -> None:
        """Reads the request's head, of which the inherited parser would take megabytes."""
        super().setup()
        head = bytearray()
        with self.rfile as incoming:
            while (line := incoming.readline(limits.MAX_STRANGER_BYTES - len(head))).strip():
                if not head and b" HTTP/" not in line:  # Such as TLS, which has no blank line.
                    break
                head += line
        if not line:
            raise ConnectionError("the request is too long, or was cut short")
        self.rfile = io.BytesIO(head + line)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    """It asks for no token, so all its callers are strangers, and each has a thread."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, listen: Address) -> None:
        self._lock = threading.Lock()  # Guards these two. What is in them has not been closed.
        self._strangers = Strangers[socket.socket](limits.MAX_METRICS_CONNECTIONS)
        self._deadlines: dict[socket.socket, float] = {}
        self.address_family, *_, target = socket.getaddrinfo(
            listen.host, listen.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        super().__init__((str(target[0]), listen.port), _Handler)

    def server_bind(self) -> None:
        """Without the inherited look-up of its own name, which is slow where DNS is away."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._deadlines[request] = time.monotonic() + limits.MAX_STRANGER_SECONDS
            if (displaced := self._strangers.add(request, client_address[0])) is not None:
                self._deadlines[displaced] = 0
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        """Runs after each new connection, and at each poll."""
        with self._lock:
            for connection, deadline in self._deadlines.items():
                if deadline < time.monotonic():
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._strangers.discard(request)
            self._deadlines.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Only for a caller that hung up or timed out. wsgiref reports the application's errors."""
