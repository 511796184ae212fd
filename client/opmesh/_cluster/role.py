"""Works out what one process of a multi-worker job starts, and where that listens."""

from __future__ import annotations

import ipaddress
import os
from dataclasses import dataclass
from typing import NamedTuple

from opmesh._cluster.interfaces import outward_ip
from opmesh._cluster.resolver import ClusterResolver
from opmesh_runtime.base.device_spec import task_name
from opmesh_runtime.rpc.address import Address, local_ip


class Binding(NamedTuple):
    listen: Address
    advertise: Address


@dataclass(frozen=True)
class Role:
    """One process's part in a job."""

    #: The full names of the tasks that train, the chief first.
    tasks: tuple[str, ...]
    #: This process's place among those.
    process: int
    coordinator: Address
    #: Its worker's, where port 0 is any. None under torchrun, which gives no addresses.
    address: Address | None
    #: How many of the job's processes are on this machine.
    neighbours: int
    local_rank: int | None
    #: Whether `coordinator` has the port of torchrun's store, where the real one is announced.
    through_store: bool = False

    def binding(self, address: Address | None) -> Binding:
        """For a service that the others know by that address, or by none. It looks names up."""
        spread = self.neighbours < len(self.tasks)
        port = 0 if address is None else address.port
        try:
            ip = local_ip(address or self.coordinator, own=address is not None, prefer_ipv6=False)
        except OSError:  # Something in between forwards it here.
            known = address or Address(outward_ip(allow_ipv6=True), 0)
            return Binding(Address(_everywhere(known.host), port), known)
        if spread and _is_loopback(ip) and _is_name((address or self.coordinator).host):
            # A machine often takes its own name for a loopback address, as the others do not.
            outward = Address(outward_ip(allow_ipv6=True), port)
            return Binding(Address(_everywhere(outward.host), port) if port else outward, outward)
        exact = address if address is not None and port else Address(ip, 0)
        return Binding(exact, exact)


def role_of(resolver: ClusterResolver) -> Role | None:
    """None for a process that trains with no other: it has no cluster, or is an evaluator."""
    jobs, workers = resolver.cluster_spec.as_dict(), resolver._workers
    job, index = resolver.task_type, resolver.task_id
    if not jobs and not workers:
        return None
    if job is None or index is None:
        raise ValueError(
            "With a cluster, you must also specify this process's task type and id, as in "
            'TF_CONFIG\'s "task": {"type": "worker", "index": 0}.'
        )
    if not workers:
        raise ValueError(
            f"The cluster has only the jobs {list(jobs)}. You must also specify a job 'worker' or "
            "'chief', whose tasks train."
        )
    if job == "evaluator":
        return None
    if (job, index) not in workers:
        if index in jobs.get(job, ()):
            raise ValueError(
                f"A task of the job {job!r} is no replica: only 'chief' and 'worker' train. Do not "
                "make a MultiWorkerMirroredStrategy in its process."
            )
        raise ValueError(
            f"This process is task {index} of the job {job!r}, so you must also specify that task "
            f"in the cluster, which has { ({name: list(tasks) for name, tasks in jobs.items()}) }."
        )
    if resolver._coordinator is None:
        raise ValueError(
            "MASTER_ADDR is not set, though RANK and WORLD_SIZE are. Start the script with "
            "torchrun, or set MASTER_ADDR and MASTER_PORT."
        )
    process, coordinator = workers.index((job, index)), Address.parse(resolver._coordinator)
    address = Address.parse(jobs[job][index]) if jobs else None
    if process == 0:
        address = Address(coordinator.host, 0)
    if address is not None and jobs:
        hosts = [Address.parse(jobs[name][number]).host for name, number in workers]
        neighbours = sum(_machine(host) == _machine(address.host) for host in hosts)
    else:
        local = _machine(coordinator.host) == "localhost"
        neighbours = len(workers) if local else resolver._local_size or 1
    tasks = tuple(task_name(f"/job:{name}/task:{number}") for name, number in workers)
    rank, through_store = resolver._local_rank, resolver._through_store
    return Role(tasks, process, coordinator, address, neighbours, rank, through_store)


def device_choice(gpus: int, local_rank: int | None) -> tuple[str, dict[str, str]]:
    """A worker's `--devices` on a machine with that many GPUs, and what its environment needs."""
    if not gpus:
        return "cpu:1", {}
    if local_rank is None:
        return "gpu", {}
    if local_rank >= gpus:
        raise ValueError(
            f"LOCAL_RANK is {local_rank}, but this process sees only {gpus} GPUs. "
            "Lower torchrun's --nproc-per-node."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = visible.split(",")[local_rank].strip() if visible else str(local_rank)
    return "gpu:1", {"CUDA_VISIBLE_DEVICES": chosen}


def _machine(host: str) -> str:
    return "localhost" if not _is_name(host) and _is_loopback(host) else host


def _is_loopback(host: str) -> bool:
    return host == "localhost" or ipaddress.ip_address(host).is_loopback


def _is_name(host: str) -> bool:
    """Whether it may stand for different addresses on different machines."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


def _everywhere(host: str) -> str:
    return "::" if ":" in host else "0.0.0.0"
