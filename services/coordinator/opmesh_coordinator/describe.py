"""Turns the state machines' state into messages."""

from __future__ import annotations

from opmesh_coordinator.contexts import Contexts
from opmesh_coordinator.membership import Membership
from opmesh_protos.v1 import coordinator_pb2 as pb
from opmesh_runtime.membership.view import filters_to_proto, job_and_index


def server_def(members: Membership) -> pb.ServerDef:
    message = pb.ServerDef(
        version=members.head.version, device_filters=filters_to_proto(members.head.filters)
    )
    for task in members.tasks.values():
        job, index = job_and_index(task.name)
        message.jobs[job].tasks[index] = task.address
    return message


def watch_header(members: Membership, revision: pb.Revision) -> pb.WatchResponse:
    """A `WatchResponse` with everything but the tasks."""
    return pb.WatchResponse(
        revision=revision,
        recovering=members.recovering,
        version=members.head.version,
        device_filters=filters_to_proto(members.head.filters),
    )


def counts(members: Membership, contexts: Contexts) -> dict[str, int]:
    alive = sum(task.alive for task in members.tasks.values())
    return {
        "version": members.head.version,
        "alive": alive,
        "lost": len(members.tasks) - alive,
        "spare": len(members.spare_addresses()),
        "contexts": len(contexts.live),
    }


def status(members: Membership, contexts: Contexts, now: float) -> pb.GetStatusResponse:
    message = pb.GetStatusResponse(
        server_def=server_def(members),
        tasks=[members.tasks[name].to_proto() for name in sorted(members.tasks, key=job_and_index)],
        spares=members.spare_addresses(),
        recovering=members.incomplete,
    )
    for id, record in contexts.records.items():
        attached = message.contexts.add(client=record.client)
        attached.context.id, attached.context.namespace = id, record.namespace
        attached.context.lease.FromNanoseconds(round(record.lease * 1e9))
        if record.stream is None:
            attached.expires_in.FromNanoseconds(round(max(record.expires - now, 0) * 1e9))
    return message


def engines(status: pb.GetStatusResponse) -> list[int]:
    """The incarnations of the live tasks and the connected clients."""
    return [
        *(task.endpoint.incarnation for task in status.tasks if task.alive),
        *(each.context.id for each in status.contexts if not each.HasField("expires_in")),
    ]
