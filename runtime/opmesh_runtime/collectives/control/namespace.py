"""One namespace's groups and communicators in one process, and the leader of some of them."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import (
    Announcement,
    CollectiveAnswer,
    CollectiveControl,
    CollectiveSpec,
    Group,
    Retirement,
    Withdrawal,
)
from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_protos.v1.report_pb2 import GroupReport
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import member_lost
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    AbortedError,
    InvalidArgumentError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.communicator import Communicator, FormedGroup
from opmesh_runtime.collectives.control.joining import MemberLists
from opmesh_runtime.collectives.control.process import Caller, LocalProcess, tell
from opmesh_runtime.collectives.control.relay import Relay
from opmesh_runtime.collectives.protocol.agreement import (
    Action,
    Agreement,
    AgreementResponse,
    RetirementNotice,
)
from opmesh_runtime.collectives.protocol.formation import ERAS_KEPT
from opmesh_runtime.collectives.protocol.topology import branches, head_of
from opmesh_runtime.membership.view import ends_with

_LOSSES_KEPT = 1024


class _GroupKey(NamedTuple):
    private: bool
    group: int


class Namespace:
    """A context's groups, communicators and leader, in one process. No method blocks."""

    def __init__(self, caller: Caller, process: LocalProcess) -> None:
        self.caller, self.name = caller, caller.namespace
        self.process = process
        self.leader = Leader(self._pass_on)
        self.relay, self.member_lists = Relay(caller, process), MemberLists(caller, process)
        self._forgotten: deque[_GroupKey] = deque()  # Finalizers append to it.
        # Guards changes of the fields below. The dicts are also read without it, one key at a time.
        self._lock = threading.Lock()
        self._groups: dict[_GroupKey, dict[int, FormedGroup]] = {}  # Then by era.
        #: Also those that it has let go of, while a member still waits in one.
        self.by_id: weakref.WeakValueDictionary[int, FormedGroup] = weakref.WeakValueDictionary()
        self._endpoints: dict[int, Endpoint] = {}  # Of the groups' live members, by incarnation.
        self._losses: dict[_GroupKey, str] = {}  # The task that each of the latest has lost.
        # Retired ones stay, so that a response that names one fails instead of connecting anew.
        self._communicators: dict[int, Communicator] = {}
        # How many instances those have that were released before any response named them here.
        self._released: dict[int, int] = {}
        #: Why it has closed. Waiting members poll it.
        self.closed: OpmeshError | None = None

    def find_group(self, spec: CollectiveSpec) -> FormedGroup | None:
        """The group that the spec names, or None if it has yet to be joined."""
        known = self._groups.get(_key(spec), {}).get(spec.era)
        return None if known is None or known.forms_anew else known

    def lost_member(self, spec: CollectiveSpec) -> str | None:
        """For a group that is forming: the task of a member that will never come, if it knows one.

        A spec that names only some has a key that stands for all, so an earlier loss still holds.
        """
        earlier = self._losses.get(_key(spec)) if len(spec.devices) < spec.group_size else None
        return earlier or self.process.lost_member(spec)

    def endpoints(self) -> list[Endpoint]:
        with self._lock:
            return list(self._endpoints.values())

    def forget(self, group_key: int) -> None:
        self._forgotten.append(_GroupKey(True, group_key))

    def supersede(self, spec: CollectiveSpec) -> None:
        """Before a group forms anew: other clients that still use the old one must not wait."""
        if spec.private_keys or self.name == f"{self.caller.id:x}":
            return
        for era, old in self._groups.get(_key(spec), {}).items():
            if era < spec.era and old.error is None:
                error = AbortedError(
                    f"Group {spec.group_key} is forming anew, because a client of the namespace "
                    f"{self.name!r} has called om.collective.reset(). Call it in every client."
                )
                self.report_fault(old, error, communicator=0, breaks=True)

    def joined(self, spec: CollectiveSpec, group: Group) -> FormedGroup:
        key = _key(spec)
        with self._lock:
            self._drop_forgotten()
            eras = self._groups.get(key, {})
            known = eras.get(spec.era)
            if known is None or known.group.id != group.id:
                once = spec.private_keys or spec.keys_used_once
                known = self.by_id[group.id] = FormedGroup(group, self.process.incarnation, once)
                kept = {era: eras[era] for era in sorted(eras)[1 - ERAS_KEPT :]}
                self._groups[key] = {**kept, spec.era: known}
                self._endpoints.update(known.processes)
        if known.has_tree:  # Only now, so that announcements from below need only its id.
            self.member_lists.get(group.id).resolve(group)
        self.process.meet(known.processes.values())
        for endpoint in known.processes.values():
            if known.lost is None and self.process.is_lost(endpoint):
                with self._lock:
                    self._note_loss(key, known, endpoint.task, "")
        return known

    def communicator(self, response: CollectiveAnswer, formed: FormedGroup) -> Communicator:
        identity, hub = response.communicator, None
        if (communicator := self._communicators.get(identity)) is not None:
            return communicator
        if response.hubs:
            rank = min(set(response.hubs) & set(formed.ranks.values()), default=formed.layout.first)
            hub = self.process.gpu(formed.group.members[rank].device)
        with self._lock:
            if identity not in self._communicators:
                processes, backend = formed.processes, None
                # Whatever rules out connecting also ends the member's wait.
                lost = formed.lost or any(map(self.process.is_lost, processes.values()))
                if self.closed is None and not lost:
                    peers = list(processes.values())
                    backend = self.process.connect(self.name, identity, peers, response.ring, hub)
                communicator = Communicator(identity, frozenset(processes), backend, hub)
                self._communicators[identity] = communicator
                if backend is None:
                    communicator.retire(self.closed or OpmeshError("a member was lost"))
            communicator, others = self._communicators[identity], [*self._communicators.values()]
            instances = self._released.pop(identity, None)
        if instances is not None:
            communicator.release(instances)
        self._release_outgrown(communicator, others)
        return communicator

    def report_fault(
        self, formed: FormedGroup, error: OpmeshError, communicator: int, breaks: bool
    ) -> None:
        unknown = breaks and not (formed.confirmed or formed.has_tree)  # To the leader, perhaps.
        retirement = Retirement(
            communicator=communicator,
            error=error_codec.to_proto(error),
            group=formed.group if unknown else head_of(formed.group, 1),
            breaks=breaks,
            reporter=self.process.endpoint.task,
        )
        if not formed.leads and formed.lost is None:
            tell(self.caller, formed.leader, CollectiveControl(retirement=retirement))
        self.retire(retirement)

    def withdraw(self, withdrawal: Withdrawal) -> None:
        if not self.relay.withdraw(withdrawal):
            self.leader.withdraw(withdrawal)

    def retire(self, retirement: Retirement, onward: Sequence[Endpoint] = ()) -> None:
        """Takes a member's report, or the leader's notice."""
        group, identity = retirement.group, retirement.communicator
        if retirement.HasField("instances"):
            for branch in branches(range(-1, len(onward))):
                first, *rest = onward[branch.start : branch.stop]
                tell(self.caller, first, CollectiveControl(retirement=retirement, onward=rest))
            self._release(identity, retirement.instances)
            return
        # First, so that whoever sees the failure here and tries again gets a new communicator.
        if not group.members or group.members[0].endpoint.incarnation == self.process.incarnation:
            formed = self.by_id.get(group.id)
            self.leader.retire(retirement, group if formed is None else formed.group)
        error = self._as_seen_here(retirement)
        if retirement.breaks:
            self._break(group, error)
        if not identity:
            return
        with self._lock:
            if identity not in self._communicators:
                self._communicators[identity] = Communicator(identity, frozenset(), None)
            communicator = self._communicators[identity]
        communicator.retire(error, group.id)

    def task_lost(self, task: str, incarnation: int, reason: str) -> None:
        """Takes the loss of one process, or of a worker with every client's process there."""
        with self._lock:
            lost = {key for key, each in self._endpoints.items() if ends_with(each, incarnation)}
            lost.add(incarnation)
            for each in lost:
                self._endpoints.pop(each, None)
            for key, eras in list(self._groups.items()):
                for formed in eras.values():
                    if formed.lost is None and not lost.isdisjoint(formed.processes):
                        self._note_loss(key, formed, task, reason)
                if key.private and all(formed.lost for formed in eras.values()):
                    del self._groups[key]
            communicators = list(self._communicators.values())
        for each in lost:
            self.leader.task_lost(task, each, reason)
        for communicator in communicators:
            if not lost.isdisjoint(communicator.processes):
                communicator.retire(member_lost("The collective", task, reason))

    def report(self) -> list[GroupReport]:
        """The groups of the present era."""
        era = self.caller.eras.state.current
        with self._lock:
            self._drop_forgotten()
            groups = [eras[era] for eras in self._groups.values() if era in eras]
        reports = []
        for formed in groups:
            group, fault = formed.reported, None
            if formed.forms_anew:
                continue
            if formed.lost or formed.error:
                fault = error_codec.to_proto(formed.fault(f"Group {group.key}"))
            reports.append(GroupReport(namespace=self.name, group=group, error=fault))
        return reports

    def close(self, error: OpmeshError) -> None:
        with self._lock:
            self.closed = error
            self._groups.clear()
            communicators, self._communicators = self._communicators, {}
        self.leader.close(error)
        for communicator in communicators.values():
            communicator.retire(error)

    def _note_loss(self, key: _GroupKey, formed: FormedGroup, task: str, reason: str) -> None:
        formed.lost = (task, reason)
        if key.private:
            self._losses[key] = task
            if len(self._losses) > _LOSSES_KEPT:
                del self._losses[next(iter(self._losses))]

    def _drop_forgotten(self) -> None:
        while self._forgotten:
            for formed in self._groups.pop(self._forgotten.popleft(), {}).values():
                self.leader.forget(formed.id)

    def _release_outgrown(self, new: Communicator, known: list[Communicator]) -> None:
        """When a set of processes first connects, frees the communicators of the sets within it.

        Each holds threads, sockets or memory, and a job that has grown will not use it again. A
        program that does use both sets connects the smaller once more, and then keeps both.
        """
        alike = [c for c in known if c is not new and (c.hub is None) == (new.hub is None)]
        if all(other.processes != new.processes for other in alike):
            for other in alike:
                if len(other.processes) > 1 and other.processes < new.processes:
                    self.leader.release(other.id)

    def _release(self, identity: int, instances: int) -> None:
        with self._lock:
            if (communicator := self._communicators.get(identity)) is None:
                self._released[identity] = instances
                return
        communicator.release(instances)

    def _as_seen_here(self, retirement: Retirement) -> OpmeshError:
        """Each end of a cut blames the other."""
        error = error_codec.from_proto(retirement.error)
        own = short_task(self.process.endpoint.task)
        if isinstance(error, UnavailableError) and error.task == own and retirement.reporter:
            return UnavailableError(error.message, retirement.reporter)
        return error

    def _break(self, group: Group, error: OpmeshError) -> None:
        with self._lock:
            for known in self._groups.get(_GroupKey(False, group.key), {}).values():
                if known.group.id == group.id and not (known.error or known.lost):
                    known.error = error

    def _pass_on(self, notice: RetirementNotice) -> None:
        """News of a fault goes straight to each, since any process between may be at fault."""
        if notice.retirement.HasField("instances"):
            self.retire(notice.retirement, notice.processes[1:])  # The leader is the first.
            return
        for endpoint in notice.processes:
            if endpoint.incarnation == self.process.incarnation:
                self.retire(notice.retirement)
            else:
                tell(self.caller, endpoint, CollectiveControl(retirement=notice.retirement))


def _key(spec: CollectiveSpec) -> _GroupKey:
    return _GroupKey(spec.private_keys, spec.group_key)


class Leader:
    """The shell around `Agreement`: it locks it and carries out its actions. No method blocks."""

    def __init__(self, notify: Callable[[RetirementNotice], None]) -> None:
        self._notify = notify
        self._lock = threading.Lock()  # Guards the fields below.
        self._agreement = Agreement(first_id=random_id())
        self._responses: dict[int, Promise[CollectiveAnswer]] = {}
        self._closed: CollectiveAnswer | None = None

    def announce(self, announcement: Announcement, group: Group) -> Promise[CollectiveAnswer]:
        response: Promise[CollectiveAnswer] = Promise()

        def event() -> list[Action]:
            if self._responses.setdefault(announcement.ticket, response) is response:
                return self._agreement.announce(announcement, group)
            response.fail(InvalidArgumentError(f"Ticket {announcement.ticket} is already in use."))
            return []

        self._apply(event)
        if self._closed is not None:
            response.resolve(self._closed)
        return response

    def withdraw(self, withdrawal: Withdrawal) -> None:
        self._apply(lambda: self._agreement.withdraw(withdrawal))

    def retire(self, retirement: Retirement, group: Group) -> None:
        self._apply(lambda: self._agreement.retire(retirement, group))

    def release(self, communicator: int) -> None:
        self._apply(lambda: self._agreement.release(communicator))

    def forget(self, group_id: int) -> None:
        self._apply(lambda: self._agreement.forget(group_id))

    def task_lost(self, task: str, incarnation: int, reason: str) -> None:
        self._apply(lambda: self._agreement.task_lost(task, incarnation, reason))

    def close(self, error: OpmeshError) -> None:
        answer = CollectiveAnswer(error=error_codec.to_proto(error))
        with self._lock:
            self._closed = answer
            responses, self._responses = self._responses, {}
        for response in responses.values():
            response.resolve(answer)

    def _apply(self, event: Callable[[], list[Action]]) -> None:
        with self._lock:
            if self._closed is not None:
                return
            actions = event()
            answered = [
                (self._responses.pop(ticket), action.answer)
                for action in actions
                if isinstance(action, AgreementResponse)
                for ticket in action.tickets
            ]
        # Notices first, so that a member which a fault wakes already knows of it.
        for action in actions:
            if isinstance(action, RetirementNotice):
                self._notify(action)
        for response, answer in answered:
            response.resolve(answer)
