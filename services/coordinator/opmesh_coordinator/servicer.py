"""The `Coordinator` service: gRPC in front of the cluster."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

import grpc
from prometheus_client import CollectorRegistry

from opmesh_coordinator import describe, requests
from opmesh_coordinator.cluster import Cluster
from opmesh_coordinator.coalesce import coalesce_attach, coalesce_register
from opmesh_coordinator.metrics import ClusterMetrics
from opmesh_coordinator.outbox import MessageQueue
from opmesh_coordinator.polls import Polls
from opmesh_coordinator.updates import apply_update
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_protos.v1 import coordinator_pb2_grpc
from opmesh_runtime.base import error_codec
from opmesh_runtime.rpc.credentials import Credentials

T = TypeVar("T")

# Every worker watches, so n joins would cost n * n messages. Each stream rests this long for each
# watcher after it sends, which holds all of them together to about 2,000 messages a second.
_PAUSE_PER_WATCHER = 0.0005
_LONGEST_PAUSE = 1.0
_POLL_SECONDS = 2.0


class CoordinatorServicer(coordinator_pb2_grpc.CoordinatorServicer):
    def __init__(
        self,
        cluster: Cluster,
        credentials: Credentials,
        registry: CollectorRegistry,
        mutual_tls: bool,
    ) -> None:
        self._policy = pb.WatchResponse(mutual_tls=mutual_tls).SerializeToString()
        self._cluster = cluster
        self._credentials = credentials
        self._polls = Polls()
        registry.register(ClusterMetrics(cluster.counts))

    def add_to_server(self, server: grpc.Server) -> None:
        # The first handler wins, and this one's responses are serialized already.
        watch: Any = grpc.unary_stream_rpc_method_handler(self._watch, pb.WatchRequest.FromString)
        service = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {"Watch": watch})]
        )
        coordinator_pb2_grpc.add_CoordinatorServicer_to_server(self, server)

    def Register(
        self, request: pb.RegisterRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.RegisterResponse]:
        with error_codec.from_errors(context):
            queue = self._cluster.register(requests.registering_worker(request))
            yield from map(coalesce_register, self._batches(queue, context))

    def Resign(self, request: pb.ResignRequest, context: grpc.ServicerContext) -> pb.ResignResponse:
        with error_codec.from_errors(context):
            self._cluster.leave(request.process)
        return pb.ResignResponse()

    def GetRevision(
        self, request: pb.GetRevisionRequest, context: grpc.ServicerContext
    ) -> pb.GetRevisionResponse:
        with error_codec.from_errors(context):
            return pb.GetRevisionResponse(revision=self._cluster.revision())

    def GetServerDef(
        self, request: pb.GetServerDefRequest, context: grpc.ServicerContext
    ) -> pb.GetServerDefResponse:
        with error_codec.from_errors(context):
            return pb.GetServerDefResponse(server_def=self._cluster.server_def())

    def UpdateServerDef(
        self, request: pb.UpdateServerDefRequest, context: grpc.ServicerContext
    ) -> pb.UpdateServerDefResponse:
        with error_codec.from_errors(context):
            server_def = apply_update(self._cluster, requests.update(request), self._credentials)
        return pb.UpdateServerDefResponse(server_def=server_def)

    def GetStatus(
        self, request: pb.GetStatusRequest, context: grpc.ServicerContext
    ) -> pb.GetStatusResponse:
        with error_codec.from_errors(context):
            response = self._cluster.status()
            with self._polls.open(describe.engines(response)) as poll:
                self._cluster.poll(poll.id)
                poll.complete.wait(_POLL_SECONDS)
        response.reports.extend(poll.reports())
        return response

    def Report(self, request: pb.ReportRequest, context: grpc.ServicerContext) -> pb.ReportResponse:
        self._polls.answer(request.polls, request.report)
        return pb.ReportResponse()

    def Attach(
        self, request: pb.AttachRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.AttachResponse]:
        with error_codec.from_errors(context):
            queue = self._cluster.attach(*requests.attachment(request))
            yield from map(coalesce_attach, self._batches(queue, context))

    def Detach(self, request: pb.DetachRequest, context: grpc.ServicerContext) -> pb.DetachResponse:
        with error_codec.from_errors(context):
            self._cluster.detach(request.context)
        return pb.DetachResponse()

    def Summon(self, request: pb.SummonRequest, context: grpc.ServicerContext) -> pb.SummonResponse:
        with error_codec.from_errors(context):
            self._cluster.summon(*requests.summons(request))
        return pb.SummonResponse()

    def _watch(self, request: pb.WatchRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        with error_codec.from_errors(context):
            queue = self._cluster.watch()
            for batch in self._batches(queue, context):
                yield self._cluster.watch_response(queue, batch) + self._policy

    def _batches(self, queue: MessageQueue[T], context: grpc.ServicerContext) -> Iterator[list[T]]:
        if not context.add_callback(lambda: self._cluster.stream_ended(queue)):
            self._cluster.stream_ended(queue)
        return queue.batches(
            lambda: min(self._cluster.watcher_count * _PAUSE_PER_WATCHER, _LONGEST_PAUSE)
        )
