"""Checks requests, and turns them into what the state machines take."""

from __future__ import annotations

from google.protobuf.duration_pb2 import Duration

from opmesh_coordinator.errors import UNCHANGED
from opmesh_coordinator.membership import RegisteringWorker, ServerDefUpdate
from opmesh_protos.v1 import collective_pb2, common_pb2, coordinator_pb2, groups_pb2
from opmesh_runtime.base.device_spec import DeviceSpec, check_job, parse_devices
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.limits import MAX_GROUP_SIZE, MAX_INDEX
from opmesh_runtime.membership.attachment import lease_of
from opmesh_runtime.membership.spec import server_def_from_proto
from opmesh_runtime.rpc import validation
from opmesh_runtime.rpc.address import Address

_CLIENT_CHARACTERS = 200
# More than fits in the status that carries it on.
_REASON_CHARACTERS = 4096


def registering_worker(request: coordinator_pb2.RegisterRequest) -> RegisteringWorker:
    validation.check_names(request)
    try:
        if not request.incarnation or not request.process:
            raise ValueError("Its incarnation or its process id is 0. Pick one at random.")
        if max(request.index, request.last_index) > MAX_INDEX:
            raise ValueError(f"A task's index may be {MAX_INDEX} at most.")
        devices = parse_devices(",".join(f"{d.type}:{d.count}" for d in request.devices))
        return RegisteringWorker(
            job=check_job(request.job),
            process=request.process,
            incarnation=request.incarnation,
            address=str(Address.parse(request.address)),
            devices=tuple((kind, count or 1) for kind, count in devices),
            versions=request.versions,
            index=request.index if request.HasField("index") else None,
            last_index=request.last_index if request.HasField("last_index") else None,
            resume=request.resume,
            spare=request.spare,
            retired=frozenset(request.retired),
        )
    except ValueError as problem:
        raise InvalidArgumentError(f"The worker cannot be registered. {problem}") from None


def update(request: coordinator_pb2.UpdateServerDefRequest) -> ServerDefUpdate:
    if not request.HasField("server_def"):
        raise InvalidArgumentError(f"The request holds no server_def. {UNCHANGED}")
    try:
        wanted = server_def_from_proto(request.server_def)
    except ValueError as problem:
        raise InvalidArgumentError(f"{problem} {UNCHANGED}") from None
    return ServerDefUpdate(
        addresses={
            str(DeviceSpec(job, 0, index)): address
            for job, tasks in wanted.cluster.as_dict().items()
            for index, address in tasks.items()
        },
        filters={owner: tuple(parts) for owner, parts in wanted.device_filters.items()},
        if_version=request.if_version if request.HasField("if_version") else None,
    )


def attachment(request: coordinator_pb2.AttachRequest) -> tuple[int, float, str, str]:
    """The context's id, its lease in seconds, its namespace, and which program it is."""
    context = request.context
    client = "".join(c if c.isprintable() else "?" for c in request.client[:_CLIENT_CHARACTERS])
    return context.id, lease_of(context), context.namespace, client


def check_join(request: groups_pb2.JoinRequest) -> None:
    validation.check_names(request)
    if not 1 <= request.spec.group_size <= MAX_GROUP_SIZE or not request.member.device:
        raise InvalidArgumentError(
            f"Joining a group needs a device, and a group size of at least 1 and at most "
            f"{MAX_GROUP_SIZE:,}."
        )
    if request.HasField("formed") and not request.formed.members:
        raise InvalidArgumentError("A group that has formed must have members.")


def withdrawal(request: groups_pb2.LeaveRequest) -> collective_pb2.Withdrawal:
    """A copy that is small enough to keep. To refuse one would leave its `Join` waiting."""
    given = request.withdrawal
    if given.HasField("waited"):
        waited = Duration(seconds=given.waited.seconds, nanos=given.waited.nanos)
        return collective_pb2.Withdrawal(ticket=given.ticket, waited=waited)
    error, pickled = given.error, given.error.pickled_exception
    kept = common_pb2.Error(
        code=error.code,
        message=error.message[:_REASON_CHARACTERS],
        task=error.task[:_CLIENT_CHARACTERS],
        python_class=error.python_class[:_CLIENT_CHARACTERS],
        pickled_exception=pickled if len(pickled) <= _REASON_CHARACTERS else b"",
    )
    return collective_pb2.Withdrawal(ticket=given.ticket, error=kept)
