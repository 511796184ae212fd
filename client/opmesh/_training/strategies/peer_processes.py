"""The other processes of a multi-worker script, as this one meets them and leaves them."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import time
import weakref
from typing import Any

from opmesh._cluster.multi_worker import MultiWorkerProcess
from opmesh._functions.calls import Call
from opmesh._functions.internal import result_or_error
from opmesh._serialization import pickling
from opmesh._session.ambient import executor_scope
from opmesh._session.client import Client, exception_for
from opmesh._session.executor import Executor
from opmesh._tensor import scope
from opmesh._training.controller.controller import COLLECTIVE_TIMEOUT, TrainingController
from opmesh._training.controller.replica_calls import POLL_SECONDS, internal_calls
from opmesh._training.protocol.failures import UNAVAILABLE
from opmesh._training.protocol.messages import RankAssignment
from opmesh._training.replica import service
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.collective_errors import who_said_what, without_advice
from opmesh_runtime.base.device_spec import host_of, short_task
from opmesh_runtime.base.errors import CancelledError, FailedPreconditionError, OpmeshError

#: What a loss means for a multi-worker script.
LOSS = (
    "A process of this job has ended or was lost: start them all again, and restore a checkpoint."
)

# How long a process that leaves waits for the others to receive what it has sent.
_EXIT_SECONDS = 30.0


class PeerProcesses:
    """One client's way to the job's other processes. The user's thread owns it."""

    def __init__(self, job: MultiWorkerProcess, client: Client, key: int) -> None:
        self._tasks, self._client = job.tasks, client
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
        deadline = time.monotonic() + _EXIT_SECONDS
        for task, host in zip(self._tasks, self._assignment.devices, strict=True):
            if host != self._host.name and (left := deadline - time.monotonic()) > 0:
                peer = self._client.peer(task.endpoint)
                with contextlib.suppress(OpmeshError):
                    internal_calls.run(peer.device(host), service.finish_moving, timeout=left)
                # Closing would otherwise wait for it, though it may be lost with the coordinator.
                if time.monotonic() >= deadline:
                    peer.link.end(CancelledError(f"{short_task(task.name)} does not answer."))

    def _explain(self, error: common_pb2.Error) -> BaseException:
        if error.code == UNAVAILABLE:
            self._lost = True
            error.message = f"{LOSS} {without_advice(error.message)}"
            error.ClearField("pickled_exception")
        return exception_for([error])


def _dump(value: Any) -> bytes:
    with scope.entered(None):
        return pickle.dumps(pickling.freeze(pickling.take_apart(value, "A replica's value")))


def _load(data: bytes) -> Any:
    with scope.entered(None):
        return pickling.put_together(pickle.loads(data), local=True)
