"""The `Groups` service: gRPC in front of group formation and the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import grpc
from prometheus_client import CollectorRegistry, Gauge

from opmesh_coordinator import requests
from opmesh_coordinator.store import KeyValueStore
from opmesh_protos.v1 import groups_pb2, groups_pb2_grpc
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import CancelledError, UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.protocol.former import GroupRegistry

T = TypeVar("T")


class GroupsServicer(groups_pb2_grpc.GroupsServicer):
    """`Join` and `StoreGet` hold a thread while they wait, so the server's pool must not fill."""

    def __init__(self, registry: CollectorRegistry) -> None:
        groups = self._groups = GroupRegistry()
        store = self._store = KeyValueStore()
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("groups", "Collective groups on record.", lambda: groups.counts()[0]),
            ("group_joins_waiting", "Joins whose group is not full.", lambda: groups.counts()[1]),
            ("store_keys", "Keys in the store where communicators meet.", lambda: len(store)),
        ]
        for name, description, read in gauges:
            Gauge(f"opmesh_coordinator_{name}", description, registry=registry).set_function(read)

    def add_to_server(self, server: grpc.Server) -> None:
        groups_pb2_grpc.add_GroupsServicer_to_server(self, server)

    def namespace_ended(self, namespace: str) -> None:
        self._groups.namespace_ended(namespace)
        self._store.namespace_ended(namespace)

    def task_lost(self, task: str, incarnation: int) -> None:
        self._groups.task_lost(task, incarnation)

    def close(self) -> None:
        error = UnavailableError(
            "The coordinator is stopping, so no group can form. Try again once it is back."
        )
        self._groups.close(error)
        self._store.close(error)

    def Join(
        self, request: groups_pb2.JoinRequest, context: grpc.ServicerContext
    ) -> groups_pb2.JoinResponse:
        with error_codec.from_errors(context):
            requests.check_join(request)
        joined = self._groups.join(request)

        def stop_waiting() -> None:
            joined.fail(CancelledError("The RPC has ended."))

        return groups_pb2.JoinResponse(group=_await(joined, context, stop_waiting))

    def Leave(
        self, request: groups_pb2.LeaveRequest, context: grpc.ServicerContext
    ) -> groups_pb2.LeaveResponse:
        self._groups.leave(requests.withdrawal(request))
        return groups_pb2.LeaveResponse()

    def StoreSet(
        self, request: groups_pb2.StoreSetRequest, context: grpc.ServicerContext
    ) -> groups_pb2.StoreSetResponse:
        with error_codec.from_errors(context):
            self._store.set(request.key, request.value)
        return groups_pb2.StoreSetResponse()

    def StoreGet(
        self, request: groups_pb2.StoreGetRequest, context: grpc.ServicerContext
    ) -> groups_pb2.StoreGetResponse:
        with error_codec.from_errors(context):
            reader = self._store.get(request.key)
        value = _await(reader, context, lambda: self._store.give_up(request.key, reader))
        return groups_pb2.StoreGetResponse(value=value)


def _await(promise: Promise[T], context: grpc.ServicerContext, give_up: Callable[[], None]) -> T:
    """`give_up` is called if the RPC ends first, and must settle the promise."""
    if not promise.done and not context.add_callback(give_up):
        give_up()
    with error_codec.from_errors(context):
        return promise.result()
