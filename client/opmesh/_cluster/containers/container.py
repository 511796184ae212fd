"""One service that runs in a container."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from docker.errors import APIError

from opmesh._cluster.containers import sweep
from opmesh._cluster.containers.engine import DockerEngine, explained
from opmesh._cluster.processes import START_SECONDS, describe_exit
from opmesh_runtime.base.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service import readiness

COORDINATOR_PORT, WORKER_PORT, METRICS_PORT = 7470, 7471, 9470

_POLL_SECONDS = 0.1
# An engine in a virtual machine may pass a port on a little after it reports it.
_PUBLISH_SECONDS = 10.0
_LAST_LINES = 15
# The init process exits with this plus the number of the signal that ended the service.
_SIGNALLED = 128


class Container:
    """A `LaunchedService` that reports on its standard output. The rest goes to our stderr.

    Args:
        options: For the engine's `create_container`.
    """

    ready: readiness.Ready

    def __init__(
        self, engine: DockerEngine, role: str, name: str, options: Mapping[str, Any]
    ) -> None:
        self.name, self.title = name, f"container {name}"
        self.pid: int | None = None
        self._engine, self._api, self._role = engine, engine.api, role
        self._dropped = False  # Any thread may set it.
        self._ending = Promise[str]()
        self._launched = threading.Event()
        self._launch = engine.change(lambda: self._create(options), f"start the {role}")
        self._launch.on_done(lambda _: self._launched.set())

    def wait_ready(self) -> None:
        try:
            self._launch.result()
            started = self._engine.watch(self._read_report, f"watch the {self._role} start")
            if not started.wait(START_SECONDS):
                raise DeadlineExceededError(
                    f"The {self._role}'s container was not ready after {START_SECONDS:g} s. Set "
                    f"OPMESH_LOG_LEVEL=info to see what it waits for. {self._last_output()}"
                )
            self.ready, self.pid = started.result()
            self._engine.watch(self._follow, f"watch the {self._role}").on_done(self._ended)
        except BaseException:
            self.abandon()
            raise

    def how_it_ended(self) -> str | None:
        return self._ending.value

    def abandon(self) -> None:
        with contextlib.suppress(OpmeshError):  # Closing the engine tries again, and says so.
            self.kill()

    def kill(self) -> None:
        """Removes it too."""
        if not self._dropped:
            self._launched.wait()
            with explained(f"remove {self.title}"):
                sweep.remove_container(self._api, self.name)
            self.drop()

    def drop(self) -> None:
        """It is gone, or about to be removed with the rest: stops asking the engine about it."""
        self._dropped = True
        self._ending.resolve("was removed")

    def _create(self, options: Mapping[str, Any]) -> None:
        self._api.create_container(name=self.name, **options)
        self._api.start(self.name)

    def _read_report(self) -> tuple[readiness.Ready, int | None]:
        failed = f"The {self._role}'s container could not start."
        while not self._dropped:
            details = self._api.inspect_container(self.name)
            lines = self._api.logs(self.name, stderr=False).splitlines()
            outcome = next(filter(None, map(_as_report, lines)), None)
            if isinstance(outcome, OpmeshError):
                raise type(outcome)(f"{failed} {outcome.message}")
            if not details["State"]["Running"]:
                how = _describe(details["State"])
                raise UnavailableError(f"{failed} It {how}. {self._last_output()}")
            if outcome is not None:
                ready = _as_published(outcome, details)
                if ready.address != outcome.address:
                    self._await_published(Address.parse(ready.address))
                return ready, _pid_here(details)
            self._ending.wait(_POLL_SECONDS)
        raise UnavailableError(f"{failed} Its cluster was closed.")

    def _await_published(self, address: Address) -> None:
        """An engine that answers at a socket of ours may still have a loopback of its own."""
        for _ in Backoff(_POLL_SECONDS, timeout=_PUBLISH_SECONDS, stop=self._ending):
            with contextlib.suppress(OSError):
                socket.create_connection((address.host, address.port), _PUBLISH_SECONDS).close()
                return
        if not self._dropped:
            raise FailedPreconditionError(
                f"Docker has published the {self._role} at {address}, but that is not this "
                f"process's loopback. If this runs in a container that was given the engine's "
                f"socket, start that container with `--network host`."
            )

    def _last_output(self) -> str:
        with explained(f"read the {self._role}'s output"):
            text = self._api.logs(self.name, tail=_LAST_LINES).decode(errors="replace").strip()
        return f"Its last output was:\n{text}" if text else "It printed nothing."

    def _follow(self) -> str:
        """Returns how it ended."""
        with contextlib.suppress(APIError):
            for line in self._api.logs(self.name, stream=True, follow=True):
                if not self._dropped and _as_report(line) is None:
                    with contextlib.suppress(OSError, ValueError):
                        print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            if not self._dropped:
                self._api.wait(self.name)
                return _describe(self._api.inspect_container(self.name)["State"])
        return "was removed"

    def _ended(self, followed: Promise[str]) -> None:
        self._ending.resolve(followed.value or "was lost with its Docker engine")


def _as_report(line: bytes) -> readiness.Ready | OpmeshError | None:
    try:
        return readiness.decode(line) if line.startswith(b"{") else None
    except (ValueError, TypeError, KeyError):
        return None


def _as_published(ready: readiness.Ready, details: Mapping[str, Any]) -> readiness.Ready:
    """A worker keeps its address in the network, by which the server_def knows it."""
    published = {
        int(port.partition("/")[0]): f"{bindings[0]['HostIp']}:{bindings[0]['HostPort']}"
        for port, bindings in details["NetworkSettings"]["Ports"].items()
        if bindings
    }
    metrics = published.get(METRICS_PORT)
    return dataclasses.replace(
        ready,
        address=published.get(COORDINATOR_PORT, ready.address),
        metrics_url=metrics and f"http://{metrics}/metrics",
    )


def _pid_here(details: Mapping[str, Any]) -> int | None:
    """The service's own: the engine gives that of the init process, which cannot pass on SIGSTOP.

    Where the engine has other process ids than ours, its number would name some stranger.
    """
    init = details["State"]["Pid"]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            if parent == init and details["Id"] in (process / "cgroup").read_text():
                return int(process.name)
    return None


def _describe(state: Mapping[str, Any]) -> str:
    if state["OOMKilled"]:
        return "ran out of memory"
    code = state["ExitCode"]
    return describe_exit(_SIGNALLED - code if code - _SIGNALLED in signal.valid_signals() else code)
