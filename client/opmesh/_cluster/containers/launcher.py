"""A coordinator and workers, each in a container of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import ipaddress
import itertools
import os
import signal
import socket
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from docker.errors import APIError
from docker.types import DeviceRequest, IPAMConfig, IPAMPool, Mount

from opmesh._cluster.containers import sweep
from opmesh._cluster.containers.engine import DockerEngine, check_runnable, confinement, explained
from opmesh._cluster.containers.outputs import copy_out
from opmesh._cluster.launcher import LOOPBACK, ClusterLauncher, LaunchedService
from opmesh._cluster.processes import START_SECONDS, service_variables, without_certificates
from opmesh_runtime.base.device_spec import parse_devices
from opmesh_runtime.base.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    OpmeshError,
    ResourceExhaustedError,
    UnavailableError,
)
from opmesh_runtime.base.proc import describe_exit
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service import readiness

# A new volume takes the permissions of the image's folder, and any user may write to this one.
_STATE_FOLDER = "/var/tmp"
# What `docker stop` allows, which is longer than a worker takes to drain.
_STOP_SECONDS = 30
_ALL_GPUS = -1
# NCCL keeps buffers in /dev/shm for each communicator, and the engine's default is 64 MiB.
_NCCL_SHARED_MEMORY = "1g"
_SUBNET_TRIES = 8
# Places in the subnet.
_GATEWAY, _COORDINATOR, _FIRST_WORKER = 1, 2, 3
COORDINATOR_PORT, WORKER_PORT, METRICS_PORT = 7470, 7471, 9470

_POLL_SECONDS = 0.1
# An engine in a virtual machine may pass a port on a little after it reports it.
_PUBLISH_SECONDS = 10.0
_LAST_LINES = 15
# The init process exits with this plus the number of the signal that ended the service.
_SIGNALLED = 128


class ContainerLauncher(ClusterLauncher):
    """A launcher whose services run in Docker containers.

    Only the coordinator's port and the metrics are published, and only on loopback. A client that
    cannot reach the containers' network, as under Docker Desktop, uses the relay.
    """

    def __init__(self, image: str, mounts: Sequence[str], *size: Any, **options: Any) -> None:
        """The arguments after the first two are those of a `ClusterLauncher`."""
        self._image_name, self._mounts = image, mounts
        # The launcher's lock guards these two.
        self._containers: dict[str, Container] = {}  # The latest at each IP address.
        self._numbers = {"coordinator": itertools.count(), "worker": itertools.count()}
        super().__init__(*size, **options)

    def command_to_replace(self, worker: LaunchedService) -> str:
        assert isinstance(worker, Container)
        return f"docker start {worker.name}"

    def keep_outputs(self, address: str, folder: str) -> str:
        worker = {service.ready.address: service for service in self.started()}[address]
        assert isinstance(worker, Container)
        name = worker.name
        try:
            return str(copy_out(self._engine, name, folder))
        except OpmeshError as error:
            return f"{folder} in the container {name}, until that is removed. {error}"

    def _prepare(self, tasks: int, cleanup: contextlib.ExitStack) -> None:
        engine = self._engine = DockerEngine()
        cleanup.callback(engine.close)
        cleanup.callback(self._drop_containers)
        self._image = check_runnable(engine, self._image_name)
        self._network = Network(engine)
        engine.change(
            lambda: engine.api.create_volume(engine.name, labels=engine.labels), "make a volume"
        ).result()
        # The rest of this machine's variables are about its own files, or are its secrets.
        inherited = {
            name: value
            for name, value in without_certificates(os.environ).items()
            if name.startswith(("OPMESH_", "NCCL_", "TORCH_NCCL_")) or name == "OMP_NUM_THREADS"
        }
        self._environ = service_variables(inherited, self.token, tasks, self._image.cores)
        self._environ["USER"] = "opmesh"  # PyTorch fails for a user that has no name.

    def _launch_coordinator(self, listen: Address) -> LaunchedService:
        return self._launch(
            "coordinator",
            self._network.coordinator,
            [f"--listen=0.0.0.0:{COORDINATOR_PORT}", f"--state={_STATE_FOLDER}/opmesh.db"],
            {COORDINATOR_PORT: listen.port},
            mounts=[Mount(_STATE_FOLDER, self._engine.name)],
        )

    def _launch_worker(self, flags: Sequence[str]) -> LaunchedService:
        coordinator = Address(self._network.coordinator, COORDINATOR_PORT)
        taken = {ip for ip, known in self._containers.items() if known.how_it_ended() is None}
        flags = [*flags, f"--cache-dir={_STATE_FOLDER}/opmesh"]  # Its user may have no home.
        has_gpus = any(kind == "GPU" for kind, _ in parse_devices(self._devices))
        # It picks its own among them. Asked for a number, the engine gives all the same ones.
        every_gpu = DeviceRequest(count=_ALL_GPUS, capabilities=[["gpu"]])
        return self._launch(
            "worker",
            self._network.next_worker(taken),
            [f"--coordinator={coordinator}", f"--listen=0.0.0.0:{WORKER_PORT}", *flags],
            {},
            mounts=[Mount(path, path, type="bind") for path in self._mounts],
            device_requests=[every_gpu] if has_gpus else [],
            shm_size=_NCCL_SHARED_MEMORY if has_gpus else None,
        )

    def _launch(
        self, role: str, ip: str, flags: list[str], ports: dict[int, int], **host: Any
    ) -> LaunchedService:
        """`ports` gives the port to publish each as, or 0 for any."""
        engine, api = self._engine, self._engine.api
        if self._metrics:
            flags, ports = [*flags, f"--metrics-port={METRICS_PORT}"], {**ports, METRICS_PORT: 0}
        options = {
            "image": self._image.name,
            "entrypoint": [f"opmesh-{role}"],
            "command": ["--ready-fd=1", *flags],
            "environment": self._environ,
            "user": self._image.user,
            "labels": engine.labels,
            "ports": list(ports),
            "healthcheck": {"test": ["NONE"]},
            "stop_timeout": _STOP_SECONDS,
            "networking_config": {
                "EndpointsConfig": {engine.name: api.create_endpoint_config(ipv4_address=ip)}
            },
            "host_config": api.create_host_config(
                network_mode=engine.name,
                port_bindings={own: (LOOPBACK.host, port or None) for own, port in ports.items()},
                **confinement(),
                **host,
            ),
        }
        name = f"{engine.name}-{role}-{next(self._numbers[role])}"
        self._containers[ip] = Container(engine, role, name, options)
        return self._containers[ip]

    def _drop_containers(self) -> None:
        """Stops following them, or the last to be removed would complain about the others."""
        for container in self._containers.values():
            container.drop()


class Network:
    """A cluster's private network, whose addresses it hands out itself.

    Left to the engine, a new container takes the address of the last that died. A worker would then
    pass for another's replacement, and a restarted coordinator might not be where it is looked for.
    The caller lets in one thread at a time.
    """

    def __init__(self, engine: DockerEngine) -> None:
        self._subnet = engine.change(lambda: _create_network(engine), "make a network").result()
        self.coordinator = str(self._subnet[_COORDINATOR])
        self._places = range(_FIRST_WORKER, self._subnet.num_addresses - 1)
        self._turns = itertools.cycle(self._places)

    def next_worker(self, taken: Collection[str]) -> str:
        for place in itertools.islice(self._turns, len(self._places)):
            if (address := str(self._subnet[place])) not in taken:
                return address
        raise ResourceExhaustedError(
            f"The network {self._subnet} has no address for another worker. Give the Docker engine "
            f"larger subnets with its `default-address-pools` setting."
        )


def _create_network(engine: DockerEngine) -> ipaddress.IPv4Network:
    for _ in range(_SUBNET_TRIES - 1):
        with contextlib.suppress(APIError):  # Somebody else may take the subnet in between.
            return _claim_a_subnet(engine)
    return _claim_a_subnet(engine)


def _claim_a_subnet(engine: DockerEngine) -> ipaddress.IPv4Network:
    """Only the engine knows a free subnet, but it lets us pick addresses only in one we named."""
    api = engine.api
    trial = api.create_network(engine.name, labels=engine.labels)["Id"]
    pools = api.inspect_network(trial)["IPAM"]["Config"]
    api.remove_network(trial)
    subnet = ipaddress.IPv4Network(next(p["Subnet"] for p in pools if ":" not in p["Subnet"]))
    pool = IPAMPool(subnet=str(subnet), gateway=str(subnet[_GATEWAY]))
    api.create_network(engine.name, ipam=IPAMConfig(pool_configs=[pool]), labels=engine.labels)
    return subnet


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
