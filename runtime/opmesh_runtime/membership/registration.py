"""A worker's presence at the coordinator."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base.errors import (
    AbortedError,
    CancelledError,
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import job_and_index
from opmesh_runtime.rpc.calls import ReconnectingStream

_log = logging.getLogger(__name__)

_RETIRED_KEPT = 256
_LEAVE_SECONDS = 5.0


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker brings to the cluster."""

    job: str
    #: None takes the lowest index that is free.
    index: int | None
    address: str
    devices: tuple[tuple[str, int], ...]
    versions: common_pb2.Versions


class RegistrationListener(Protocol):
    """The worker, as its registration sees it. Calls come one at a time, on its thread."""

    #: Random, and the same for its whole life.
    process: int

    def activate(self, endpoint: common_pb2.Endpoint) -> None:
        """Starts to serve under this name and incarnation. It is not active when this is called."""

    def deactivate(self, reason: str, spare: bool) -> None:
        """Drops all state. Unless it is a spare, it will soon be activated again."""

    def registered_again(self) -> None:
        """It keeps its incarnation, but the coordinator may have forgotten what it was told."""

    def contexts_listed(self, ids: Collection[int]) -> None:
        """Takes the whole list of live contexts. One that is missing may yet come back."""

    def context_ended(self, id: int) -> None: ...


class Registration:
    """A worker's stream to the coordinator, which waits for it and outlasts its restarts.

    Attributes:
        registered: Gives the worker's endpoint once it is first active, or the refusal. One that
            is a spare from the start has no task.
        failed: Fails if the coordinator refuses the worker, then or later. The worker must stop.
    """

    def __init__(
        self, directory: Directory, info: WorkerInfo, worker: RegistrationListener
    ) -> None:
        self._directory = directory
        self._info = info
        self._worker = worker
        self.registered: Promise[common_pb2.Endpoint] = Promise()
        self.failed: Promise[None] = Promise()
        self._call: ReconnectingStream[coordinator_pb2.RegisterResponse] = ReconnectingStream(
            "opmesh-registration", directory.peer, self._open, self._receive, self._on_break
        )
        # Owned by the call's thread.
        self._incarnation = 0
        self._active = False  # Whether the worker serves as that incarnation.
        self._spare = False
        self._last_index: int | None = None
        self._retired: deque[int] = deque(maxlen=_RETIRED_KEPT)

    def start(self) -> None:
        """Begins to register, without waiting."""
        self._call.start()

    def leave(self) -> None:
        """Like `close`, but the coordinator, unless it is away, hears that this is no fault."""
        request = coordinator_pb2.ResignRequest(process=self._worker.process)
        with contextlib.suppress(OpmeshError):
            self._directory.call(self._directory.stub.Resign, request, _LEAVE_SECONDS)
        self.close()

    def close(self) -> None:
        """Leaves the cluster."""
        self._call.close()

    def _open(self) -> Any:
        info = self._info
        if not self._active:  # The last that it offered may have been taken, and lost unheard.
            self._incarnation = random_id()
        request = coordinator_pb2.RegisterRequest(
            job=info.job,
            index=info.index,
            last_index=self._last_index,
            resume=self._active,
            incarnation=self._incarnation,
            address=info.address,
            devices=[coordinator_pb2.DeviceCount(type=t, count=n) for t, n in info.devices],
            versions=info.versions,
            process=self._worker.process,
            spare=self._spare,
            retired=self._retired,
        )
        return self._directory.stub.Register(request, metadata=self._directory.credentials.metadata)

    def _receive(self, response: coordinator_pb2.RegisterResponse) -> None:
        if response.HasField("endpoint"):
            if not self._active or response.endpoint.incarnation != self._incarnation:
                self._activate(response.endpoint)
            else:
                self._worker.registered_again()
        elif response.spare and not self._spare:
            _log.info("This worker was left out of the server_def, and waits as a spare")
            self._spare = True
            self._retire("it was removed from the cluster")
            self.registered.resolve(common_pb2.Endpoint(address=self._info.address))
        for id in response.ended_contexts:
            self._worker.context_ended(id)
        self._worker.contexts_listed(frozenset(response.live_contexts))

    def _activate(self, endpoint: common_pb2.Endpoint) -> None:
        self._spare = False
        if self._active:
            self._retire("it was given another task")
        job, self._last_index = job_and_index(endpoint.task)
        if job != self._info.job or self._info.index not in (None, self._last_index):
            self._info = dataclasses.replace(self._info, job=job, index=None)
        self._worker.activate(endpoint)
        self._incarnation, self._active = endpoint.incarnation, True
        if not self.registered.resolve(endpoint):
            _log.info("Serving afresh as %s", endpoint.task)

    def _retire(self, reason: str) -> None:
        self._retired.append(self._incarnation)
        self._active = False
        self._worker.deactivate(reason, self._spare)

    def _on_break(self, error: OpmeshError) -> bool:
        if isinstance(error, AbortedError):
            _log.warning("%s", error)
            self._spare = False
            try:
                self._retire("it was cut off, and has started afresh")
                return True
            except Exception as failure:
                error = OpmeshError(f"The worker could not start afresh: {failure!r}")
        elif isinstance(error, UnavailableError | CancelledError) or (
            # A restart with the wrong token, or another service at its address, may be put right.
            isinstance(error, UnauthenticatedError | UnimplementedError) and self.registered.done
        ):
            return True
        self.registered.fail(error)
        self.failed.fail(error)
        return False
