"""`om.ClusterResolver`: this process's place in a job whose processes all run one script."""

from __future__ import annotations

import os

from opmesh_runtime.base.device_spec import check_job
from opmesh_runtime.base.limits import MAX_INDEX
from opmesh_runtime.membership.cluster_file import normalize_job, normalize_jobs, read_tf_config
from opmesh_runtime.membership.spec import ClusterSpec, Jobs, task_index
from opmesh_runtime.rpc.address import Address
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
        self._cluster_spec = normalize_jobs(
            ClusterSpec({} if cluster_spec is None else cluster_spec)
        )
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
