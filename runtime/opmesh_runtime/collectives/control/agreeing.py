"""A member's second step: announcing its instance to the leader, and getting the response."""

from __future__ import annotations

from typing import Any

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.collective_pb2 import (
    Announcement,
    CollectiveAnswer,
    CollectiveControl,
    Proposal,
    Withdrawal,
)
from opmesh_runtime.base import error_codec, naming
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.attempt import MemberCall
from opmesh_runtime.collectives.control.caller import tell
from opmesh_runtime.collectives.control.membership import FormedGroup


class AgreementRequest:
    """An announcement that has been made."""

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
        announcement = Announcement(
            ticket=self._ticket,
            group=formed.group,
            rank=formed.ranks[call.device],
            instance_key=call.spec.instance_key,
            proposal=proposal,
            error=error,
            epoch=call.namespace.epoch,
            is_source=call.spec.is_source,
            gpu="" if call.gpu is None else call.gpu.uuid,
            ring=call.spec.implementation == "ring",
            precaution=precaution,
        )
        if error is not None and not call.spec.private_keys:
            formed.failed_keys.add(call.spec.instance_key)
        self._fast_path = formed.fast_path
        if self._fast_path is not None:
            self._fast_path.bypass(1)
        #: Settles with the leader's answer, or fails with its link.
        self.response = self._announce(announcement)
        self.response.on_done(self._answered)

    @property
    def answer(self) -> CollectiveAnswer | None:
        """From a leader in this process, or in a link's reply."""
        value = self.response.value
        if value is None or isinstance(value, CollectiveAnswer):
            return value
        answer: CollectiveAnswer = value.message.collective
        return answer

    def agreed(self) -> CollectiveAnswer:
        """Waits for the response, and raises unless the instance is to go ahead."""
        call, formed, response = self._call, self._formed, self.response
        if not response.done and not call.wait_or_withdraw(response, self._ticket, self._withdraw):
            error = naming.timed_out(
                call.name,
                call.timeout,
                f"for {formed.group.members[0].device}, whose process does not answer. "
                "Check that it is running and can be reached, or raise `timeout`.",
            )
            call.report_fault(error, breaks=True)
            raise error

        answer = self.answer
        if answer is not None and not answer.HasField("error"):
            formed.confirmed = True
            return answer
        call.check()
        if answer is not None:
            raise error_codec.from_proto(answer.error)
        assert response.error is not None
        prefix = f"{call.name} on {call.device} failed to reach {formed.leader.task}: "
        raise error_codec.from_proto(naming.with_prefix(response.error, prefix))

    def _answered(self, _: object) -> None:
        answer, spec = self.answer, self._call.spec
        if not spec.private_keys and (answer is None or answer.HasField("error")):
            self._formed.failed_keys.add(spec.instance_key)
        if self._fast_path is not None:
            self._fast_path.bypass(-1)

    def _announce(self, announcement: Announcement) -> Promise[Any]:
        if self._formed.leads:
            return self._call.namespace.leader.announce(announcement)
        item = worker_pb2.Item()
        item.collective_control.announcement.CopyFrom(announcement)
        try:
            return self._call.caller.link_to(self._formed.leader).request(item)
        except OpmeshError as error:
            failed: Promise[None] = Promise()
            failed.fail(error)
            return failed

    def _withdraw(self, withdrawal: Withdrawal) -> None:
        call, formed = self._call, self._formed
        if formed.leads:
            call.namespace.leader.withdraw(withdrawal)
        else:
            tell(call.caller, formed.leader, CollectiveControl(withdrawal=withdrawal))


def announce_failure(
    call: MemberCall, formed: FormedGroup, error: common_pb2.Error, precaution: bool = False
) -> None:
    """Has the instance fail for the other members, whenever they come."""
    AgreementRequest(call, formed, Proposal(kind=call.spec.kind), error, precaution)
