"""`om.ParameterServerStrategy`."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from opmesh._parameter_server import step_session
from opmesh._parameter_server.server_state import (
    ServerObject,
    ServerState,
    ServerVariable,
    live_states,
)
from opmesh._session import executor
from opmesh._session.ambient import current_client
from opmesh._tensor import scope
from opmesh._training.controller.arguments import FunctionCache
from opmesh._training.controller.device_selector import JobSelector
from opmesh._training.controller.per_replica import PerReplica
from opmesh._training.replica import service
from opmesh._training.replica.variable import ReplicaVariable
from opmesh._training.strategies.strategy import Strategy, options_for
from opmesh._training.strategies.variable import MirroredVariable
from opmesh_runtime.base.device_spec import DeviceSpec, short_task
from opmesh_runtime.base.errors import FailedPreconditionError

if TYPE_CHECKING:
    from opmesh._parameter_server.dispatcher import Dispatcher

#: How long work waits for a worker when there is none, in seconds.
WORKER_WAIT_SECONDS = 600.0


class ParameterServerStrategy(Strategy):
    """Keeps the state on the `ps` tasks, and computes on the `worker` tasks.

    `run` trains synchronously, with the result of one process. An `om.Scheduler` trains
    asynchronously. Workers may come and go. If a server is lost, make a new strategy once it is
    back, and restore a checkpoint.

    Args:
        exact: As for `MirroredStrategy`.
        timeout: How long one run or scheduled function may take, in seconds, or None.

    Example:
        >>> strategy = om.ParameterServerStrategy()
        >>> model, opt = strategy.replicate(model, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> scheduler = om.Scheduler(strategy)
        >>> for batch in strategy.distribute(loader):
        ...     loss = scheduler.schedule(step, model, opt, batch)
        >>> scheduler.join()
    """

    def __init__(self, *, exact: bool = True, timeout: float | None = 1800) -> None:
        self._servers = _find_servers()
        options = options_for(exact, timeout, elastic=True, stateless=True, min_replicas=0)
        options.wait_timeout = WORKER_WAIT_SECONDS
        super().__init__(JobSelector(current_client(), "worker"), options)
        options.min_replicas = 1  # Only a run needs a worker.
        controller = self._controller.id
        self._functions = FunctionCache(
            "strategy.run",
            lambda fn: functools.partial(
                service.execute, functools.partial(step_session.execute_run, controller, fn)
            ),
        )
        self._runs = itertools.count(1)
        self._states: weakref.WeakValueDictionary[int, ServerState] = weakref.WeakValueDictionary()
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()

    def __repr__(self) -> str:
        servers = ", ".join(map(short_task, self._servers))
        return f"<ParameterServerStrategy with state on {servers}, {self._controller.describe()}>"

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PerReplica:
        """As under any strategy. It first waits for the functions that have been scheduled."""
        for dispatcher in list(self._dispatchers):
            dispatcher.drain()
        with self._controller.paused():  # The servers need the numbers in the order of the runs.
            return super().run(fn, next(self._runs), *args, **kwargs)

    def _install(self, objects: Any, kind: Any) -> list[Any]:
        first, variable = objects[0], None
        if kind is MirroredVariable:
            assert isinstance(first, ReplicaVariable)
            variable = (first.name, first.aggregation)
            objects = [torch.nn.Parameter(first.detach(), first.requires_grad)]
        loads = dict.fromkeys(self._servers, 0)
        for other in live_states(self._states):
            for slot in other.slots.values():
                loads[slot.server] += slot.nbytes
        with scope.entered(None):
            state = ServerState(objects, loads, self._controller.dropped.append, variable)
        self._states[state.id] = state
        handle = ServerObject if variable is None else ServerVariable
        return [handle(self, state, index, type(each)) for index, each in enumerate(objects)]

    def _settle(self, scheduled_too: bool) -> None:
        """Waits, and raises a failure that has not been reported."""
        for each in (self._controller, *(self._dispatchers if scheduled_too else ())):
            if errors := executor.settle([each]):
                raise errors.pop()


def _find_servers() -> list[str]:
    """The first CPU of each `ps` task."""
    client = current_client()
    if client.engine.directory is None:
        raise FailedPreconditionError(
            "ParameterServerStrategy needs a cluster with `ps` tasks. Call om.connect() first, or "
            "start one with om.local_cluster(workers=2, ps=1)."
        )
    client.engine.directory.refresh()
    tasks = [(DeviceSpec.from_string(name), name, info) for name, info in client.tasks().items()]
    servers = sorted((task for task in tasks if task[0].job == "ps"), key=lambda t: t[0].task or 0)
    if not servers:
        raise FailedPreconditionError(
            "ParameterServerStrategy needs tasks of the job `ps`, and this cluster has none. Start "
            "some with `opmesh-worker --job ps`, or with om.local_cluster(workers=2, ps=1)."
        )
    # With none alive, resolving the first raises the error that names it.
    alive = [server for server in servers if server[2].alive] or servers[:1]
    return [
        scope.resolve(next((device for device in info.devices if ":CPU:" in device), name)).name
        for _, name, info in alive
    ]
