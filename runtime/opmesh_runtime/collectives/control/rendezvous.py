"""Forms groups: the registry that decides, and the client through which engines reach it.

The coordinator imports this module, so it must not import torch.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from opmesh_protos.v1 import groups_pb2, groups_pb2_grpc
from opmesh_protos.v1.collective_pb2 import Group, Withdrawal
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import CancelledError, OpmeshError, UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.collectives.protocol.formation import Formation, JoinResult
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.rpc.channel import open_channel

T = TypeVar("T")

# For the calls that the coordinator answers at once.
_PROMPT_SECONDS = 30.0
#: How long a call waits for a coordinator that is away, as one that is being restarted is.
OUTAGE_SECONDS = 15.0
# A failure this long after the last is a new outage: gRPC gives up on connecting after 20 s.
_RECOVERED_SECONDS = 25.0
_RETRY_PAUSE = 0.1


class GroupRegistry:
    """The shell around `Formation`, in the coordinator or in a client that has no cluster.

    Any thread may use it, and no method blocks.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the fields below.
        self._formation = Formation(first_id=random_id())
        self._joins: dict[int, Promise[Group]] = {}
        self._closed: OpmeshError | None = None

    def counts(self) -> tuple[int, int]:
        """The groups on record, and the joins that are waiting."""
        with self._lock:
            return self._formation.group_count, self._formation.waiting_count

    def join(self, request: JoinRequest) -> Promise[Group]:
        """Failing the promise does not give up the place. A join with its ticket takes over."""
        promise: Promise[Group] = Promise()
        replaced: Promise[Group] | None = None

        def event() -> list[JoinResult]:
            nonlocal replaced
            replaced = self._joins.get(request.ticket)
            self._joins[request.ticket] = promise
            return self._formation.join(request)

        self._apply(event)
        if replaced is not None:
            replaced.fail(CancelledError("Another call has taken this join over."))
        if self._closed is not None:
            promise.fail(self._closed)
        return promise

    def leave(self, withdrawal: Withdrawal) -> None:
        self._apply(lambda: self._formation.withdraw(withdrawal))

    def task_lost(self, task: str, incarnation: int) -> None:
        self._apply(lambda: self._formation.task_lost(task, incarnation))

    def process_closed(self, incarnation: int) -> None:
        self._apply(lambda: self._formation.process_closed(incarnation))

    def namespace_ended(self, namespace: str) -> None:
        self._apply(lambda: self._formation.namespace_ended(namespace))

    def close(self, error: OpmeshError) -> None:
        """Fails the joins that are waiting, and all later ones."""
        with self._lock:
            self._closed = error
            joins, self._joins = self._joins, {}
        for promise in joins.values():
            promise.fail(error)

    def _apply(self, event: Callable[[], list[JoinResult]]) -> None:
        with self._lock:
            if self._closed is not None:
                return
            ended = [(self._joins.pop(ticket), outcome) for ticket, outcome in event()]
        for promise, outcome in ended:
            if isinstance(outcome, OpmeshError):
                promise.fail(outcome)
            else:
                promise.resolve(outcome)


class GroupsClient:
    """An engine's client of the coordinator's `Groups` service, which retries through outages.

    No method blocks. To give up on a call, fail its promise.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._lock = threading.Lock()  # Guards the fields below.
        self._channel: grpc.Channel | None = None
        self._stub: Any = None
        self._calls: set[Promise[Any]] = set()
        self._closed: OpmeshError | None = None

    @property
    def address(self) -> str:
        return self._directory.address

    def join(self, request: JoinRequest) -> Promise[Group]:
        return self._call("Join", request, None, lambda response: response.group)

    def leave(self, withdrawal: Withdrawal) -> None:
        self._call("Leave", groups_pb2.LeaveRequest(withdrawal=withdrawal), _PROMPT_SECONDS, bool)

    def store_set(self, key: groups_pb2.StoreKey, value: bytes) -> Promise[None]:
        request = groups_pb2.StoreSetRequest(key=key, value=value)
        return self._call("StoreSet", request, _PROMPT_SECONDS, lambda _: None)

    def store_get(
        self, key: groups_pb2.StoreKey, timeout: float, on_outage: Callable[[], object]
    ) -> Promise[bytes]:
        """`on_outage` is called once, if the store may have lost its keys."""
        request = groups_pb2.StoreGetRequest(key=key)
        return self._call("StoreGet", request, timeout, lambda response: response.value, on_outage)

    def close(self, error: OpmeshError) -> None:
        with self._lock:
            self._closed = error
            calls, self._calls = self._calls, set()
            channel, self._channel = self._channel, None
        for call in calls:
            call.fail(error)
        if channel is not None:
            channel.close()

    def _call(
        self,
        method: str,
        request: object,
        timeout: float | None,
        read: Callable[[Any], T],
        on_outage: Callable[[], object] = bool,
    ) -> Promise[T]:
        promise: Promise[T] = Promise()
        backoff, failed_at = Backoff(_RETRY_PAUSE, stop=promise), -math.inf

        def answered(future: grpc.Future[Any]) -> None:
            nonlocal failed_at
            if future.cancelled():
                return
            failure = future.exception()
            if not isinstance(failure, grpc.RpcError):
                promise.resolve(read(future.result()))
                return
            error = error_codec.from_rpc(failure, f"the coordinator at {self.address}")
            if not isinstance(error, UnavailableError) or error.task:
                promise.fail(error)
                return
            before, failed_at = failed_at, time.monotonic()
            if failed_at - before > _RECOVERED_SECONDS:
                backoff.reset(OUTAGE_SECONDS)
                on_outage()
            threads.spawn(lambda: send() if backoff.wait() else promise.fail(error), "opmesh-retry")

        def send() -> None:
            with self._lock:
                closed = self._closed
                if closed is None:
                    future = self._start(method, request, timeout)
                    self._calls.add(promise)
            if closed is not None:
                promise.fail(closed)
                return
            promise.on_done(lambda _: self._forget(promise, future))
            future.add_done_callback(answered)

        send()
        return promise

    def _start(self, method: str, request: object, timeout: float | None) -> Any:
        credentials = self._directory.credentials
        if self._channel is None:
            self._channel = open_channel(self.address, credentials)
            self._stub = groups_pb2_grpc.GroupsStub(self._channel)
        rpc = getattr(self._stub, method)
        return rpc.future(request, timeout=timeout, metadata=credentials.metadata)

    def _forget(self, promise: Promise[Any], future: grpc.Future[Any]) -> None:
        future.cancel()
        with self._lock:
            self._calls.discard(promise)
