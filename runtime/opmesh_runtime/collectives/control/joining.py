"""A member's first step: finding its group, which the coordinator may have yet to form."""

from __future__ import annotations

from collections.abc import Callable

from opmesh_protos.v1.collective_pb2 import Group, GroupMember, Withdrawal
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec, naming
from opmesh_runtime.base.errors import CancelledError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.agreeing import announce_failure
from opmesh_runtime.collectives.control.attempt import Attempt
from opmesh_runtime.collectives.control.membership import Membership
from opmesh_runtime.collectives.protocol.formation import refusal


def join(attempt: Attempt, on_asked: Callable[[], None]) -> Membership:
    """`on_asked` is called before it waits, if it has to."""
    namespace, caller, spec = attempt.namespace, attempt.caller, attempt.spec
    membership = namespace.membership(caller, spec)
    if membership is None:
        namespace.supersede(caller, spec)
        membership = namespace.joined(caller, spec, _form(attempt, on_asked))
    else:
        check_fit(attempt, membership)
    attempt.membership = membership
    check(attempt, membership)
    return membership


def check(attempt: Attempt, membership: Membership) -> None:
    """Before it announces. Members whose keys opmesh picked must hear that it will not."""
    try:
        attempt.check()
    except OpmeshError as error:
        if attempt.spec.private_keys:
            _leave_word(attempt, membership, error)
        raise


def check_fit(attempt: Attempt, membership: Membership) -> None:
    group = membership.group
    if attempt.device not in membership.ranks or attempt.spec.group_size != len(group.members):
        problem = refusal(group, _request(attempt))
        assert problem is not None
        raise problem


def remind_coordinator(attempt: Attempt, membership: Membership) -> None:
    """One that was killed as the group formed may have answered only some of its members."""
    attempt.process.former.join(_request(attempt, membership.group))


def _request(attempt: Attempt, formed: Group | None = None) -> JoinRequest:
    return JoinRequest(
        namespace=attempt.namespace.name,
        context=attempt.caller.id,
        ticket=next(attempt.process.tickets),
        spec=attempt.spec,
        member=GroupMember(device=attempt.device, endpoint=attempt.process.endpoint),
        aborted_below=attempt.caller.eras.state.aborted_below,
        formed=formed,
    )


def _form(attempt: Attempt, on_asked: Callable[[], None]) -> Group:
    private = attempt.spec.private_keys
    if not private:
        attempt.check()
    former, request = attempt.process.former, _request(attempt)
    joined = former.join(request)
    on_asked()
    kept: Promise[None] = Promise()

    def withdraw(withdrawal: Withdrawal) -> None:
        cancelled = withdrawal.error.code == CancelledError.code.value[0] and not attempt.abort
        if not (private and cancelled):
            former.leave(withdrawal)
            return
        # The other members are sure to come, and must not be left waiting. So this one keeps its
        # place, to tell them once the group has formed.
        error = error_codec.from_proto(withdrawal.error)
        if kept.resolve(None):
            _keep_place(attempt, joined, error)

    try:
        if not attempt.wait_or_withdraw(joined, request.ticket, withdraw, linger=not private):
            raise naming.timed_out(
                attempt.name,
                attempt.timeout,
                f"on {attempt.device}, waiting for other workers to join the group, and the "
                "coordinator does not answer. Check that it is running.",
            )
    finally:
        if not kept.done:
            joined.fail(CancelledError("The join was given up."))
    if attempt.spec.incarnations and not kept.done and _met_an_outage(joined):
        assert joined.error is not None
        _keep_place(attempt, joined, joined.error)
    if kept.done or joined.error is not None:
        attempt.check()
    return joined.result()


def _keep_place(attempt: Attempt, joined: Promise[Group], error: OpmeshError) -> None:
    """For a member that has given up: it tells the others once the group has formed."""

    def answered(_: object) -> None:
        if joined.value is not None:
            membership = attempt.namespace.joined(attempt.caller, attempt.spec, joined.value)
            _leave_word(attempt, membership, error)
        elif _met_an_outage(joined) and attempt.may_be_awaited:
            _keep_place(attempt, attempt.process.former.join(_request(attempt)), error)

    joined.on_done(answered)


def _met_an_outage(joined: Promise[Group]) -> bool:
    return isinstance(joined.error, UnavailableError) and not joined.error.task


def _leave_word(attempt: Attempt, membership: Membership, error: OpmeshError) -> None:
    if membership.lost is None:
        announce_failure(attempt, membership, attempt.for_the_others(error))
