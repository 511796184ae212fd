"""A service's process from start to end: logging, signals, readiness and the exit code."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import CancelledError, InvalidArgumentError, OpmeshError
from opmesh_runtime.base.promise import CancelToken, current_token
from opmesh_runtime.rpc.address import is_loopback
from opmesh_runtime.rpc.listening import check_bindable
from opmesh_runtime.rpc.options import LIVENESS_TIMEOUT
from opmesh_runtime.rpc.port import GrpcPort
from opmesh_runtime.rpc.server import Server
from opmesh_runtime.service import readiness
from opmesh_runtime.service.flags import FlagValues
from opmesh_runtime.service.metrics import MetricsEndpoint, new_registry
from opmesh_runtime.service.settings import LOG_FORMAT, LOG_LEVEL, READY_FD, ServiceSettings

_log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 1.0
_PACKAGES = ("opmesh", "opmesh_coordinator", "opmesh_runtime", "opmesh_worker")
# Hiding a shorter token would garble ordinary words, and so give it away.
_SHORTEST_HIDDEN = 8


class ServiceRunner:
    """What a service's body works with. The main thread owns it.

    Attributes:
        cleanup: Unwound when the body ends.
    """

    def __init__(self, role: str) -> None:
        self.registry = new_registry(role)
        self.log = LogFormatter(role)
        self.cleanup = contextlib.ExitStack()
        self._role = role
        self._metrics_url: str | None = None
        self._ready_fd: int | None = None
        self._serving = False
        self._stop = CancelToken()

    @property
    def stopping(self) -> bool:
        """Whether a signal has told it to stop."""
        return self._stop.error is not None

    def open_metrics(self, settings: ServiceSettings) -> None:
        """Serves the metrics port, if there is one, and makes sure that the other is free."""
        self.log.token = settings.credentials.token
        check_bindable(settings.listen)
        if settings.metrics is not None:
            endpoint = MetricsEndpoint(
                settings.metrics, self.registry, lambda: self._serving and not self.stopping
            )
            self.cleanup.callback(endpoint.close)
            self._metrics_url = endpoint.url

    def bind(
        self,
        settings: ServiceSettings,
        mutual_tls: bool,
        liveness_timeout: float = LIVENESS_TIMEOUT,
        port: GrpcPort | None = None,
    ) -> Server:
        """Takes the service's port, unless it is given one. The server is not started."""
        server = Server(
            port or settings.listen,
            settings.credentials,
            self.registry,
            role=self._role,
            liveness_timeout=liveness_timeout,
            mutual_tls=mutual_tls,
        )
        self.cleanup.callback(server.close, _GRACE_SECONDS)
        if settings.credentials.token is None:
            _log.warning("No token is set, so anyone who can reach %s is served.", server.address)
        elif settings.credentials.tls_off and not is_loopback(server.address.host):
            _log.warning("TLS is off, so the token and all data cross the network in plain text.")
        return server

    def announce(self, task: str, address: str) -> None:
        self._serving = True
        metrics = f", with metrics at {self._metrics_url}" if self._metrics_url else ""
        _log.info("Serving as %s at %s%s", task, address, metrics)
        self._report(readiness.Ready(task, address, self._metrics_url))

    def run(self, given: FlagValues, body: Callable[[FlagValues, ServiceRunner], None]) -> int:
        """Runs the body, whose waits SIGINT and SIGTERM end, and returns the exit code."""
        _stop_on_signals(self._stop)
        self.log.install()
        code = 0
        try:
            self._open_report(given)
            self.log.as_json = given.get(LOG_FORMAT)
            self.log.set_level(given.get(LOG_LEVEL))
            with self.cleanup:
                scope = current_token.set(self._stop)
                try:
                    body(given, self)
                finally:
                    self._serving = False
                    current_token.reset(scope)  # Closing has waits of its own.
        except OpmeshError as error:
            if not self.stopping:
                code = 2 if isinstance(error, InvalidArgumentError) else 1
                if not self._report(error):
                    self._complain(error)
        _leave_behind_stuck_threads(code)
        return code

    def _open_report(self, given: FlagValues) -> None:
        if (fd := given.get(READY_FD)) is not None:
            try:
                os.fstat(fd)
            except OSError:
                raise InvalidArgumentError(f"Bad {READY_FD.name}: {fd} is not open.") from None
            self._ready_fd = fd

    def _report(self, outcome: readiness.Ready | OpmeshError) -> bool:
        """Says whether anyone was told. Only the first outcome is."""
        fd, self._ready_fd = self._ready_fd, None
        if fd is None:
            return False
        try:
            with open(fd, "wb", closefd=fd > 2) as pipe:
                pipe.write(readiness.encode(outcome))
        except OSError:
            return False
        return True

    def _complain(self, error: OpmeshError) -> None:
        if self.log.as_json:
            _log.error("%s", error.message)
        else:
            print(f"opmesh-{self._role}: {error.message}", file=sys.stderr)


def allow_many_files() -> None:
    """Each connection takes three descriptors, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _stop_on_signals(stop: CancelToken) -> None:
    def on_signal(*_: object) -> None:
        # A second signal ends the process outright. The default action needs no GIL, but the
        # kernel spares the first process of a container from it.
        for number in _STOP_SIGNALS:
            signal.signal(number, _exit_at_once if os.getpid() == 1 else signal.SIG_DFL)
        stop.cancel(CancelledError("The service is stopping."))

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)


def _exit_at_once(number: int, frame: object) -> None:
    os._exit(128 + number)


def _leave_behind_stuck_threads(code: int) -> None:
    """A handler that is still running would hang or crash the interpreter's shutdown."""
    threads.join(_GRACE_SECONDS)
    if threading.active_count() > 1:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)


class LogFormatter(logging.Formatter):
    """The format of a service's log. The main thread sets its attributes.

    A worker's registration also sets `task`, whenever that changes.
    """

    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s opmesh-{role} %(levelname)s %(message)s")
        self._service = f"opmesh-{role}"
        self.as_json = False
        #: The task that a worker holds.
        self.task: str | None = None
        #: opmesh never logs it, but the text of an exception may hold anything.
        self.token: str | None = None

    def install(self) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(self)
        # The root logger is left to the functions that a worker runs.
        for package in _PACKAGES:
            logger = logging.getLogger(package)
            logger.addHandler(handler)
            logger.propagate = False

    def set_level(self, level: int) -> None:
        for package in _PACKAGES:
            logging.getLogger(package).setLevel(level)

    def format(self, record: logging.LogRecord) -> str:
        if not self.as_json:
            return self._hide(super().format(record))
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "task": self.task,
            "message": self._hide(record.getMessage()),
        }
        if record.exc_info:
            fields["exception"] = self._hide(self.formatException(record.exc_info))
        return json.dumps(fields)

    def _hide(self, text: str) -> str:
        if self.token is None or len(self.token) < _SHORTEST_HIDDEN:
            return text
        return text.replace(self.token, "<token>")
