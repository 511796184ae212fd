"""How the ranks of a job are laid out on workers. Pure functions.

Each rank has a device: a GPU if the cluster has any, and else a CPU. Workers that share a machine
make one node, since scripts count on local ranks sharing their files and seeing each other's GPUs.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from opmesh_protos.v1.coordinator_pb2 import Node
from opmesh_protos.v1.jobs_pb2 import Holding, JobRecord
from opmesh_runtime.membership.view import TaskInfo


def slots_of(tasks: Sequence[TaskInfo], on_gpus: bool = False) -> Counter[str]:
    """For how many ranks each has room, by its name."""

    def count(kind: str) -> Counter[str]:
        return Counter(t.name for t in tasks for name in t.devices if f"/device:{kind}:" in name)

    return count("GPU") or count("GPU" if on_gpus else "CPU")


def running_nodes(job: JobRecord) -> dict[str, list[Holding]]:
    """By machine, the job's workers on those whose ranks have yet to end."""
    running = {h.machine.id for h in job.holdings if h.claim.script and not h.exited}
    return {id: holdings for id, holdings in _by_machine(job).items() if id in running}


def lay_out(job: JobRecord) -> Iterator[tuple[Holding, Node]]:
    """Each node, with the worker that starts it: the first on its machine."""
    machines = _by_machine(job)
    # Workers on one machine may offer the same GPU.
    gpus = [
        list(dict.fromkeys(g for h in each for g in h.machine.gpus)) for each in machines.values()
    ]
    sizes = [
        len(own) or sum(h.slots for h in each)
        for own, each in zip(gpus, machines.values(), strict=True)
    ]
    world = min(sum(sizes), job.spec.max_ranks or sum(sizes))
    firsts = [first for first in itertools.accumulate(sizes, initial=0) if first < world]
    for index, (first, holdings) in enumerate(zip(firsts, machines.values(), strict=False)):
        ranks = min(sizes[index], world - first)
        node = Node(
            index=index,
            nodes=len(firsts),
            first_rank=first,
            ranks=ranks,
            world_size=world,
            master=job.holdings[0].worker.address,
            master_port=job.holdings[0].machine.port,
            gpus=gpus[index][:ranks],
            restarts=job.restarts,
            max_restarts=job.spec.restarts,
        )
        yield holdings[0], node


def _by_machine(job: JobRecord) -> dict[str, list[Holding]]:
    machines: dict[str, list[Holding]] = {}
    for holding in job.holdings:
        machines.setdefault(holding.machine.id, []).append(holding)
    return machines
