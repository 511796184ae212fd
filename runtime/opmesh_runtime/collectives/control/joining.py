"""A member's first step: finding its group, which the coordinator may have yet to form."""

from __future__ import annotations

from collections.abc import Callable

from opmesh_protos.v1.collective_pb2 import Group, GroupMember, Withdrawal
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec, naming
from opmesh_runtime.base.errors import CancelledError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.agreeing import announce_failure
from opmesh_runtime.collectives.control.attempt import MemberCall
from opmesh_runtime.collectives.control.membership import FormedGroup
from opmesh_runtime.collectives.protocol.formation import misfit_error


def join(call: MemberCall, on_asked: Callable[[], None]) -> FormedGroup:
    """`on_asked` is called before it waits, if it has to."""
    namespace, caller, spec = call.namespace, call.caller, call.spec
    formed = namespace.find_group(caller, spec)
    if formed is None:
        namespace.supersede(caller, spec)
        formed = namespace.joined(caller, spec, _form(call, on_asked))
    else:
        check_fit(call, formed)
    call.formed = formed
    check_before_announcing(call, formed)
    return formed


def check_before_announcing(call: MemberCall, formed: FormedGroup) -> None:
    """Before it announces. Members whose keys opmesh picked must hear that it will not."""
    try:
        call.check()
    except OpmeshError as error:
        if call.spec.private_keys:
            _announce_giving_up(call, formed, error)
        raise


def check_fit(call: MemberCall, formed: FormedGroup) -> None:
    group = formed.group
    if call.device not in formed.ranks or call.spec.group_size != len(group.members):
        problem = misfit_error(group, _request(call))
        assert problem is not None
        raise problem


def remind_coordinator(call: MemberCall, formed: FormedGroup) -> None:
    """One that was killed as the group formed may have answered only some of its members."""
    call.process.rendezvous.join(_request(call, formed.group))


def _request(call: MemberCall, formed: Group | None = None) -> JoinRequest:
    return JoinRequest(
        namespace=call.namespace.name,
        context=call.caller.id,
        ticket=next(call.process.tickets),
        spec=call.spec,
        member=GroupMember(device=call.device, endpoint=call.process.endpoint),
        aborted_below=call.caller.eras.state.aborted_below,
        formed=formed,
    )


def _form(call: MemberCall, on_asked: Callable[[], None]) -> Group:
    private = call.spec.private_keys
    if not private:
        call.check()
    rendezvous, request = call.process.rendezvous, _request(call)
    joined = rendezvous.join(request)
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
            raise naming.timed_out(
                call.name,
                call.timeout,
                f"on {call.device}, waiting for other workers to join the group, and the "
                "coordinator does not answer. Check that it is running.",
            )
    finally:
        if not kept.done:
            joined.fail(CancelledError("The join was given up."))
    if call.spec.incarnations and not kept.done and _met_an_outage(joined):
        assert joined.error is not None
        _stay_joined(call, joined, joined.error)
    if kept.done or joined.error is not None:
        call.check()
    return joined.result()


def _stay_joined(call: MemberCall, joined: Promise[Group], error: OpmeshError) -> None:
    """For a member that has given up: it tells the others once the group has formed."""

    def answered(_: object) -> None:
        if joined.value is not None:
            formed = call.namespace.joined(call.caller, call.spec, joined.value)
            _announce_giving_up(call, formed, error)
        elif _met_an_outage(joined) and call.may_be_awaited:
            _stay_joined(call, call.process.rendezvous.join(_request(call)), error)

    joined.on_done(answered)


def _met_an_outage(joined: Promise[Group]) -> bool:
    return isinstance(joined.error, UnavailableError) and not joined.error.task


def _announce_giving_up(call: MemberCall, formed: FormedGroup, error: OpmeshError) -> None:
    if formed.lost is None:
        announce_failure(call, formed, call.error_for_peers(error))
