"""`om.Scheduler`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from opmesh._functions.future import Future
from opmesh._parameter_server import desk
from opmesh._parameter_server.dispatcher import Dispatcher
from opmesh._parameter_server.jobs import ScheduledFuture
from opmesh._parameter_server.resources import PerWorker
from opmesh._parameter_server.strategy import ParameterServerStrategy
from opmesh._tensor import scope
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.shipments import Shipments, managers_of
from opmesh._training.data.pipeline import InputContext

T = TypeVar("T")


class Scheduler:
    """Runs functions on whichever worker is free, against the state on the parameter servers.

    A function's failure is raised once, by the next `schedule`, `join` or `done`, and cancels the
    functions that are still queued. If a worker is lost, its function runs again on another, and
    each of its updates and assignments is still applied once. Ctrl-C in a wait for functions
    cancels all that have not ended.

    Example:
        >>> scheduler = om.Scheduler(om.ParameterServerStrategy())
        >>> futures = [scheduler.schedule(pow, 2, n) for n in range(3)]
        >>> scheduler.join()
        >>> [future.result() for future in futures]
        [1, 2, 4]
    """

    def __init__(self, strategy: ParameterServerStrategy) -> None:
        if not isinstance(strategy, ParameterServerStrategy):
            raise TypeError(
                f"om.Scheduler takes an om.ParameterServerStrategy, not {type(strategy).__name__}. "
                "With any other strategy, use strategy.run."
            )
        self._strategy = strategy  # Kept alive for as long as functions may run.
        self._dispatcher = Dispatcher(strategy._controller, strategy._bundles)
        strategy._dispatchers.add(self._dispatcher)
        name = desk.DeskName(self._dispatcher.id, strategy._controller.id)
        self._shipments = Shipments(
            "A scheduler",
            lambda fn: functools.partial(desk.execute, name, fn),
            strategy._shipments.followed,
        )

    def __repr__(self) -> str:
        return f"<Scheduler of {self._strategy!r}: {'idle' if self._dispatcher.idle else 'busy'}>"

    def schedule(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queues `fn(*args, **kwargs)` for the next free worker, and returns at once.

        A replicated object's handle arrives as the worker's working copy, a per-worker resource as
        its own, a distributed batch whole, a future as its result, and anything else as a copy.
        """
        with scope.entered(None):
            arguments = RunArguments(self._shipments.of(fn), args, kwargs)
            arguments.settings = self._strategy._originals.changes(arguments.stateful)
            managers = managers_of(fn)
            job = self._dispatcher.submit(arguments)
        for manager in managers:
            job.obey(manager)
        return ScheduledFuture(job, self._dispatcher.interrupt)

    def join(self) -> None:
        """Waits for every scheduled function, and raises a failure that has not been reported."""
        self._dispatcher.drain()
        self._dispatcher.raise_failure()

    def done(self) -> bool:
        """Whether every scheduled function has ended. It raises as `join` does."""
        idle = self._dispatcher.idle
        self._dispatcher.raise_failure()
        return idle

    def per_worker(self, fn: Callable[[InputContext], T]) -> PerWorker[T]:
        """Makes a resource on each worker with `fn(ctx)`, also on those that join or restart.

        `ctx` has `.input_pipeline_id`, `.num_input_pipelines` and `.num_replicas`. The resource
        need not be picklable. A failure of `fn` is reported like a scheduled function's.
        """
        with scope.entered(None):
            resource = PerWorker(self._dispatcher.id, fn, self._shipments.ship(fn), self.per_worker)
            self._dispatcher.add_resource(resource)
        return resource
