"""One member's way through one instance: take its turn, join the group, agree, move the data."""

from __future__ import annotations

import contextlib
from typing import NoReturn

import torch

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveAnswer, Proposal
from opmesh_runtime.base import naming
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.collectives.control import joining, moving, short_cut
from opmesh_runtime.collectives.control.agreeing import Ballot, announce_failure
from opmesh_runtime.collectives.control.attempt import Attempt
from opmesh_runtime.collectives.control.communicator import Share
from opmesh_runtime.collectives.control.kinds import Part, part_of
from opmesh_runtime.collectives.control.membership import Membership
from opmesh_runtime.collectives.control.ordering import Place, Turn
from opmesh_runtime.collectives.control.spec import op_of, reduces, result_shape
from opmesh_runtime.tensors.faults import classify
from opmesh_runtime.tensors.meta import dtype_name


def take_part(attempt: Attempt, place: Place | None, tensor: torch.Tensor) -> torch.Tensor:
    spec = attempt.spec
    if (abort := attempt.abort) is not None:
        raise abort
    try:
        part = part_of(spec, tensor)
    except Exception as exception:
        fail(
            attempt,
            place,
            classify(exception, f"{naming.spec_name(spec)} on {attempt.device}"),
        )
    if spec.group_size > 1:
        if part.loan is None:
            return _with_the_others(attempt, place, tensor, part)
        with part.loan.recalled_on_cancel():
            return _with_the_others(attempt, place, tensor, part)
    if (membership := attempt.namespace.membership(attempt.caller, spec)) is not None:
        joining.check_fit(attempt, membership)
    whole = tensor.detach().reshape(result_shape(spec, tensor.shape))
    return whole.clone(memory_format=torch.contiguous_format)


def _with_the_others(
    attempt: Attempt, place: Place | None, tensor: torch.Tensor, part: Part
) -> torch.Tensor:
    spec = attempt.spec
    membership = _enter(attempt, place)
    if place is None and membership.board is not None:
        result = short_cut.try_board(membership.board, membership, attempt, tensor, part)
        if result is not None:
            return result
        joining.check(attempt, membership)
    rank, layout = membership.ranks[attempt.device], membership.layout
    if layout.local > 1:  # They are combined in their buffers.
        part.stage()
    proposal = Proposal(
        kind=spec.kind,
        op=op_of(spec) if reduces(spec) else "",
        dtype=dtype_name(tensor.dtype),
        shape=tensor.shape,
    )

    def share(verdict: CollectiveAnswer) -> Share:
        return Share(verdict, rank, layout, part, attempt.timeout, attempt.gpu)

    def see_it_through(_: object) -> None:
        if (verdict := ballot.answer) is not None and not verdict.HasField("error"):
            moving.launch_unattended(attempt, membership, share(verdict))

    ballot = Ballot(attempt, membership, proposal)
    try:
        if place is not None:
            place.leave()
        if not membership.proven:
            attempt.when_slow = lambda: joining.remind_coordinator(attempt, membership)
        moved = moving.move(attempt, membership, share(ballot.agreed()))
    except BaseException:
        if (loan := part.loan) is not None:
            loan.recall()
        ballot.verdict.on_done(see_it_through)
        raise
    finally:
        attempt.when_slow = None
    if attempt.gpu is not None:
        moved = attempt.gpu.bring(moved)
    return part.finish(moved, layout, rank)


def fail(attempt: Attempt, place: Place | None, error: OpmeshError) -> NoReturn:
    """Raises it, and has the instance fail for the other members, whenever they come."""
    if attempt.spec.group_size > 1 and attempt.abort is None:
        # Whatever else goes wrong, this is the error that must not be lost.
        with contextlib.suppress(OpmeshError):
            announce_failure(attempt, _enter(attempt, place), _no_input(attempt, error))
    raise error from error.__cause__


def forestall(attempt: Attempt, error: OpmeshError) -> None:
    """Has an instance fail that nobody may ever come to. It forms no group for that."""
    membership = attempt.namespace.membership(attempt.caller, attempt.spec)
    if membership is not None:
        announce_failure(attempt, membership, _no_input(attempt, error), precaution=True)


def _no_input(attempt: Attempt, error: OpmeshError) -> common_pb2.Error:
    prefix = f"{attempt.name} failed, because {attempt.device} has no input for it: "
    return naming.reworded(error, prefix)


def _enter(attempt: Attempt, place: Place | None) -> Membership:
    """Returns once the member may announce."""
    if place is None:
        return joining.join(attempt, lambda: None)
    _await_turn(attempt, place.start)
    membership = joining.join(attempt, place.start.end)
    _await_turn(attempt, place.announcement)
    return membership


def _await_turn(attempt: Attempt, turn: Turn) -> None:
    if not attempt.wait_until(turn.up, attempt.deadline):
        raise naming.timed_out(
            attempt.name,
            attempt.timeout,
            f"on {attempt.device} for an earlier collective with its ordering token to start. "
            "Check what that one is queued behind, or raise `timeout`.",
        )
