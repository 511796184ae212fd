"""The steps before any data moves: a member joins its group, and agrees on the instance.

The coordinator forms a group once. After that, each member announces every instance to the leader,
which is the process of rank 0, and gets one response. A large group's members come down a tree,
and announcements go up it if its keys are used once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.collective_pb2 import (
    Announcement,
    CollectiveAnswer,
    CollectiveControl,
    Group,
    GroupMember,
    Proposal,
    Withdrawal,
)
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import with_prefix
from opmesh_runtime.base.errors import AbortedError, CancelledError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise, failed
from opmesh_runtime.collectives.control.communicator import KEY_CLASSES, FormedGroup
from opmesh_runtime.collectives.control.member_call import MemberCall
from opmesh_runtime.collectives.control.process import tell
from opmesh_runtime.collectives.protocol.formation import misfit_error


def join(call: MemberCall, on_asked: Callable[[], None]) -> FormedGroup:
    """Returns the member's group. If it has to wait for that, it first calls `on_asked`."""
    namespace, spec = call.namespace, call.spec
    formed = namespace.find_group(spec)
    if formed is None:
        namespace.supersede(spec)
        formed = _form(call, on_asked)
    else:
        check_fit(call, formed)
    call.formed = formed
    check_before_announcing(call, formed)
    return formed


def check_before_announcing(call: MemberCall, formed: FormedGroup) -> None:
    """Raises if the call must end. A group with private keys is told, since its members wait."""
    try:
        call.check()
    except OpmeshError as error:
        if call.spec.private_keys:
            _announce_giving_up(call, formed, error)
        raise


def check_fit(call: MemberCall, formed: FormedGroup) -> None:
    group = formed.group
    if call.device not in formed.ranks or call.spec.group_size != len(group.members):
        problem = misfit_error(group, join_request(call))
        assert problem is not None
        raise problem


def remind_coordinator(call: MemberCall, formed: FormedGroup) -> None:
    """Repeats a group to the coordinator, which may have died before it answered everyone."""
    if formed.leads or not formed.has_tree:  # In a tree, the others have had it from the leader.
        call.process.rendezvous.join(join_request(call, formed.group))


def join_request(call: MemberCall, formed: Group | None = None) -> JoinRequest:
    request = JoinRequest(
        namespace=call.namespace.name,
        context=call.caller.id,
        ticket=next(call.process.tickets),
        spec=call.spec,
        member=GroupMember(device=call.device, endpoint=call.process.endpoint),
        aborted_below=call.caller.eras.state.aborted_below,
        formed=formed,
    )
    for name in ("devices", "incarnations"):  # The coordinator has no use for them.
        request.spec.ClearField(name)
    return request


def _form(call: MemberCall, on_asked: Callable[[], None]) -> FormedGroup:
    private = call.spec.private_keys
    if not private:
        call.check()
    rendezvous, request = call.process.rendezvous, join_request(call)
    joined = call.namespace.member_lists.join(request)
    on_asked()
    kept: Promise[None] = Promise()

    def withdraw(withdrawal: Withdrawal) -> None:
        cancelled = withdrawal.error.code == CancelledError.code.value[0] and not call.abort
        if not (private and cancelled):
            rendezvous.leave(withdrawal)
            return
        # The other members are sure to come, and must not be left waiting. So this one keeps its
        # place, to tell them once the group has formed.
        error = error_codec.from_proto(withdrawal.error)
        if kept.resolve(None):
            _stay_joined(call, joined, error)

    try:
        if not call.wait_or_withdraw(joined, request.ticket, withdraw, linger=not private):
            raise call.timeout_error(
                f"on {call.device}, waiting for other workers to join the group, and the "
                "coordinator does not answer. Check that it is running."
            )
    except BaseException:
        ended = kept.done or joined.fail(CancelledError("The join was given up."))
        if not ended and joined.value is not None:  # Others may ask it for the members.
            call.namespace.joined(call.spec, joined.value)
        raise
    if call.spec.incarnations and not kept.done and _met_an_outage(joined):
        assert joined.error is not None
        _stay_joined(call, joined, joined.error)
    if kept.done or joined.error is not None:
        call.check()
    return call.namespace.joined(call.spec, joined.result())


def _stay_joined(call: MemberCall, joined: Promise[Group], error: OpmeshError) -> None:
    """Keeps the join of a member that has given up, to tell the others once the group forms."""

    def answered(_: object) -> None:
        if joined.value is not None:
            formed = call.namespace.joined(call.spec, joined.value)
            _announce_giving_up(call, formed, error)
        elif _met_an_outage(joined) and call.may_be_awaited:
            _stay_joined(call, call.namespace.member_lists.join(join_request(call)), error)

    joined.on_done(answered)


def _met_an_outage(joined: Promise[Group]) -> bool:
    return isinstance(joined.error, UnavailableError) and not joined.error.task


def _announce_giving_up(call: MemberCall, formed: FormedGroup, error: OpmeshError) -> None:
    if formed.lost is None:
        announce_failure(call, formed, call.error_for_peers(error))


class AgreementRequest:
    """A member's announcement of one instance, which is sent to the leader when this is made."""

    def __init__(
        self,
        call: MemberCall,
        formed: FormedGroup,
        proposal: Proposal,
        error: common_pb2.Error | None = None,
        precaution: bool = False,
    ) -> None:
        self._call, self._formed = call, formed
        self._ticket = next(call.process.tickets)
        known = formed.leads or formed.has_tree or (formed.confirmed and error is None)
        announcement = Announcement(
            ticket=self._ticket,
            group=Group(id=formed.id) if known else formed.group,
            rank=formed.ranks[call.device],
            instance_key=call.spec.instance_key,
            proposal=proposal,
            error=error,
            is_source=call.spec.is_source,
            gpu="" if call.gpu is None else call.gpu.uuid,
            ring=call.spec.implementation == "ring",
            precaution=precaution,
        )
        if error is not None and not call.spec.private_keys:
            formed.failed_keys.add(call.spec.instance_key % KEY_CLASSES)
        self._fast_path = formed.communicator.fast_path if formed.communicator else None
        if self._fast_path is not None:
            self._fast_path.bypass(1)
        #: Settles with the leader's answer, or fails with its link.
        self.response = self._announce(announcement)
        self.response.on_done(self._answered)

    @property
    def answer(self) -> CollectiveAnswer | None:
        """The leader's answer if it has come, whether from this process or in a link's reply."""
        value = self.response.value
        if value is None or isinstance(value, CollectiveAnswer):
            return value
        answer: CollectiveAnswer = value.message.collective
        return answer

    def agreed(self) -> CollectiveAnswer:
        """Waits for the response, and raises unless the instance is to go ahead."""
        call, formed, response = self._call, self._formed, self.response
        if not response.done and not call.wait_or_withdraw(response, self._ticket, self._withdraw):
            silent = formed.group.members[0].device
            if formed.place is not None:
                path = formed.place.ancestors or [formed.leader]
                silent = " or ".join(process.task for process in path)
            raise call.timeout_error(
                f"for {silent}, whose process does not answer. "
                "Check that it is running and can be reached, or raise `timeout`.",
                breaks=True,
            )

        answer = self.answer
        if answer is not None and not answer.HasField("error"):
            formed.confirmed = True
            return answer
        if isinstance(response.error, AbortedError):
            call.process.catch_up()  # The leader has dropped the group, and may know of a loss.
        call.check()
        if answer is not None:
            raise error_codec.from_proto(answer.error)
        assert response.error is not None
        prefix = f"{call.name} on {call.device} failed to reach {formed.leader.task}: "
        raise error_codec.from_proto(with_prefix(response.error, prefix))

    def _answered(self, _: object) -> None:
        answer, spec = self.answer, self._call.spec
        if not spec.private_keys and (answer is None or answer.HasField("error")):
            self._formed.failed_keys.add(spec.instance_key % KEY_CLASSES)
        if self._fast_path is not None:
            self._fast_path.bypass(-1)

    def _announce(self, announcement: Announcement) -> Promise[Any]:
        if self._formed.leads:
            return self._call.namespace.leader.announce(announcement, self._formed.group)
        if self._formed.place is not None:
            return self._call.namespace.relay.announce(announcement, self._formed.place)
        item = worker_pb2.Item()
        item.collective_control.announcement.CopyFrom(announcement)
        try:
            link = self._call.caller.link_to(self._formed.leader)
        except OpmeshError as error:
            return failed(error)
        response = link.request(item, flush=None)
        link.outbox.write_now()
        return response

    def _withdraw(self, withdrawal: Withdrawal) -> None:
        call, formed = self._call, self._formed
        if formed.leads or formed.place is not None:
            call.namespace.withdraw(withdrawal)
        else:
            tell(call.caller, formed.leader, CollectiveControl(withdrawal=withdrawal))


def announce_failure(
    call: MemberCall, formed: FormedGroup, error: common_pb2.Error, precaution: bool = False
) -> None:
    """Has the instance fail for the other members, whenever they come."""
    AgreementRequest(
        call, formed, Proposal(kind=call.spec.kind, label=call.spec.label), error, precaution
    )
