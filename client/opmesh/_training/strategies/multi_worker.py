"""`om.MultiWorkerMirroredStrategy`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from opmesh._cluster.multi_worker import MultiWorkerProcess, join
from opmesh._cluster.resolver import ClusterResolver, role_of
from opmesh._session.ambient import current_client
from opmesh._tensor import scope
from opmesh._training.controller.device_selector import DeviceSelector
from opmesh._training.controller.per_replica import ReplicaLayout, ReplicaValue
from opmesh._training.protocol.messages import RankAssignment
from opmesh._training.strategies.peer_processes import LOSS, PeerProcesses
from opmesh._training.strategies.strategy import H, Strategy, options_for
from opmesh_runtime.base.device_spec import host_of

# Far from the group keys that people choose. Each strategy has a range, from its ordinal.
_FIRST_KEY = 1 << 62
_KEYS_EACH = 1 << 32


class MultiWorkerMirroredStrategy(Strategy):
    """Data-parallel training in which every process runs the same script, as under torchrun.

    Each process starts its own services and drives its own replicas. It returns once all have come.
    All must then make the same calls in the same order, and a lost one raises UnavailableError in
    the rest. With no cluster, or in an evaluator, it uses this process's devices and no others.

    Args:
        resolver: This process's place. By default it comes from `TF_CONFIG`, or from torchrun.
        exact: As for `MirroredStrategy`.
        timeout: As for `MirroredStrategy`.

    Example:
        >>> strategy = om.MultiWorkerMirroredStrategy()
        >>> model, opt = strategy.replicate(model, torch.optim.AdamW(model.parameters()))
        >>> for batch in strategy.distribute(loader):
        ...     losses = strategy.run(step, model, opt, batch)
    """

    def __init__(
        self,
        resolver: ClusterResolver | None = None,
        *,
        exact: bool = True,
        timeout: float | None = 1800,
    ) -> None:
        if resolver is None:
            resolver = ClusterResolver.from_env()
        elif not isinstance(resolver, ClusterResolver):
            raise TypeError(
                f"`resolver` must be an om.ClusterResolver, not {type(resolver).__name__}."
            )
        role = role_of(resolver)
        self._shared = None if role is None else MultiWorkerSelector(join(role))
        options = options_for(exact, timeout)
        if self._shared is None:
            own = list(current_client().engine.devices)
            super().__init__(DeviceSelector([scope.resolve(n) for n in _gpus(own) or own]), options)
        else:
            options.first_rank, options.loss_advice = self._shared.first_rank, LOSS
            super().__init__(self._shared, options)
            self._shared.peers.watch(self._controller)

    def barrier(self) -> None:
        """Waits for every queued run, and for every process to call it."""
        super().barrier()
        self._meet("strategy.barrier")

    def _all_parts(self, parts: list[ReplicaValue]) -> list[ReplicaValue]:
        if self._shared is None:
            return parts
        everyone = self._shared.peers.exchange("strategy.reduce or strategy.gather", parts)
        return [part for theirs in everyone for part in theirs]

    def _install(self, objects: Any, kind: type[H]) -> list[H]:
        super().barrier()
        self._meet("strategy.replicate or strategy.variable")
        return super()._install(objects, kind)

    def _meet(self, purpose: str) -> None:
        if self._shared is not None:
            self._shared.agree_to_free(purpose, self._controller.dropped)


class MultiWorkerSelector(DeviceSelector):
    """This process's replicas, among those of all the processes of a job."""

    shared = True

    def __init__(self, job: MultiWorkerProcess) -> None:
        client, self.process = current_client(), job.role.process
        offered = [_gpus(task.devices) or [host_of(task.name)] for task in job.tasks]
        peer = client.peer(job.tasks[self.process].endpoint)
        super().__init__([peer.device(name) for name in offered[self.process]])
        self._all = tuple(itertools.chain(*offered))
        self.first_rank = sum(map(len, offered[: self.process]))
        self._id = _FIRST_KEY + next(job.ordinals) * _KEYS_EACH
        self._keys = itertools.count(self._id + 1)
        self._agreed: list[int] = []
        known = (work for work in list(client.pending_work) if isinstance(work, PeerProcesses))
        self.peers = next(known, None) or PeerProcesses(job, client, self._id)

    def controller_id(self) -> int:
        """The same in every process, since a replicated object may hold another's handle."""
        return self._id

    def exchange(self, value: Any, purpose: str = "next(input)") -> list[Any]:
        return self.peers.exchange(purpose, value)

    def agree_to_free(self, purpose: str, dropped: deque[int]) -> None:
        """Call it with no run queued, so that the next one frees the same objects everywhere.

        Handles die at different times in different processes, but replicas must stay alike.
        """
        own = set(dropped.copy())
        for key in own.intersection(*self.peers.exchange(purpose, own)):
            dropped.remove(key)
            self._agreed.append(key)

    def keys_to_free(self, dropped: deque[int]) -> list[int]:
        agreed, self._agreed = self._agreed, []
        return agreed

    def layout(self, devices: Sequence[str]) -> ReplicaLayout:
        return ReplicaLayout(tuple(devices), self.first_rank, len(self._all))

    def assign(self, devices: Sequence[str], timeout: float, exact: bool) -> list[RankAssignment]:
        key = next(self._keys)
        return [
            RankAssignment(key, rank, self._all, True, timeout, (name,), exact)
            for rank, name in enumerate(devices, self.first_rank)
        ]


def _gpus(devices: Sequence[str]) -> list[str]:
    return [name for name in devices if ":GPU:" in name]
