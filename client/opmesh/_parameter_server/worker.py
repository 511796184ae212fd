"""One worker of a scheduler, as the client drives it."""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import Any

from opmesh._execution.exceptions import pickle_exception
from opmesh._functions.calls import Call
from opmesh._functions.reference import Ref
from opmesh._parameter_server import desk, serving
from opmesh._parameter_server.jobs import Job
from opmesh._session.peer import Device
from opmesh._training.controller.arguments import RunArguments
from opmesh._training.controller.calls import shipment_of
from opmesh._training.controller.controller import TrainingController
from opmesh._training.controller.per_replica import ReplicaLayout
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.cancellation import current_token
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.ids import random_id

#: A packed result, whose tensors have all been brought here, or an error.
Outcome = tuple[bytes, list[Any]] | OpmeshError


class Worker:
    """One start of a process. The dispatcher's lock guards it, but for `attempt`."""

    def __init__(self, device: Device, scheduler: int, controller: TrainingController) -> None:
        self.id, self.device = random_id(), device
        self.job: Job | None = None
        #: The resources that it has been asked to make.
        self.resources: set[int] = set()
        self._scheduler, self._controller = scheduler, controller
        self._desk: Ref[desk.Desk] | None = None  # The thread of its job owns this.

    @property
    def lost(self) -> bool:
        """Decided by its link alone: an error that names another task says nothing of this one."""
        return self.device.peer.link.error is not None

    @property
    def available(self) -> bool:
        """Whether it is neither lost nor leaving."""
        return self.device.peer.parting is None

    def attempt(self, job: Job, arguments: RunArguments, alive: Collection[int]) -> Outcome:
        """On a thread of its own. It raises nothing."""
        try:
            self._controller.drain()  # Not under the job's token, which must not stop a recovery.
            for argument in arguments.per_replica:
                argument._await()
            current_token.set(job.token)
            job.running = None, time.monotonic()
            return self._run(job, arguments, alive)
        except BaseException as exception:
            return _carried(exception, job)

    def _run(self, job: Job, arguments: RunArguments, alive: Collection[int]) -> Outcome:
        if self._desk is None:
            create = Call(shipment_of(desk.create), (self._scheduler,), {}, self.device)
            self._desk = create.run_outside_lanes(math.inf)
        (order,) = arguments.orders(
            self._controller.id, 0, ReplicaLayout((self.device.name,), 0, 1), ()
        )
        with arguments.modes():
            args = (order, job.ticket, alive, job.resource, job.again)
            call = Call(arguments.shipment, args, {}, self.device)
            job.running = call, time.monotonic()
            try:
                packed = call.run_outside_lanes(math.inf)
            except BaseException:
                if call.settled.error is None:
                    raise
                return error_codec.from_proto(call.take_error())
        return serving.bring(*packed)


def _carried(exception: BaseException, job: Job) -> OpmeshError:
    """An error that is raised again as the exception's own class, and holds no frames."""
    if isinstance(exception, OpmeshError):
        return error_codec.fresh(exception)
    error = error_codec.to_proto(OpmeshError(f"{job.name} could not be started: {exception!r}"))
    error.pickled_exception = pickle_exception(exception)
    return error_codec.from_proto(error)
