"""Builds what `opmesh status` shows from the processes' reports. The fields are its JSON."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import GroupMember
from opmesh_protos.v1.coordinator_pb2 import GetStatusResponse, Task
from opmesh_protos.v1.report_pb2 import (
    ContextReport,
    EngineReport,
    GroupReport,
    ProcessReport,
    WaitReport,
)
from opmesh_runtime.base.collective_errors import kind_name, spec_name
from opmesh_runtime.base.device_spec import DeviceSpec, short_task
from opmesh_runtime.membership.attachment import lease_of
from opmesh_runtime.membership.view import namespace_of

_STAGES = {
    WaitReport.STAGE_FORMING: "forming",
    WaitReport.STAGE_AGREEING: "agreeing",
    WaitReport.STAGE_MOVING: "moving",
}

# An incarnation and a device's name, since all clients' devices have the same names.
_Member = tuple[int, str]
_Waiters = dict[_Member, WaitReport]


@dataclass(frozen=True)
class TaskSummary:
    """One task. Its figures are None if it did not report."""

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
    """One client's context. Its figures are sums over the workers that reported."""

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
class FunctionSummary:
    name: str
    device: str
    running: float


@dataclass(frozen=True)
class ProcessSummary:
    """One context's process on one worker."""

    task: str
    #: None for a submitted job's script.
    context: str | None
    #: The id of the submitted job that it belongs to.
    job: str | None
    client: str | None
    pid: int
    bytes: int
    #: False while it holds the GIL or is stopped. Other figures then leave out what it holds.
    answered: bool
    #: All that it is running, the longest first.
    functions: list[FunctionSummary]


@dataclass(frozen=True)
class Summary:
    address: str
    version: int
    recovering: bool
    tasks: list[TaskSummary]
    spares: list[str]
    contexts: list[ContextSummary]
    processes: list[ProcessSummary]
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
        [summarise_process(process) for process in _processes(status)],
        merge_groups(status),
        merge_waits(status),
        _calls(status),
    )


def summarise_process(process: ProcessReport) -> ProcessSummary:
    return ProcessSummary(
        task=short_task(process.endpoint.task),
        context=f"{process.endpoint.context:x}" if process.endpoint.context else None,
        job=process.job or None,
        client=process.client or None,
        pid=process.pid,
        bytes=process.bytes,
        answered=process.answered,
        functions=[
            FunctionSummary(call.name, call.device, call.running.ToMilliseconds() / 1e3)
            for call in process.running
        ],
    )


def process_with_stacks(process: ProcessReport) -> dict[str, object]:
    """As JSON."""
    return asdict(summarise_process(process)) | {"stacks": process.stacks}


def _processes(status: GetStatusResponse) -> list[ProcessReport]:
    return [process for report in status.reports for process in report.processes]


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
                namespace=namespace_of(id, description.namespace),
                state=state,
                lease=lease_of(description),
                expires_in=expires_in,
                handles=sum(share.handles for share in held),
                bytes=sum(share.bytes for share in held),
                queued=sum(share.queued for share in held),
            )
        )
    return contexts


@dataclass(frozen=True)
class AbsentMember:
    device: str
    #: A clause, such as "has not issued it".
    reason: str


@dataclass(frozen=True)
class WaitSummary:
    """One collective that has begun and not ended. Keys that opmesh picked are None."""

    name: str
    kind: str
    namespace: str
    group_key: int | None
    instance_key: int | None
    group_size: int
    #: How many devices are in the group so far, under any instance key.
    joined: int
    stage: str
    #: The longest of its members' waits, in seconds.
    waited: float
    waiting: list[str]
    absent: list[AbsentMember]


@dataclass(frozen=True)
class GroupSummary:
    namespace: str
    key: int | None
    size: int
    state: str
    members: list[str]
    reason: str | None = None


def _furthest(waiters: _Waiters) -> WaitReport:
    """Processes report at different moments, so their stages may differ."""
    return max(waiters.values(), key=lambda wait: (wait.stage, len(wait.spec.devices)))


def _members_by_group(status: GetStatusResponse) -> dict[int, Sequence[GroupMember]]:
    """In a large group, only some members list the others."""
    entries: Iterable[GroupReport | WaitReport]
    found: dict[int, Sequence[GroupMember]] = {}
    for report in status.reports:
        for entries in (report.groups, report.waits):
            found |= {each.group.id: each.group.members for each in entries if each.group.members}
    return found


def merge_waits(status: GetStatusResponse) -> list[WaitSummary]:
    """Works out who waits for whom, from what each process says. The longest wait comes first."""
    instances: dict[Hashable, _Waiters] = {}
    doing: dict[_Member, WaitReport] = {}
    for member, wait in _parts(status):
        key = _group_of(wait), wait.spec.instance_key
        instances.setdefault(key, {})[member] = wait
        doing.setdefault(member, wait)
    forming, members = _forming(status), _members_by_group(status)
    answered = {report.endpoint.incarnation for report in status.reports}
    alive = {task.endpoint.incarnation for task in status.tasks if task.alive}
    alive |= {attached.context.id for attached in status.contexts}
    workers = {name: task.endpoint.incarnation for task in status.tasks for name in task.devices}
    processes = {}
    for process in (each for each in _processes(status) if each.endpoint.context):
        endpoint = process.endpoint
        processes[endpoint.supervisor, endpoint.context] = endpoint.incarnation
        (answered if process.answered else alive).add(endpoint.incarnation)
    # What a worker that did not answer has is unknown, and not lost.
    silent = alive - answered
    alive |= {
        member.endpoint.incarnation
        for instance in instances.values()
        for member in members.get(_furthest(instance).group.id, ())
        if member.endpoint.supervisor in silent
    }

    def holder(device: str, context: int) -> int:
        """The context's process for that device or, if there is none yet, its worker."""
        worker = workers.get(device, context)
        return processes.get((worker, context), worker)

    def absent(member: _Member, otherwise: str) -> AbsentMember:
        if member[0] not in answered:
            reason = "did not answer" if member[0] in alive else "is lost"
        elif member in doing:
            reason = f"is waiting in {spec_name(doing[member].spec)}"
        else:
            reason = otherwise
        return AbsentMember(member[1], reason)

    waits = []
    for instance in instances.values():
        wait = _furthest(instance)
        spec, joined = wait.spec, wait.spec.group_size
        others = [m for m in map(_member, members.get(wait.group.id, ())) if m not in instance]
        if wait.stage == WaitReport.STAGE_FORMING:
            come = forming[_group_of(wait)]
            joined, names = len(come), {device for _, device in come}
            missing = [
                absent((holder(device, wait.context), device), "has not joined")
                for device in spec.devices
                if device not in names
            ]
        elif wait.stage == WaitReport.STAGE_AGREEING:
            missing = [absent(member, "has not issued it") for member in others]
        else:  # A member that answered, and has no part any more, has finished.
            missing = [absent(member, "") for member in others if member[0] not in answered]
        waits.append(
            WaitSummary(
                name=spec_name(spec),
                kind=kind_name(spec.kind),
                namespace=wait.namespace,
                group_key=None if spec.private_keys else spec.group_key,
                instance_key=None if spec.private_keys else spec.instance_key,
                group_size=spec.group_size,
                joined=joined,
                stage=_STAGES.get(wait.stage, "unknown"),
                waited=max(part.waited.ToMilliseconds() for part in instance.values()) / 1e3,
                waiting=_sorted_devices(instance),
                absent=missing,
            )
        )
    return sorted(waits, key=lambda wait: -wait.waited)


def merge_groups(status: GetStatusResponse) -> list[GroupSummary]:
    """Broken ones come first, then those that are forming. One member's word breaks a group."""
    groups: dict[Hashable, GroupSummary] = {}
    devices = {id: [m.device for m in each] for id, each in _members_by_group(status).items()}
    for report in status.reports:
        for entry in report.groups:
            group, broken = entry.group, entry.HasField("error")
            if broken or group.id not in groups:
                groups[group.id] = GroupSummary(
                    entry.namespace,
                    None if group.private_keys else group.key,
                    len(names := devices.get(group.id, [])),
                    "broken" if broken else "formed",
                    names,
                    entry.error.message if broken else None,
                )
    for id, joiners in _forming(status).items():
        wait = _furthest(joiners)
        key = None if wait.spec.private_keys else wait.spec.group_key
        members = _sorted_devices(joiners)
        groups[id] = GroupSummary(wait.namespace, key, wait.spec.group_size, "forming", members)
    states = ("broken", "forming", "formed")
    return sorted(
        groups.values(),
        key=lambda g: (states.index(g.state), g.namespace, g.key is None, g.key or 0),
    )


def _parts(status: GetStatusResponse) -> list[tuple[_Member, WaitReport]]:
    return [
        ((wait.incarnation, wait.device), wait)
        for report in status.reports
        for wait in report.waits
    ]


def _forming(status: GetStatusResponse) -> dict[Hashable, _Waiters]:
    groups: dict[Hashable, _Waiters] = {}
    for member, wait in _parts(status):
        if wait.stage == WaitReport.STAGE_FORMING:
            groups.setdefault(_group_of(wait), {})[member] = wait
    return groups


def _group_of(wait: WaitReport) -> Hashable:
    if wait.stage != WaitReport.STAGE_FORMING:
        return wait.namespace, wait.group.id
    return wait.namespace, wait.context if wait.spec.private_keys else None, wait.spec.group_key


def _member(member: GroupMember) -> _Member:
    return member.endpoint.incarnation, member.device


def _sorted_devices(members: Iterable[_Member]) -> list[str]:
    def order(name: str) -> tuple[str, int, str, int]:
        spec = DeviceSpec.from_string(name)
        return spec.job or "", spec.task or 0, spec.device_type or "", spec.device_index or 0

    return sorted((device for _, device in members), key=order)
