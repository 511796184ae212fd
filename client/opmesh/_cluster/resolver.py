"""`om.ClusterResolver`, and what it says this process must start in a multi-worker job."""

from __future__ import annotations

import ipaddress
import os
from dataclasses import dataclass
from typing import NamedTuple

from opmesh_runtime.base.device_spec import check_job, task_name
from opmesh_runtime.base.limits import MAX_INDEX
from opmesh_runtime.membership.cluster_file import normalize_job, normalize_jobs, read_tf_config
from opmesh_runtime.membership.spec import ClusterSpec, Jobs, task_index
from opmesh_runtime.rpc.address import Address, is_loopback, local_ip
from opmesh_runtime.rpc.interfaces import outward_ip
from opmesh_runtime.service.flags import integer


class ClusterResolver:
    """A cluster, and which of its tasks this process is. The task need not be in the cluster.

    Example:
        >>> resolver = om.ClusterResolver({"worker": ["a:7471", "b:7471"]}, "worker", 1)
        >>> resolver.num_workers, resolver.is_chief
        (2, False)
    """

    def __init__(
        self,
        cluster_spec: ClusterSpec | Jobs | None = None,
        task_type: str | None = None,
        task_id: int | None = None,
    ) -> None:
        given = ClusterSpec({} if cluster_spec is None else cluster_spec)
        self._cluster_spec = normalize_jobs(given)
        jobs = self._cluster_spec.as_dict()
        task_type = task_type.strip() if isinstance(task_type, str) else task_type
        self._task_type = None if task_type is None else normalize_job(check_job(task_type), jobs)
        self._task_id = None if task_id is None else task_index(task_id, "This process")
        if self._task_type == "chief" and task_id is None:  # There is only one.
            self._task_id = next(iter(jobs.get("chief", ())), None)
        if len(jobs.get("chief", ())) > 1:
            raise ValueError(
                f"The job 'chief' has {len(jobs['chief'])} tasks, and may have only one. "
                f"Move the others to the job 'worker'."
            )
        #: The (job, index) of each task that trains, the chief first.
        self._workers = [(job, index) for job in ("chief", "worker") for index in jobs.get(job, ())]
        #: Where the chief is to host the coordinator, if that is known.
        self._coordinator = next((jobs[job][index] for job, index in self._workers), None)
        #: Whether that is the address of torchrun's store instead, which is told the real port.
        self._through_store = False
        #: Set only under torchrun.
        self._local_rank: int | None = None
        self._local_size: int | None = None

    @classmethod
    def from_env(cls) -> ClusterResolver:
        """Reads `TF_CONFIG`, or else torchrun's variables. With neither, the cluster is empty."""
        try:
            config = read_tf_config(os.environ.get("TF_CONFIG", ""))
            resolver = cls(config.cluster, config.task_type, config.task_id)
        except ValueError as problem:
            raise ValueError(f"Bad TF_CONFIG: {problem}") from None
        if config.cluster or config.task_type or not (_text("RANK") or _text("WORLD_SIZE")):
            return resolver
        size = _number("WORLD_SIZE", 1, 2**20)
        resolver = cls(None, "worker", _number("RANK", 0, size - 1))
        resolver._workers = [("worker", index) for index in range(size)]
        if _text("MASTER_ADDR"):
            resolver._through_store = _text("TORCHELASTIC_USE_AGENT_STORE") == "True"
            # With no store there yet, the script's own process group may want MASTER_PORT.
            resolver._coordinator = _at_master(0 if resolver._through_store else 1)
        if _text("LOCAL_RANK"):
            resolver._local_rank = _number("LOCAL_RANK", 0, MAX_INDEX)
        if _text("LOCAL_WORLD_SIZE"):
            resolver._local_size = _number("LOCAL_WORLD_SIZE", 1, 2**20)
        return resolver

    @property
    def cluster_spec(self) -> ClusterSpec:
        """It is empty under torchrun, which does not say where the other processes are."""
        return self._cluster_spec

    @property
    def task_type(self) -> str | None:
        """This process's job."""
        return self._task_type

    @property
    def task_id(self) -> int | None:
        """This process's index in its job."""
        return self._task_id

    @property
    def is_chief(self) -> bool:
        """Whether this is the task of the job "chief" or, if there is none, the first worker."""
        return self._workers[:1] == [(self._task_type, self._task_id)]

    @property
    def num_workers(self) -> int:
        """How many tasks the jobs "chief" and "worker" have together."""
        return len(self._workers)

    def __repr__(self) -> str:
        return (
            f"<ClusterResolver task_type={self._task_type!r} task_id={self._task_id} "
            f"num_workers={self.num_workers}>"
        )


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, lowest: int, highest: int) -> int:
    if not _text(name):
        raise ValueError(
            f"{name} is not set, though others of torchrun's variables are. "
            f"Start the script with torchrun, or set TF_CONFIG."
        )
    try:
        return integer(lowest, highest)(_text(name))
    except ValueError as problem:
        raise ValueError(f"Bad {name}: {problem}") from None


def _at_master(offset: int) -> str:
    port = _number("MASTER_PORT", 1, 65535 - offset) + offset
    try:
        return str(Address.parse(str(Address(_text("MASTER_ADDR").strip("[]"), port))))
    except ValueError:
        raise ValueError(
            f"Bad MASTER_ADDR: {_text('MASTER_ADDR')!r} is not a host's name or IP address."
        ) from None


class Binding(NamedTuple):
    """Where a service listens, and the address by which others know it."""

    listen: Address
    advertise: Address


@dataclass(frozen=True)
class ProcessRole:
    """One process's part in a multi-worker job."""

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
        """The binding of a service that others know by that address, if any. It looks names up."""
        spread = self.neighbours < len(self.tasks)
        port = 0 if address is None else address.port
        try:
            ip = local_ip(address or self.coordinator, own=address is not None, prefer_ipv6=False)
        except OSError:  # Something in between forwards it here.
            known = address or Address(outward_ip(allow_ipv6=True), 0)
            return Binding(Address(_everywhere(known.host), port), known)
        if spread and is_loopback(ip) and _is_name((address or self.coordinator).host):
            # A machine often takes its own name for a loopback address, as the others do not.
            outward = Address(outward_ip(allow_ipv6=True), port)
            return Binding(Address(_everywhere(outward.host), port) if port else outward, outward)
        exact = address if address is not None and port else Address(ip, 0)
        return Binding(exact, exact)


def role_of(resolver: ClusterResolver) -> ProcessRole | None:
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
    return ProcessRole(tasks, process, coordinator, address, neighbours, rank, through_store)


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
    return "localhost" if not _is_name(host) and is_loopback(host) else host


def _is_name(host: str) -> bool:
    """Whether it may stand for different addresses on different machines."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


def _everywhere(host: str) -> str:
    return "::" if ":" in host else "0.0.0.0"
