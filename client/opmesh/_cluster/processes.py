"""A coordinator and workers, as subprocesses of this one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

from opmesh._cluster.fleet import Fleet, Service
from opmesh._cluster.process_group import ProcessGroup
from opmesh._cluster.service_process import ServiceProcess
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service.settings import TLS_VARIABLES

# These would be about some other cluster. The services' other variables are overridden by flags.
_NOT_INHERITED = ("ADDRESS", "ADVERTISE", "INSECURE", "METRICS_PORT", "TASK", "TOKEN_FILE")


class LocalProcesses(Fleet):
    """The workers serve on the same host as the coordinator."""

    def adopt(self, target: int) -> None:
        """Has another process, or a group if `target` is negative, killed if this one dies."""
        with self._open():
            self._group.adopt(target)

    def command_to_replace(self, worker: Service) -> str:
        return f"opmesh-worker --coordinator {self.address}"

    def _prepare(self, tasks: int, cleanup: contextlib.ExitStack) -> None:
        self._environ = without_tls(environment(self.token, tasks))
        if self._host in ("127.0.0.1", "::1", "localhost"):
            self._environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # It would pick an outward one.
        self._group = ProcessGroup()
        cleanup.callback(self._group.close)

    def _launch_coordinator(self, listen: Address) -> Service:
        state = self._group.folder / "state.db"
        return self._launch("coordinator", f"--listen={listen}", f"--state={state}")

    def _launch_worker(self, flags: Sequence[str]) -> Service:
        listen = Address(self._host, 0)
        return self._launch("worker", f"--coordinator={self.address}", f"--listen={listen}", *flags)

    def _launch(self, role: str, *flags: str) -> Service:
        metrics = ["--metrics-port=0"] if self._metrics else []
        return ServiceProcess(self._group, role, [*flags, *metrics], self._environ)


def environment(token: str, tasks: int) -> dict[str, str]:
    """For a service on this machine, whose cores `tasks` workers share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return service_variables(os.environ, token, tasks, cores or 1)


def service_variables(
    inherited: Mapping[str, str], token: str, tasks: int, cores: int
) -> dict[str, str]:
    environ = {
        "OMP_NUM_THREADS": str(max(1, cores // max(1, tasks))),
        "OPMESH_LOG_LEVEL": "warning",
        "PYTHONUNBUFFERED": "1",  # They end by SIGKILL, which flushes nothing.
        **inherited,
        "OPMESH_TOKEN": token,
    }
    for name in _NOT_INHERITED:
        environ.pop(f"OPMESH_{name}", None)
    return environ


def without_tls(environ: Mapping[str, str]) -> dict[str, str]:
    """A local cluster talks in plain text, whatever is set up for another cluster."""
    return {name: value for name, value in environ.items() if name not in TLS_VARIABLES}
