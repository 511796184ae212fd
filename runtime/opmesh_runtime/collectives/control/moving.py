"""A member's last step: giving its contribution to the communicator, and waiting for the data."""

from __future__ import annotations

import math
import time

import torch

from opmesh_runtime.base import error_codec, naming, threads
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.collectives.control import attempt as timing
from opmesh_runtime.collectives.control.attempt import MemberCall
from opmesh_runtime.collectives.control.backend import TransportError
from opmesh_runtime.collectives.control.communicator import Communicator, Contribution
from opmesh_runtime.collectives.control.membership import FormedGroup

#: How long a broken connection waits for the coordinator to say who was lost, in seconds.
BLAME_GRACE = 5.0


def _move(call: MemberCall, formed: FormedGroup, contribution: Contribution) -> torch.Tensor:
    communicator = _communicator(call, formed, contribution)
    launched = communicator.contribute(contribution)
    deadline = max(call.deadline, time.monotonic() + timing.ANSWER_GRACE)
    blame_deadline = math.inf
    while True:
        if launched.wait(WAIT_SLICE):
            try:
                moved = launched.result().wait(WAIT_SLICE)
            except TransportError as error:
                communicator.transport_error = communicator.transport_error or str(error)
                launched = Promise()  # From here on, only the checks below end the wait.
            else:
                if moved is not None:
                    usual = communicator.hub is None and not contribution.response.ring
                    if usual and len(formed.processes) == len(formed.group.members):
                        formed.fast_path = communicator.fast_path
                    return moved
        fault = communicator.error  # Read first, since `check` has the better words for a loss.
        _check_while_moving(call, communicator)
        now = time.monotonic()
        if fault is not None:
            raise _failure(call, formed, communicator, fault)
        if communicator.transport_error is not None:
            blame_deadline = min(blame_deadline, now + BLAME_GRACE)
            if now >= blame_deadline:
                call.report_fault(_transport_failure(call, formed, communicator), breaks=False)
        elif now >= deadline:
            stalled = naming.timed_out(
                call.name,
                call.timeout,
                f"on {call.device} for data from {naming.listing(_peers(call, formed))}, "
                "though every member has issued it. Check the network, or raise `timeout`.",
            )
            call.report_fault(stalled, breaks=True)
            raise stalled


def _launch_unattended(call: MemberCall, formed: FormedGroup, contribution: Contribution) -> None:
    """Every member must launch a numbered instance, or the communicator would be stuck."""

    def launch() -> None:
        communicator = _communicator(call, formed, contribution)
        communicator.contribute(contribution)
        if communicator.error is not None and not communicator.failed_group:
            call.report_fault(communicator.error, breaks=False)

    threads.spawn(launch, "opmesh-collective-launch")


def _check_while_moving(call: MemberCall, communicator: Communicator) -> None:
    try:
        call.check()
    except OpmeshError as error:
        # An NCCL operation holds part of its GPU while it waits, so an abort does not leave it be.
        if communicator.hub is not None and call.abort is not None:
            call.report_fault(error, breaks=False)
        raise


def _communicator(
    call: MemberCall, formed: FormedGroup, contribution: Contribution
) -> Communicator:
    call.communicator = contribution.response.communicator
    return call.namespace.communicator(contribution.response, formed)


def _failure(
    call: MemberCall, formed: FormedGroup, communicator: Communicator, fault: OpmeshError
) -> OpmeshError:
    """What to raise for a communicator that is retired."""
    if communicator.failed_group == formed.group.id:
        return error_codec.fresh(fault)
    if communicator.failed_group:
        how = "along with another group's collective, whose connections it shares"
    else:
        how = "while data was moving"
    prefix = f"{call.name} on {call.device} failed {how}: "
    error = error_codec.from_proto(naming.with_prefix(fault, prefix))
    if not communicator.failed_group:  # So the leader may not have heard.
        call.report_fault(error, breaks=False)
    return error


def _peers(call: MemberCall, formed: FormedGroup) -> list[str]:
    own = call.process.endpoint
    peers = formed.processes.values()
    return [peer.task for peer in peers if peer.incarnation != own.incarnation] or [own.task]


def _transport_failure(
    call: MemberCall, formed: FormedGroup, communicator: Communicator
) -> UnavailableError:
    peers = _peers(call, formed)
    return UnavailableError(
        f"{call.name} failed, because {call.process.endpoint.task} could not exchange data "
        f"with {naming.listing(peers)} ({communicator.transport_error}). Check that they can reach each "
        "other on any TCP port, and issue it again on every member.",
        peers[0] if len(peers) == 1 else None,
    )
