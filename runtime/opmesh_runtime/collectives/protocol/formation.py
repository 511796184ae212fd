"""Decides which devices make up each group, and their ranks."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import Group, GroupMember, Withdrawal
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec, naming
from opmesh_runtime.base.errors import (
    CancelledError,
    InternalError,
    InvalidArgumentError,
    OpmeshError,
)

#: For how many eras a key's groups are remembered, for work that was issued before a reset.
ERAS_KEPT = 4
_MAX_EARLY_WITHDRAWALS = 1024

#: A device in one process. A restarted task's device is another member.
_Seat = tuple[str, int]
#: The context that owns the group, or None if the namespace does, and the group key.
_Key = tuple[int | None, int]


class Answer(NamedTuple):
    """Ends one join. Each join gets exactly one."""

    ticket: int
    outcome: Group | OpmeshError


@dataclass(eq=False)
class _Record:
    """A group that is forming (it has `waiting`), has formed (`group`) or is broken (`error`)."""

    namespace: str
    key: _Key
    size: int
    #: The contexts that have asked for it, each with an era in which it did.
    users: set[tuple[int, int]] = field(default_factory=set)
    waiting: dict[int, JoinRequest] = field(default_factory=dict)
    #: How many joins hold each place. One device may wait in several lanes.
    seats: dict[_Seat, int] = field(default_factory=dict)
    group: Group | None = None
    error: OpmeshError | None = None

    @property
    def private(self) -> bool:
        return self.key[0] is not None

    def takes_in(self, request: JoinRequest) -> bool:
        """Whether it is also the group of a context, or of an era, that has not asked before."""
        own = [era for context, era in self.users if context == request.context]
        if not own:
            return self.error is None or not request.spec.era
        # Members that each reset and try again must meet, however their resets interleave.
        forming = bool(self.waiting) and request.spec.group_size == self.size
        return forming and min(own) >= request.aborted_below

    @property
    def devices(self) -> list[str]:
        return sorted((device for device, _ in self.seats), key=_numerically)


class Formation:
    """Each method takes an event, and returns the joins that it ends. Not thread-safe.

    A disagreement on the size, a timeout or a lost member breaks a group that is forming, so that
    those who come later fail at once instead of waiting for members that have given up. Each era
    of a context has its own group under a key.
    """

    def __init__(self, first_id: int) -> None:
        self._next_id = first_id
        self._namespaces: dict[str, dict[_Key, list[_Record]]] = {}  # Oldest first.
        self._waiting: dict[int, _Record] = {}
        self._early: OrderedDict[int, Withdrawal] = OrderedDict()

    @property
    def group_count(self) -> int:
        return sum(len(self._records(namespace)) for namespace in self._namespaces)

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def join(self, request: JoinRequest) -> list[Answer]:
        spec, ticket = request.spec, request.ticket
        if spec.group_size < 1 or not request.member.device:
            problem = "Joining a group needs a device, and a group size of at least 1."
            return [Answer(ticket, InvalidArgumentError(problem))]

        if ticket in self._waiting:
            return []
        record = self._record_for(request)
        if request.HasField("formed"):
            return [*self._restore(record, request.formed), Answer(ticket, request.formed)]
        early = self._early.pop(ticket, None)

        if record.error is not None:
            return [Answer(ticket, record.error)]
        if record.group is not None:
            return [Answer(ticket, refusal(record.group, request) or record.group)]
        if spec.group_size != record.size:
            error = _size_mismatch(request, record.size, record.devices)
            return [*self._break(record, error), Answer(ticket, error)]

        record.waiting[ticket] = request
        record.seats[_seat(request)] = record.seats.get(_seat(request), 0) + 1
        self._waiting[ticket] = record
        if early is not None:
            return self.withdraw(early)
        return self._form(record) if len(record.seats) == record.size else []

    def withdraw(self, withdrawal: Withdrawal) -> list[Answer]:
        record = self._waiting.get(withdrawal.ticket)
        if record is None:
            self._early[withdrawal.ticket] = withdrawal
            if len(self._early) > _MAX_EARLY_WITHDRAWALS:
                self._early.popitem(last=False)
            return []

        spec = record.waiting[withdrawal.ticket].spec
        if withdrawal.HasField("waited"):
            error: OpmeshError = naming.timed_out(
                naming.spec_name(spec),
                withdrawal.waited.ToNanoseconds() / 1e9,
                f"and is still waiting for other workers to join the group. Of its {record.size} "
                f"members, only {naming.listing(record.devices)} came. Check that every member "
                "makes the same calls with the same group key, or raise `timeout`. "
                f"{naming.ONE_THREAD}",
            )
            if not record.private:
                return self._break(record, error)
        else:
            error = error_codec.from_proto(withdrawal.error)
        return self._fail(record, error, lambda other: other.spec.instance_key == spec.instance_key)

    def task_lost(self, task: str, incarnation: int) -> list[Answer]:
        answers = []
        for namespace in list(self._namespaces):
            for record in self._records(namespace):
                if any(held_by == incarnation for _, held_by in record.seats):
                    name = "A collective" if record.private else f"Group {record.key[1]}"
                    answers += self._break(record, naming.member_lost(name, task))
        return answers

    def namespace_ended(self, namespace: str) -> list[Answer]:
        error = CancelledError("The context was closed while a group was forming.")
        answers = []
        for record in self._records(namespace):
            answers += self._fail(record, error, lambda _: True)
        self._namespaces.pop(namespace, None)
        return answers

    def _records(self, namespace: str) -> list[_Record]:
        keys = self._namespaces.get(namespace, {})
        return [record for records in keys.values() for record in records]

    def _record_for(self, request: JoinRequest) -> _Record:
        spec, user = request.spec, (request.context, request.spec.era)
        key = (request.context if spec.private_keys else None, spec.group_key)
        records = self._namespaces.setdefault(request.namespace, {}).setdefault(key, [])
        record = next((record for record in reversed(records) if user in record.users), None)
        if record is None and records and records[-1].takes_in(request):
            record = records[-1]
        # A private group's key stands for its devices, so a stranger is a task that has restarted.
        if record and record.private and record.group and _seat(request) not in record.seats:
            records.remove(record)
            record = None
        if record is None:
            old = records[: 1 - ERAS_KEPT]
            records[: len(old)] = [record for record in old if record.waiting]
            records.append(record := _Record(request.namespace, key, spec.group_size))
        record.users.add(user)
        return record

    def _restore(self, record: _Record, group: Group) -> list[Answer]:
        seats = {(member.device, member.endpoint.incarnation): 1 for member in group.members}
        if record.group or record.error or not record.seats.keys() <= seats.keys():
            return []
        record.size, record.seats = len(seats), seats
        return self._answer_all(record, group)

    def _form(self, record: _Record) -> list[Answer]:
        members = {_seat(request): request.member for request in record.waiting.values()}
        group = Group(
            id=self._next_id,
            key=record.key[1],
            private_keys=record.private,
            members=sorted(members.values(), key=_device_order),
        )
        self._next_id += 1
        return self._answer_all(record, group)

    def _answer_all(self, record: _Record, group: Group) -> list[Answer]:
        record.group = group
        tickets, record.waiting = record.waiting, {}
        for ticket in tickets:
            del self._waiting[ticket]
        return [Answer(ticket, group) for ticket in tickets]

    def _break(self, record: _Record, error: OpmeshError) -> list[Answer]:
        record.group, record.error = None, None if record.private else error
        answers = self._fail(record, error, lambda _: True)
        record.seats.clear()
        return answers

    def _fail(
        self, record: _Record, error: OpmeshError, chosen: Callable[[JoinRequest], bool]
    ) -> list[Answer]:
        tickets = [ticket for ticket, request in record.waiting.items() if chosen(request)]
        for ticket in tickets:
            del self._waiting[ticket]
            seat = _seat(record.waiting.pop(ticket))
            record.seats[seat] -= 1
            if not record.seats[seat]:
                del record.seats[seat]
        if not record.waiting and record.group is None and record.error is None:
            keys = self._namespaces[record.namespace]
            keys[record.key].remove(record)
            if not keys[record.key]:
                del keys[record.key]
            if not keys:
                del self._namespaces[record.namespace]
        return [Answer(ticket, error) for ticket in tickets]


def refusal(group: Group, request: JoinRequest) -> OpmeshError | None:
    """Why the request does not fit a group that has formed, if it does not."""
    devices = [member.device for member in group.members]
    if request.spec.group_size != len(devices):
        return _size_mismatch(request, len(devices), devices)
    seat = _seat(request)
    if any((member.device, member.endpoint.incarnation) == seat for member in group.members):
        return None
    name = naming.spec_name(request.spec)
    if request.member.device in devices:
        return naming.member_lost(name, request.member.endpoint.task, "it has restarted")
    return InternalError(
        f"{name} was issued on {request.member.device}, but that group has size {len(devices)} and "
        f"is already full, with {naming.listing(devices)}. "
        "Give each set of devices its own group key."
    )


def _size_mismatch(request: JoinRequest, size: int, devices: list[str]) -> InternalError:
    return InternalError(
        f"{naming.spec_name(request.spec)} was issued on {request.member.device} with group size "
        f"{request.spec.group_size}, but that group has size {size}, as given on "
        f"{naming.listing(devices)}. Give every member the same size, under a new group key or "
        "after om.collective.reset()."
    )


def _seat(request: JoinRequest) -> _Seat:
    return request.member.device, request.member.endpoint.incarnation


def _device_order(member: GroupMember) -> tuple[list[str], int, list[str]]:
    # Each process's members are adjacent, so one set of processes always has the same leader.
    endpoint = member.endpoint
    return _numerically(endpoint.task), endpoint.incarnation, _numerically(member.device)


def _numerically(name: str) -> list[str]:
    """A sort key that puts "task:2" before "task:10"."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+|/)", name)]
