"""A member's last step: giving its share to the communicator, and waiting for the data."""

from __future__ import annotations

import math
import time

import torch

from opmesh_runtime.base import error_codec, naming, threads
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.collectives.control import attempt as timing
from opmesh_runtime.collectives.control.attempt import Attempt
from opmesh_runtime.collectives.control.backend import TransportError
from opmesh_runtime.collectives.control.communicator import Communicator, Share
from opmesh_runtime.collectives.control.membership import Membership

#: How long a broken connection waits for the coordinator to say who was lost, in seconds.
BLAME_GRACE = 5.0


def move(attempt: Attempt, membership: Membership, share: Share) -> torch.Tensor:
    communicator = _communicator(attempt, membership, share)
    launched = communicator.contribute(share)
    deadline = max(attempt.deadline, time.monotonic() + timing.ANSWER_GRACE)
    blame_deadline = math.inf
    while True:
        if launched.wait(WAIT_SLICE):
            try:
                moved = launched.result().wait(WAIT_SLICE)
            except TransportError as error:
                communicator.trouble = communicator.trouble or str(error)
                launched = Promise()  # From here on, only the checks below end the wait.
            else:
                if moved is not None:
                    usual = communicator.hub is None and not share.verdict.ring
                    if usual and len(membership.processes) == len(membership.group.members):
                        membership.board = communicator.board
                    return moved
        fault = communicator.error  # Read first, since `check` has the better words for a loss.
        _check(attempt, communicator)
        now = time.monotonic()
        if fault is not None:
            raise _failure(attempt, membership, communicator, fault)
        if communicator.trouble is not None:
            blame_deadline = min(blame_deadline, now + BLAME_GRACE)
            if now >= blame_deadline:
                attempt.report_fault(_trouble(attempt, membership, communicator), breaks=False)
        elif now >= deadline:
            stalled = naming.timed_out(
                attempt.name,
                attempt.timeout,
                f"on {attempt.device} for data from {naming.listing(_peers(attempt, membership))}, "
                "though every member has issued it. Check the network, or raise `timeout`.",
            )
            attempt.report_fault(stalled, breaks=True)
            raise stalled


def launch_unattended(attempt: Attempt, membership: Membership, share: Share) -> None:
    """Every member must launch a numbered instance, or the communicator would be stuck."""

    def launch() -> None:
        communicator = _communicator(attempt, membership, share)
        communicator.contribute(share)
        if communicator.error is not None and not communicator.failed_group:
            attempt.report_fault(communicator.error, breaks=False)

    threads.spawn(launch, "opmesh-collective-launch")


def _check(attempt: Attempt, communicator: Communicator) -> None:
    try:
        attempt.check()
    except OpmeshError as error:
        # An NCCL operation holds part of its GPU while it waits, so an abort does not leave it be.
        if communicator.hub is not None and attempt.abort is not None:
            attempt.report_fault(error, breaks=False)
        raise


def _communicator(attempt: Attempt, membership: Membership, share: Share) -> Communicator:
    attempt.communicator = share.verdict.communicator
    return attempt.namespace.communicator(share.verdict, membership)


def _failure(
    attempt: Attempt, membership: Membership, communicator: Communicator, fault: OpmeshError
) -> OpmeshError:
    """What to raise for a communicator that is retired."""
    if communicator.failed_group == membership.group.id:
        return error_codec.fresh(fault)
    if communicator.failed_group:
        how = "along with another group's collective, whose connections it shares"
    else:
        how = "while data was moving"
    prefix = f"{attempt.name} on {attempt.device} failed {how}: "
    error = error_codec.from_proto(naming.reworded(fault, prefix))
    if not communicator.failed_group:  # So the leader may not have heard.
        attempt.report_fault(error, breaks=False)
    return error


def _peers(attempt: Attempt, membership: Membership) -> list[str]:
    own = attempt.process.endpoint
    peers = membership.processes.values()
    return [peer.task for peer in peers if peer.incarnation != own.incarnation] or [own.task]


def _trouble(
    attempt: Attempt, membership: Membership, communicator: Communicator
) -> UnavailableError:
    peers = _peers(attempt, membership)
    return UnavailableError(
        f"{attempt.name} failed, because {attempt.process.endpoint.task} could not exchange data "
        f"with {naming.listing(peers)} ({communicator.trouble}). Check that they can reach each "
        "other on any TCP port, and issue it again on every member.",
        peers[0] if len(peers) == 1 else None,
    )
