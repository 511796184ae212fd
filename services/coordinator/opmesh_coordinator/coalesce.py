"""Merges the responses that have gathered for a stream into one that means the same."""

from __future__ import annotations

from opmesh_protos.v1 import coordinator_pb2 as pb


def coalesce_register(batch: list[pb.RegisterResponse]) -> pb.RegisterResponse:
    merged = pb.RegisterResponse(
        live_contexts=batch[-1].live_contexts,
        ended_contexts=[id for news in batch for id in news.ended_contexts],
    )
    for news in batch:
        if news.HasField("endpoint"):
            merged.endpoint.CopyFrom(news.endpoint)
        elif news.spare:
            merged.spare = True
    return merged


def coalesce_attach(batch: list[pb.AttachResponse]) -> pb.AttachResponse:
    workers = {worker.incarnation: worker for response in batch for worker in response.summons}
    return pb.AttachResponse(summons=workers.values())
