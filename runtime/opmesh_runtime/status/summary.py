"""Puts the coordinator's answer together as `opmesh status` shows it. The fields are its JSON."""

from __future__ import annotations

from dataclasses import dataclass

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.coordinator_pb2 import GetStatusResponse, Task
from opmesh_protos.v1.report_pb2 import ContextReport, EngineReport
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.membership.lease import lease_of
from opmesh_runtime.status.waits import GroupSummary, WaitSummary, merge_groups, merge_waits


@dataclass(frozen=True)
class TaskSummary:
    """The figures are None for a task that did not report."""

    name: str
    address: str
    alive: bool
    #: "alive", "no answer" or "lost".
    state: str
    reason: str | None
    devices: list[str]
    process_bytes: int | None
    handles: int | None
    bytes: int | None
    queued: int | None


@dataclass(frozen=True)
class ContextSummary:
    """The figures are sums over the workers that reported."""

    id: str
    client: str | None
    namespace: str
    #: "connected", "away", or "unlisted" if only workers know it.
    state: str
    lease: float
    expires_in: float | None
    handles: int
    bytes: int
    queued: int


@dataclass(frozen=True)
class CallSummary:
    """A call that has been running for a while."""

    name: str
    device: str
    #: None for a call through the stubs' `RemoteCall`.
    context: str | None
    running: float
    stack: list[str]


@dataclass(frozen=True)
class Summary:
    address: str
    version: int
    recovering: bool
    tasks: list[TaskSummary]
    spares: list[str]
    contexts: list[ContextSummary]
    groups: list[GroupSummary]
    waits: list[WaitSummary]
    calls: list[CallSummary]


def summarise(address: str, status: GetStatusResponse) -> Summary:
    reports = {report.endpoint.incarnation: report for report in status.reports}
    return Summary(
        address,
        status.server_def.version,
        status.recovering,
        [_task(task, reports.get(task.endpoint.incarnation)) for task in status.tasks],
        list(status.spares),
        _contexts(status),
        merge_groups(status),
        merge_waits(status),
        _calls(status),
    )


def _calls(status: GetStatusResponse) -> list[CallSummary]:
    calls = [
        CallSummary(
            name=call.name,
            device=call.device,
            context=f"{call.context:x}" if call.context else None,
            running=call.running.ToMilliseconds() / 1e3,
            stack=call.stack.splitlines(),
        )
        for report in status.reports
        for call in report.calls
    ]
    return sorted(calls, key=lambda call: -call.running)


def _task(task: Task, report: EngineReport | None) -> TaskSummary:
    return TaskSummary(
        name=short_task(task.endpoint.task),
        address=task.endpoint.address,
        alive=task.alive,
        state="lost" if not task.alive else "no answer" if report is None else "alive",
        reason=task.reason or None,
        devices=list(task.devices),
        process_bytes=None if report is None else report.process_bytes,
        handles=None if report is None else sum(share.handles for share in report.contexts),
        bytes=None if report is None else sum(share.bytes for share in report.contexts),
        queued=None if report is None else sum(share.queued for share in report.contexts),
    )


def _contexts(status: GetStatusResponse) -> list[ContextSummary]:
    listed = {attached.context.id: attached for attached in status.contexts}
    descriptions: dict[int, common_pb2.Context] = {id: a.context for id, a in listed.items()}
    shares: dict[int, list[ContextReport]] = {}
    for report in status.reports:
        # What a client holds on its own devices takes up nothing of the cluster's.
        for share in report.contexts if report.endpoint.address else ():
            descriptions.setdefault(share.context.id, share.context)
            shares.setdefault(share.context.id, []).append(share)
    contexts = []
    for id, description in descriptions.items():
        attached, held = listed.get(id), shares.get(id, [])
        state, expires_in = "unlisted" if attached is None else "connected", None
        if attached is not None and attached.HasField("expires_in"):
            state, expires_in = "away", attached.expires_in.ToMilliseconds() / 1e3
        contexts.append(
            ContextSummary(
                id=f"{id:x}",
                client=None if attached is None else attached.client,
                namespace=description.namespace or f"{id:x}",
                state=state,
                lease=lease_of(description),
                expires_in=expires_in,
                handles=sum(share.handles for share in held),
                bytes=sum(share.bytes for share in held),
                queued=sum(share.queued for share in held),
            )
        )
    return contexts
