"""Keeps a client's context listed at the coordinator, through which workers can reach it."""

from __future__ import annotations

import logging
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import grpc

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
)
from opmesh_runtime.base.limits import MAX_LEASE_SECONDS
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.rpc import validation
from opmesh_runtime.rpc.calls import ReconnectingStream

_log = logging.getLogger(__name__)

_DETACH_SECONDS = 2.0
_SUMMON_PAUSE = 0.1

DEFAULT_LEASE = 60.0


class Attachment:
    """A client's stream to the coordinator, which keeps its context listed through restarts.

    `on_summon` gets each worker that asks to be dialled. It runs on the attachment's thread and
    must not block.

    Attributes:
        ended: Fails if the coordinator ends the context, as when its lease ran out.
    """

    def __init__(
        self,
        directory: Directory,
        context: common_pb2.Context,
        on_summon: Callable[[common_pb2.Endpoint], None],
    ) -> None:
        self._directory = directory
        self._context = context
        self._on_summon = on_summon
        self._attached: Promise[None] = Promise()
        self._closed: Promise[None] = Promise()
        self.ended: Promise[None] = Promise()
        self._call: ReconnectingStream[coordinator_pb2.AttachResponse] = ReconnectingStream(
            "opmesh-attachment", directory.peer, self._open, self._receive, self._on_break
        )

    def start(self, timeout: float) -> None:
        """Returns once the context is listed. If it raises, nothing is left running."""
        self._call.start()
        try:
            if not self._attached.wait(timeout):
                raise UnavailableError(
                    f"Cannot reach {self._directory.peer}: no answer in {timeout:g} s. "
                    f"Check that it is still running."
                )
            self._attached.result()
        except BaseException:
            self._call.close()
            raise

    def close(self) -> None:
        """Ends the context now or, if the coordinator is away, leaves that to the lease."""
        self._call.close()
        if not self._closed.resolve(None) or not self._attached.done or self._attached.error:
            return
        try:
            # Not through a promise, since closing must also work under a cancelled token.
            self._directory.stub.Detach(
                coordinator_pb2.DetachRequest(context=self._context.id),
                metadata=self._directory.credentials.metadata,
                timeout=_DETACH_SECONDS,
            )
        except (grpc.RpcError, ValueError):  # The second, if the channel is closed.
            _log.debug("Could not tell %s that the context has ended", self._directory.peer)

    def _open(self) -> Any:
        return self._directory.stub.Attach(
            coordinator_pb2.AttachRequest(context=self._context, client=this_program()),
            metadata=self._directory.credentials.metadata,
        )

    def _receive(self, response: coordinator_pb2.AttachResponse) -> None:
        self._attached.resolve(None)
        for worker in response.summons:
            self._on_summon(worker)

    def _on_break(self, error: OpmeshError) -> bool:
        if isinstance(error, UnauthenticatedError):
            return not self._attached.fail(error)
        if isinstance(error, FailedPreconditionError | InvalidArgumentError):
            self._attached.fail(error)
            self.ended.fail(error)
            return False
        return True


def this_program() -> str:
    """Tells people which client this is."""
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = "python" if script in ("", "-c", "-") else script[:100]
    text = f"{name}, pid {os.getpid()} on {socket.gethostname()}"
    return text.encode(errors="replace").decode()


def summon(
    directory: Directory, context_id: int, endpoint: common_pb2.Endpoint, timeout: float = 10.0
) -> None:
    """Asks the context's client to dial `endpoint`, and returns once the request is on its way.

    While the coordinator or the client is away it tries again, for `timeout` seconds at most.
    """
    request = coordinator_pb2.SummonRequest(context=context_id, worker=endpoint)
    backoff = Backoff(_SUMMON_PAUSE, timeout=timeout)
    while True:
        try:
            directory.call(directory.stub.Summon, request, timeout)
            return
        except UnavailableError:
            if not backoff.wait():
                raise


def lease_of(context: common_pb2.Context) -> float:
    """Checks the description, and returns its lease in seconds."""
    lease = context.lease.seconds + context.lease.nanos / 1e9
    if not context.id:
        raise InvalidArgumentError("A context's id must not be 0. Pick one at random.")
    if lease < 0:
        raise InvalidArgumentError(f"A context's lease must not be negative, but is {lease:g} s.")
    if lease > MAX_LEASE_SECONDS:
        raise InvalidArgumentError(
            f"A context's lease may be {MAX_LEASE_SECONDS:,} s at most, but is {lease:g} s."
        )
    validation.check_names(context)
    return lease if context.HasField("lease") else DEFAULT_LEASE
