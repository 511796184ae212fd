"""A member's second step: announcing its instance to the leader, and getting the verdict."""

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
from opmesh_runtime.collectives.control.attempt import Attempt
from opmesh_runtime.collectives.control.caller import tell
from opmesh_runtime.collectives.control.membership import Membership


class Ballot:
    """An announcement that has been made."""

    def __init__(
        self,
        attempt: Attempt,
        membership: Membership,
        proposal: Proposal,
        error: common_pb2.Error | None = None,
        precaution: bool = False,
    ) -> None:
        self._attempt, self._membership = attempt, membership
        self._ticket = next(attempt.process.tickets)
        announcement = Announcement(
            ticket=self._ticket,
            group=membership.group,
            rank=membership.ranks[attempt.device],
            instance_key=attempt.spec.instance_key,
            proposal=proposal,
            error=error,
            epoch=attempt.namespace.epoch,
            is_source=attempt.spec.is_source,
            gpu="" if attempt.gpu is None else attempt.gpu.uuid,
            ring=attempt.spec.implementation == "ring",
            precaution=precaution,
        )
        if error is not None and not attempt.spec.private_keys:
            membership.uneven_keys.add(attempt.spec.instance_key)
        self._board = membership.board
        if self._board is not None:
            self._board.detour(1)
        #: Settles with the leader's answer, or fails with its link.
        self.verdict = self._announce(announcement)
        self.verdict.on_done(self._answered)

    @property
    def answer(self) -> CollectiveAnswer | None:
        """From a leader in this process, or in a link's reply."""
        value = self.verdict.value
        if value is None or isinstance(value, CollectiveAnswer):
            return value
        answer: CollectiveAnswer = value.message.collective
        return answer

    def agreed(self) -> CollectiveAnswer:
        """Waits for the verdict, and raises unless the instance is to go ahead."""
        attempt, membership, verdict = self._attempt, self._membership, self.verdict
        if not verdict.done and not attempt.wait_or_withdraw(verdict, self._ticket, self._withdraw):
            error = naming.timed_out(
                attempt.name,
                attempt.timeout,
                f"for {membership.group.members[0].device}, whose process does not answer. "
                "Check that it is running and can be reached, or raise `timeout`.",
            )
            attempt.report_fault(error, breaks=True)
            raise error

        answer = self.answer
        if answer is not None and not answer.HasField("error"):
            membership.proven = True
            return answer
        attempt.check()
        if answer is not None:
            raise error_codec.from_proto(answer.error)
        assert verdict.error is not None
        prefix = f"{attempt.name} on {attempt.device} failed to reach {membership.leader.task}: "
        raise error_codec.from_proto(naming.reworded(verdict.error, prefix))

    def _answered(self, _: object) -> None:
        answer, spec = self.answer, self._attempt.spec
        if not spec.private_keys and (answer is None or answer.HasField("error")):
            self._membership.uneven_keys.add(spec.instance_key)
        if self._board is not None:
            self._board.detour(-1)

    def _announce(self, announcement: Announcement) -> Promise[Any]:
        if self._membership.leads:
            return self._attempt.namespace.leader.announce(announcement)
        item = worker_pb2.Item()
        item.collective_control.announcement.CopyFrom(announcement)
        try:
            return self._attempt.caller.link_to(self._membership.leader).request(item)
        except OpmeshError as error:
            failed: Promise[None] = Promise()
            failed.fail(error)
            return failed

    def _withdraw(self, withdrawal: Withdrawal) -> None:
        attempt, membership = self._attempt, self._membership
        if membership.leads:
            attempt.namespace.leader.withdraw(withdrawal)
        else:
            tell(attempt.caller, membership.leader, CollectiveControl(withdrawal=withdrawal))


def announce_failure(
    attempt: Attempt, membership: Membership, error: common_pb2.Error, precaution: bool = False
) -> None:
    """Has the instance fail for the other members, whenever they come."""
    Ballot(attempt, membership, Proposal(kind=attempt.spec.kind), error, precaution)
