"""Decides which devices make up each group, and their ranks."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import Group, GroupMember, Withdrawal
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import (
    ONE_THREAD_ADVICE,
    listing,
    member_lost,
    spec_name,
    timed_out,
)
from opmesh_runtime.base.errors import (
    CancelledError,
    InternalError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.collectives.protocol.topology import lists_members

#: For how many eras a key's groups are remembered, for work that was issued before a reset.
ERAS_KEPT = 4
_MAX_EARLY_WITHDRAWALS = _LOSSES_KEPT = 1024

#: A device in one process. A restarted task's device is another member.
_MemberId = tuple[str, int]
#: The context that owns the group, or None if the namespace does, and the group key.
_Key = tuple[int | None, int]
#: A context, a group key and an instance key.
_InstanceId = tuple[int, int, int]


class JoinResult(NamedTuple):
    """The outcome of one join. Each join gets exactly one."""

    ticket: int
    outcome: Group | OpmeshError


@dataclass(eq=False)
class _GroupRecord:
    """A group that is forming (it has `waiting`), has formed (`group`) or is broken (`error`)."""

    namespace: str
    key: _Key
    size: int
    #: The contexts that have asked for it, each with the eras in which it did.
    users: dict[int, set[int]] = field(default_factory=dict)
    waiting: dict[int, JoinRequest] = field(default_factory=dict)
    #: How many joins hold each place. One device may wait in several lanes.
    joined: dict[_MemberId, int] = field(default_factory=dict)
    group: Group | None = None
    error: OpmeshError | None = None

    @property
    def private(self) -> bool:
        return self.key[0] is not None

    def admits(self, request: JoinRequest) -> bool:
        """Whether it is also the group of a context, or of an era, that has not asked before."""
        if (own := self.users.get(request.context)) is None:
            return self.error is None or not request.spec.era
        # Members that each reset and try again must meet, however their resets interleave.
        forming = bool(self.waiting) and request.spec.group_size == self.size
        return forming and min(own) >= request.aborted_below

    def includes(self, incarnation: int) -> bool:
        """Whether a member is in that process, or in any process of that worker."""
        members = self.group.members if self.group else [r.member for r in self.waiting.values()]
        return any(incarnation in (m.endpoint.incarnation, m.endpoint.supervisor) for m in members)

    def is_outdated_by(self, member: GroupMember) -> bool:
        """Whether it has formed, and must form anew to have that member."""
        new = member.endpoint
        if self.group is None or (member.device, new.incarnation) in self.joined:
            return False
        # A private group's key stands for its devices, so a new member is a restarted task. In any
        # other, a client of the namespace may take over a device from another client.
        return self.private or any(
            (old.device, old.endpoint.supervisor) == (member.device, new.supervisor)
            and old.endpoint.context != new.context
            for old in self.group.members
        )

    @property
    def devices(self) -> list[str]:
        return sorted((device for device, _ in self.joined), key=numerically)


class Formation:
    """The state machine of groups that form. Each method returns the joins that its event ends.

    A disagreement on the size, a timeout or a lost member breaks a group that is forming, so that
    those who come later fail at once instead of waiting for members that have given up. Each era
    of a context has its own group under a key.
    """

    def __init__(self, first_id: int) -> None:
        self._next_id = first_id
        self._namespaces: dict[str, dict[_Key, list[_GroupRecord]]] = {}  # Oldest first.
        self._waiting: dict[int, _GroupRecord] = {}
        self._early: OrderedDict[int, Withdrawal] = OrderedDict()
        # The latest instances of large private groups that a loss has failed. Most members of
        # those cannot tell who is lost, so one that comes late is told.
        self._losses: OrderedDict[_InstanceId, OpmeshError] = OrderedDict()

    @property
    def group_count(self) -> int:
        return sum(len(self._records(namespace)) for namespace in self._namespaces)

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def join(self, request: JoinRequest) -> list[JoinResult]:
        spec, ticket = request.spec, request.ticket
        if ticket in self._waiting:
            return []
        if request.HasField("formed"):
            restored = self._restore(self._record_for(request), request.formed)
            return [*restored, JoinResult(ticket, request.formed)]
        early = self._early.pop(ticket, None)
        if spec.private_keys and (loss := self._losses.get(_instance_id(request))) is not None:
            return [JoinResult(ticket, loss)]

        record = self._record_for(request)
        if record.error is not None:
            return [JoinResult(ticket, record.error)]
        if record.group is not None:
            fits = spec.group_size == record.size and _member_id(request) in record.joined
            misfit = None if fits else misfit_error(record.group, request)
            return [JoinResult(ticket, misfit or record.group)]
        if spec.group_size != record.size:
            error = _size_mismatch(request, record.size, record.devices)
            return [*self._break(record, error), JoinResult(ticket, error)]

        record.waiting[ticket] = request
        record.joined[_member_id(request)] = record.joined.get(_member_id(request), 0) + 1
        self._waiting[ticket] = record
        if early is not None:
            return self.withdraw(early)
        return self._form(record) if len(record.joined) == record.size else []

    def withdraw(self, withdrawal: Withdrawal) -> list[JoinResult]:
        record = self._waiting.get(withdrawal.ticket)
        if record is None:
            self._early[withdrawal.ticket] = withdrawal
            if len(self._early) > _MAX_EARLY_WITHDRAWALS:
                self._early.popitem(last=False)
            return []

        spec = record.waiting[withdrawal.ticket].spec
        if withdrawal.HasField("waited"):
            error: OpmeshError = timed_out(
                spec_name(spec),
                withdrawal.waited.ToNanoseconds() / 1e9,
                f"and is still waiting for other workers to join the group. Of its {record.size} "
                f"members, only {listing(record.devices)} came. Check that every member "
                "makes the same calls with the same group key, or raise `timeout`. "
                f"{ONE_THREAD_ADVICE}",
            )
            if not record.private:
                return self._break(record, error)
        else:
            error = error_codec.from_proto(withdrawal.error)
        return self._fail(record, error, lambda other: other.spec.instance_key == spec.instance_key)

    def task_lost(self, task: str, incarnation: int) -> list[JoinResult]:
        answers = []
        for namespace in list(self._namespaces):
            for record in self._records(namespace):
                if record.includes(incarnation):
                    name = "A collective" if record.private else f"Group {record.key[1]}"
                    answers += self._break(record, member_lost(name, task))
        return answers

    def process_closed(self, incarnation: int) -> list[JoinResult]:
        """Its client has gone, which breaks no group: another client may take its places."""
        error, answers = CancelledError("The context was closed while a group was forming."), []

        def own(request: JoinRequest) -> bool:
            return request.member.endpoint.incarnation == incarnation

        for namespace in list(self._namespaces):
            for record in self._records(namespace):
                if record.includes(incarnation):
                    record.group = None
                    answers += self._fail(record, error, own)
        return answers

    def namespace_ended(self, namespace: str) -> list[JoinResult]:
        error = CancelledError("The context was closed while a group was forming.")
        answers = []
        for record in self._records(namespace):
            answers += self._fail(record, error, lambda _: True)
        self._namespaces.pop(namespace, None)
        return answers

    def _records(self, namespace: str) -> list[_GroupRecord]:
        keys = self._namespaces.get(namespace, {})
        return [record for records in keys.values() for record in records]

    def _record_for(self, request: JoinRequest) -> _GroupRecord:
        spec, context = request.spec, request.context
        key = (context if spec.private_keys else None, spec.group_key)
        records = self._namespaces.setdefault(request.namespace, {}).setdefault(key, [])
        record = next((r for r in reversed(records) if spec.era in r.users.get(context, ())), None)
        if record is None and records and records[-1].admits(request):
            record = records[-1]
        if record and record.is_outdated_by(request.member):
            records.remove(record)
            record = None
        if record is None:
            old = records[: 1 - ERAS_KEPT]
            records[: len(old)] = [record for record in old if record.waiting]
            records.append(record := _GroupRecord(request.namespace, key, spec.group_size))
        record.users.setdefault(context, set()).add(spec.era)
        return record

    def _restore(self, record: _GroupRecord, group: Group) -> list[JoinResult]:
        if record.group or record.error:
            return []
        joined = {(member.device, member.endpoint.incarnation): 1 for member in group.members}
        if not record.joined.keys() <= joined.keys():
            return []
        record.size, record.joined = len(joined), joined
        return self._answer_all(record, group)

    def _form(self, record: _GroupRecord) -> list[JoinResult]:
        members = {_member_id(request): request.member for request in record.waiting.values()}
        group = Group(
            id=self._next_id,
            key=record.key[1],
            private_keys=record.private,
            members=sorted(members.values(), key=_device_order),
        )
        self._next_id += 1
        return self._answer_all(record, group)

    def _answer_all(self, record: _GroupRecord, group: Group) -> list[JoinResult]:
        record.group = group
        tickets, record.waiting = record.waiting, {}
        for ticket in tickets:
            del self._waiting[ticket]
        return [JoinResult(ticket, group) for ticket in tickets]

    def _break(self, record: _GroupRecord, error: OpmeshError) -> list[JoinResult]:
        record.group, record.error = None, None if record.private else error
        answers = self._fail(record, error, lambda _: True)
        record.joined.clear()
        return answers

    def _fail(
        self, record: _GroupRecord, error: OpmeshError, chosen: Callable[[JoinRequest], bool]
    ) -> list[JoinResult]:
        tickets = [ticket for ticket, request in record.waiting.items() if chosen(request)]
        loss = isinstance(error, UnavailableError) and error.task
        keep = loss and record.private and not lists_members(1, record.size)
        for ticket in tickets:
            del self._waiting[ticket]
            member_id = _member_id(request := record.waiting.pop(ticket))
            if keep:
                self._losses[_instance_id(request)] = error
                if len(self._losses) > _LOSSES_KEPT:
                    self._losses.popitem(last=False)
            record.joined[member_id] -= 1
            if not record.joined[member_id]:
                del record.joined[member_id]
        if not record.waiting and record.group is None and record.error is None:
            keys = self._namespaces[record.namespace]
            keys[record.key].remove(record)
            if not keys[record.key]:
                del keys[record.key]
            if not keys:
                del self._namespaces[record.namespace]
        return [JoinResult(ticket, error) for ticket in tickets]


def misfit_error(group: Group, request: JoinRequest) -> OpmeshError | None:
    """Why the request does not fit a group that has formed, if it does not."""
    devices = [member.device for member in group.members]
    if request.spec.group_size != len(devices):
        return _size_mismatch(request, len(devices), devices)
    member_id = _member_id(request)
    if any((member.device, member.endpoint.incarnation) == member_id for member in group.members):
        return None
    name = spec_name(request.spec)
    if request.member.device in devices:
        return member_lost(name, request.member.endpoint.task, "it has restarted")
    return InternalError(
        f"{name} was issued on {request.member.device}, but that group has size {len(devices)} and "
        f"is already full, with {listing(devices)}. "
        "Give each set of devices its own group key."
    )


def _size_mismatch(request: JoinRequest, size: int, devices: list[str]) -> InternalError:
    return InternalError(
        f"{spec_name(request.spec)} was issued on {request.member.device} with group size "
        f"{request.spec.group_size}, but that group has size {size}, as given on "
        f"{listing(devices)}. Give every member the same size, under a new group key or "
        "after om.collective.reset()."
    )


def _member_id(request: JoinRequest) -> _MemberId:
    return request.member.device, request.member.endpoint.incarnation


def _instance_id(request: JoinRequest) -> _InstanceId:
    return request.context, request.spec.group_key, request.spec.instance_key


def _device_order(member: GroupMember) -> tuple[list[str], int, list[str]]:
    # Each process's members are adjacent, so one set of processes always has the same leader.
    endpoint = member.endpoint
    return numerically(endpoint.task), endpoint.incarnation, numerically(member.device)


def numerically(name: str) -> list[str]:
    """A sort key that puts "task:2" before "task:10"."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+|/)", name)]
