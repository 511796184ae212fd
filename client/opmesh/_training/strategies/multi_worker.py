"""`om.MultiWorkerMirroredStrategy`, and how each of its processes meets the others."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from opmesh._cluster.multi_worker import MultiWorkerProcess, join
from opmesh._cluster.resolver import ClusterResolver, role_of
from opmesh._functions.calls import Call
from opmesh._functions.internal import result_or_error
from opmesh._serialization import pickling
from opmesh._session.ambient import current_client, executor_scope
from opmesh._session.client import Client, exception_for
from opmesh._session.executor import Executor
from opmesh._tensor import scope
from opmesh._training.controller.controller import COLLECTIVE_TIMEOUT, TrainingController
from opmesh._training.controller.device_selector import DeviceSelector
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh._training.controller.replica_calls import POLL_SECONDS, internal_calls
from opmesh._training.protocol.failures import UNAVAILABLE
from opmesh._training.protocol.messages import RankAssignment
from opmesh._training.replica import service
from opmesh._training.strategies.strategy import H, Strategy, options_for
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.collective_errors import who_said_what, without_advice
from opmesh_runtime.base.device_spec import host_of, short_task
from opmesh_runtime.base.errors import (
    CancelledError,
    FailedPreconditionError,
    OpmeshError,
)
from opmesh_runtime.base.retry import Backoff

#: What a loss means for a multi-worker script.
LOSS = (
    "A process of this job has ended or was lost: start them all again, and restore a checkpoint."
)

# How long a process that leaves waits for the others to receive what it has sent.
_EXIT_SECONDS = 30.0
# Far from the group keys that people choose. Each strategy has a range, from its ordinal.
_FIRST_KEY = 1 << 62
_KEYS_EACH = 1 << 32


class MultiWorkerMirroredStrategy(Strategy):
    """Data-parallel training in which every process runs the same script, as under torchrun.

    It returns once all processes have come. With no cluster, or in an evaluator, it uses this
    process's devices and no others.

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


class PeerProcesses:
    """One client's way to the job's other processes. The user's thread owns it."""

    def __init__(self, job: MultiWorkerProcess, client: Client, key: int) -> None:
        self._tasks = job.tasks
        hosts = tuple(host_of(task.name) for task in job.tasks)
        rank = job.role.process
        self._assignment = RankAssignment(
            key, rank, hosts, True, COLLECTIVE_TIMEOUT, (hosts[rank],)
        )
        self._host = client.peer(job.tasks[rank].endpoint).device(hosts[rank])
        self._numbers = itertools.count()
        self._executor = Executor()
        self._controllers: weakref.WeakSet[TrainingController] = weakref.WeakSet()
        self._latest: TrainingController | None = None
        self._lost = False
        client.pending_work.add(self)

    def watch(self, controller: TrainingController) -> None:
        self._controllers.add(controller)
        self._latest = controller  # The others may need its replicas after the script drops it.

    def exchange(self, purpose: str, value: Any) -> list[Any]:
        """Each process's value, in order. `purpose` names the call, which all must be making."""
        if len(self._tasks) == 1:
            return [value]
        data = _dump((purpose, value))
        arguments = (self._assignment, next(self._numbers), data)
        with scope.entered(None), executor_scope(self._executor):
            call = Call(internal_calls.serialized(service.exchange), arguments, {}, self._host)
            call.submit()
        try:
            while not call.settled.wait(POLL_SECONDS):
                for controller in list(self._controllers):
                    controller.keep_up()
        except BaseException:
            call.cancel(CancelledError("The wait for the other processes was interrupted."))
            raise
        answer = result_or_error(call)
        if isinstance(answer, common_pb2.Error):
            raise self._explain(answer)
        purposes, values = zip(*map(_load, answer), strict=True)
        if len(set(purposes)) > 1:
            names = (short_task(task.name) for task in self._tasks)
            raise FailedPreconditionError(
                "Every process must make the same calls on a MultiWorkerMirroredStrategy, in one "
                f"order, but {who_said_what(zip(names, purposes, strict=True))}."
            )
        return list(values)

    def drain(self) -> None:
        """It queues nothing of its own."""

    def settle(self) -> None:
        """Does what the others' last calls need of this process, before its worker goes.

        A collective that has ended here may not have ended there, and a loss would fail it.
        """
        controllers = list(self._controllers)
        for controller in controllers:
            controller.keep_up(drain=True)
        if self._lost or any(controller.failed_for_good for controller in controllers):
            return
        with contextlib.suppress(OpmeshError):
            internal_calls.run(self._host, _await_partners, timeout=_EXIT_SECONDS)

    def _explain(self, error: common_pb2.Error) -> BaseException:
        if error.code == UNAVAILABLE:
            self._lost = True
            error.message = f"{LOSS} {without_advice(error.message)}"
            error.ClearField("pickled_exception")
        return exception_for([error])


def _await_partners() -> None:
    """On a script's worker. Waits for the others to end the collectives that have ended here."""
    client = current_client()
    latest = set(client.engine.collectives.latest.copy())
    for endpoint in client.engine.collectives.partners():
        if endpoint.context != client.context.id:
            with contextlib.suppress(OpmeshError):  # It may have left already.
                host = client.peer(endpoint).device(host_of(endpoint.task))
                internal_calls.run(host, _finish, latest)


def _finish(keys: set[tuple[int, int]]) -> None:
    for _ in Backoff(0.01):
        if not current_client().engine.collectives.is_in_any(keys):
            return


def _dump(value: Any) -> bytes:
    with scope.entered(None):
        return pickle.dumps(pickling.freeze(pickling.take_apart(value, "A replica's value")))


def _load(data: bytes) -> Any:
    with scope.entered(None):
        return pickling.put_together(pickle.loads(data), local=True)
