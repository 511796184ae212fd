"""A coordinator and workers, each in a container of its own."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import os
from collections.abc import Collection, Sequence
from typing import Any

from docker.errors import APIError
from docker.types import DeviceRequest, IPAMConfig, IPAMPool, Mount

from opmesh._cluster.containers.container import (
    COORDINATOR_PORT,
    METRICS_PORT,
    WORKER_PORT,
    Container,
)
from opmesh._cluster.containers.engine import DockerEngine, check_runnable, confinement
from opmesh._cluster.launcher import LOOPBACK, ClusterLauncher, LaunchedService
from opmesh._cluster.processes import service_variables, without_tls
from opmesh_runtime.base.device_spec import parse_devices
from opmesh_runtime.base.errors import ResourceExhaustedError
from opmesh_runtime.rpc.address import Address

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
            for name, value in without_tls(os.environ).items()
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
