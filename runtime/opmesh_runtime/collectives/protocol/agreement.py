"""The leader's decisions: which announcements make an instance, its order and its data path."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import (
    Announcement,
    CollectiveAnswer,
    CollectiveSpec,
    Group,
    Proposal,
    Retirement,
    Withdrawal,
)
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import (
    has_not_issued,
    instance_name,
    kind_name,
    listing,
    member_lost,
    timed_out,
    who_said_what,
)
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError


class AgreementResponse(NamedTuple):
    """The action that answers announcements. Each announcement gets exactly one answer."""

    tickets: list[int]
    answer: CollectiveAnswer


class RetirementNotice(NamedTuple):
    """The action that tells processes of a retired communicator or a broken group."""

    processes: list[common_pb2.Endpoint]
    retirement: Retirement


Action = AgreementResponse | RetirementNotice


@dataclass(eq=False)
class _Instance:
    group: Group
    key: int
    #: By rank. One may stand for several. Unless there is an `error`, they are all waiting.
    announced: dict[int, Announcement] = field(default_factory=dict)
    #: The same, each once.
    announcements: list[Announcement] = field(default_factory=list)
    #: It has failed, and stays only to say so to the members who have yet to come.
    error: common_pb2.Error | None = None


class _CommunicatorKey(NamedTuple):
    """What instances must have in common to share a communicator."""

    #: Their incarnations, in rank order.
    processes: tuple[int, ...]
    ring: bool
    #: The UUIDs of their hubs.
    gpus: tuple[str, ...]


@dataclass
class _CommunicatorRecord:
    id: int
    processes: list[common_pb2.Endpoint]
    next_sequence: int = 0


class Agreement:
    """The groups that one process leads in one namespace. Not thread-safe.

    Each method takes an event and returns what to do. A group that is neither broken nor in the
    middle of an instance takes up no room here.
    """

    def __init__(self, first_id: int) -> None:
        self._next_id = first_id
        # By group id, then by instance key, oldest first.
        self._instances: dict[int, dict[int, list[_Instance]]] = {}
        self._waiting: dict[int, _Instance] = {}
        self._broken: dict[int, common_pb2.Error] = {}
        self._communicators: dict[_CommunicatorKey, _CommunicatorRecord] = {}
        # The group of the last instance, with its processes by incarnation.
        self._latest: tuple[Group | None, dict[int, common_pb2.Endpoint]] = None, {}

    def announce(self, announcement: Announcement, group: Group) -> list[Action]:
        """`group` is the whole of the one that it names."""
        ranks, ticket = [announcement.rank, *announcement.more_ranks], announcement.ticket
        size = len(group.members)
        if max(ranks) >= size:
            problem = InvalidArgumentError(f"A group of {size} has no rank {max(ranks)}.")
            return [_failure([ticket], error_codec.to_proto(problem))]
        if group.id in self._broken:
            return [_failure([ticket], self._broken[group.id])]
        if announcement.precaution:
            self._forget_precautions(announcement)

        uses = self._instances.setdefault(group.id, {}).setdefault(announcement.instance_key, [])
        for instance in uses:
            if instance.announced.keys().isdisjoint(ranks) and len(instance.group.members) == size:
                break
        else:
            instance = _Instance(group, announcement.instance_key)
            uses.append(instance)
        instance.announced.update(dict.fromkeys(ranks, announcement))
        instance.announcements.append(announcement)
        complete = len(instance.announced) == size
        if complete:
            self._remove(instance)

        if instance.error is not None:
            return [_failure([ticket], instance.error)]
        self._waiting[ticket] = instance
        if announcement.HasField("error"):
            return [self._fail(instance, announcement.error)]
        return self._decide(instance) if complete else []

    def withdraw(self, withdrawal: Withdrawal) -> list[Action]:
        instance = self._waiting.get(withdrawal.ticket)
        if instance is None:
            return []
        if withdrawal.HasField("waited"):
            seconds = withdrawal.waited.ToNanoseconds() / 1e9
            error = error_codec.to_proto(_timed_out(instance, seconds))
            if not instance.group.private_keys:
                fault = Retirement(error=error, group=instance.group, breaks=True)
                return self.retire(fault, instance.group)
        else:
            error = withdrawal.error
        # Nobody can tell a latecomer to this use of the key from the first to come to its next use,
        # except where keys are used once. So only there does the failure wait for latecomers.
        if not instance.group.private_keys:
            self._remove(instance)
        return [self._fail(instance, error)]

    def retire(self, retirement: Retirement, group: Group) -> list[Action]:
        """`group` is the whole of the one that it names, if it breaks that."""
        told: list[common_pb2.Endpoint] = []
        responses: list[Action] = []
        if retirement.breaks and group.id not in self._broken:
            responses = self._break(group.id, retirement.error)
            told = list(self._processes_of(group).values())
        if (communicator := self._take(retirement.communicator)) is not None:
            told = communicator.processes
        notice = Retirement()
        notice.CopyFrom(retirement)
        del notice.group.members[1:]
        return [RetirementNotice(told, notice), *responses] if told else responses

    def release(self, identity: int) -> list[Action]:
        """Lets a communicator finish what it has been given. Later instances get a new one."""
        if (communicator := self._take(identity)) is None:
            return []
        last = Retirement(communicator=identity, instances=communicator.next_sequence)
        return [RetirementNotice(communicator.processes, last)]

    def forget(self, group_id: int) -> list[Action]:
        """For a group that is of no more use: its failed instances wait for nobody any longer."""
        for instance in self._all([group_id]):
            if instance.error is not None:
                self._remove(instance)
        self._broken.pop(group_id, None)
        return []

    def task_lost(self, task: str, incarnation: int, reason: str) -> list[Action]:
        """Clears away what the process was part of. Every member hears of the loss by itself."""
        for key in [key for key in self._communicators if incarnation in key.processes]:
            del self._communicators[key]
        actions: list[Action] = []
        for instance in self._all(self._instances):
            if any(member.endpoint.incarnation == incarnation for member in instance.group.members):
                self._remove(instance)
                if instance.error is None:
                    error = member_lost(_name(instance), task, reason)
                    actions.append(self._fail(instance, error_codec.to_proto(error)))
        return actions

    def _decide(self, instance: _Instance) -> list[Action]:
        announcements = instance.announcements
        first = announcements[0].proposal
        if any(other.proposal != first for other in announcements[1:]):
            return [self._fail(instance, error_codec.to_proto(_mismatch(instance)))]
        sources = sorted(
            rank
            for each in announcements
            if each.is_source
            for rank in (each.rank, *each.more_ranks)
        )
        if first.kind == CollectiveSpec.KIND_BROADCAST and len(sources) != 1:
            return [self._fail(instance, error_codec.to_proto(_wrong_sources(instance, sources)))]

        processes = self._processes_of(instance.group)
        ring, hubs, gpus = choose_path(announcements, instance.group)
        key = _CommunicatorKey(tuple(processes), ring, gpus)

        communicator = self._communicators.get(key)
        if communicator is None:
            communicator = self._communicators[key] = _CommunicatorRecord(
                self._next_id, list(processes.values())
            )
            self._next_id += 1

        answer = CollectiveAnswer(
            communicator=communicator.id,
            sequence=communicator.next_sequence,
            source=sources[0] if sources else 0,
            hubs=hubs,
            ring=ring,
        )
        communicator.next_sequence += 1
        return [AgreementResponse(self._release(instance), answer)]

    def _take(self, identity: int) -> _CommunicatorRecord | None:
        key = next((key for key, each in self._communicators.items() if each.id == identity), None)
        return None if key is None else self._communicators.pop(key)

    def _processes_of(self, group: Group) -> dict[int, common_pb2.Endpoint]:
        if self._latest[0] is not group:
            self._latest = group, {m.endpoint.incarnation: m.endpoint for m in group.members}
        return self._latest[1]

    def _forget_precautions(self, latest: Announcement) -> None:
        for instance in self._all([latest.group.id]):
            own = instance.announced.get(latest.rank)
            failed = instance.error is not None
            if failed and own is not None and own.precaution and instance.key < latest.instance_key:
                self._remove(instance)

    def _break(self, group_id: int, error: common_pb2.Error) -> list[Action]:
        self._broken[group_id] = error
        instances = self._all([group_id])
        self._instances.pop(group_id, None)
        return [self._fail(instance, error) for instance in instances if instance.error is None]

    def _fail(self, instance: _Instance, error: common_pb2.Error) -> AgreementResponse:
        instance.error = error
        return _failure(self._release(instance), error)

    def _release(self, instance: _Instance) -> list[int]:
        # The leader's own members come last, so that the others' answers are already on their way.
        ordered = sorted(instance.announcements, key=attrgetter("rank"), reverse=True)
        tickets = [announcement.ticket for announcement in ordered]
        for ticket in tickets:
            del self._waiting[ticket]
        return tickets

    def _remove(self, instance: _Instance) -> None:
        keys = self._instances[instance.group.id]
        keys[instance.key].remove(instance)
        if not keys[instance.key]:
            del keys[instance.key]
            if not keys:
                del self._instances[instance.group.id]

    def _all(self, group_ids: Iterable[int]) -> list[_Instance]:
        return [
            instance
            for group_id in group_ids
            for uses in self._instances.get(group_id, {}).values()
            for instance in uses
        ]


def _failure(tickets: list[int], error: common_pb2.Error) -> AgreementResponse:
    return AgreementResponse(tickets, CollectiveAnswer(error=error))


def _name(instance: _Instance) -> str:
    first, group = instance.announced[min(instance.announced)].proposal, instance.group
    return first.label or instance_name(first.kind, group.key, instance.key, group.private_keys)


def _timed_out(instance: _Instance, seconds: float) -> OpmeshError:
    members, came = instance.group.members, instance.announced
    absent = [member.device for rank, member in enumerate(members) if rank not in came]
    return timed_out(_name(instance), seconds, has_not_issued(absent))


def _mismatch(instance: _Instance) -> OpmeshError:
    said = who_said_what(
        (member.device, _describe(instance.announced[rank].proposal))
        for rank, member in enumerate(instance.group.members)
    )
    return InvalidArgumentError(
        f"The members of {_name(instance)} disagree: {said}. "
        "Give every member the same kind of collective, op, dtype and shape."
    )


def _wrong_sources(instance: _Instance, ranks: list[int]) -> OpmeshError:
    sources = listing([instance.group.members[rank].device for rank in ranks])
    return InvalidArgumentError(
        f"{_name(instance)} needs exactly one source, but {sources or 'no member'} said "
        "is_source=True."
    )


def _describe(proposal: Proposal) -> str:
    kind = f"{proposal.label} " if proposal.label else kind_name(proposal.kind)
    op = proposal.op and f"op={proposal.op}, "
    return f"{kind}({op}dtype={proposal.dtype}, shape={list(proposal.shape)})"


class DataPath(NamedTuple):
    """How an instance's data moves. By default, in shared memory if possible, else over sockets."""

    #: Over sockets in any case.
    ring: bool = False
    #: As in `CollectiveAnswer`. If there are any, the data stays on GPUs.
    hubs: tuple[int, ...] = ()
    #: The UUID of each process's hub.
    gpus: tuple[str, ...] = ()


_THROUGH_HOSTS = DataPath()


def choose_path(announcements: Sequence[Announcement], group: Group) -> DataPath:
    """Takes all the members' announcements. The leader decides, so that all agree."""
    if any(announcement.ring for announcement in announcements):
        return DataPath(ring=True)
    gpus: dict[int, str] = {}
    for each in announcements:
        if not each.gpu or len(each.more_gpus) != len(each.more_ranks):
            return _THROUGH_HOSTS
        gpus.update(zip((each.rank, *each.more_ranks), (each.gpu, *each.more_gpus), strict=True))
    processes: dict[int, list[int]] = {}
    for rank, member in enumerate(group.members):
        processes.setdefault(member.endpoint.incarnation, []).append(rank)

    # NCCL refuses two ranks on one GPU. Those with the fewest GPUs to choose from choose first.
    hubs: dict[str, int] = {}
    for ranks in sorted(processes.values(), key=lambda r: len({gpus[n] for n in r})):
        hub = next((rank for rank in ranks if gpus[rank] not in hubs), None)
        if hub is None:
            return _THROUGH_HOSTS
        hubs[gpus[hub]] = hub
    chosen = sorted(hubs.values())
    # Every member is sent them, so those that go without saying are left out.
    usual = {ranks[0] for ranks in processes.values()} - {0}
    named = tuple(hub for hub in chosen if hub not in usual)
    return DataPath(hubs=named, gpus=tuple(gpus[hub] for hub in chosen))
