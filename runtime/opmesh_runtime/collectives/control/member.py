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
from opmesh_runtime.collectives.control.agreeing import AgreementRequest, announce_failure
from opmesh_runtime.collectives.control.attempt import MemberCall
from opmesh_runtime.collectives.control.communicator import Contribution
from opmesh_runtime.collectives.control.kinds import CollectiveOp, make_op
from opmesh_runtime.collectives.control.membership import FormedGroup
from opmesh_runtime.collectives.control.ordering import OrderingSlot, OrderingTurn
from opmesh_runtime.collectives.control.spec import op_of, reduces, result_shape
from opmesh_runtime.tensors.faults import classify
from opmesh_runtime.tensors.meta import dtype_name


def _run_in_place(
    call: MemberCall, slot: OrderingSlot | None, tensor: torch.Tensor
) -> torch.Tensor:
    spec = call.spec
    if (abort := call.abort) is not None:
        raise abort
    try:
        op = make_op(spec, tensor)
    except Exception as exception:
        fail(
            call,
            slot,
            classify(exception, f"{naming.spec_name(spec)} on {call.device}"),
        )
    if spec.group_size > 1:
        if op.borrowed is None:
            return _run_with_peers(call, slot, tensor, op)
        with op.borrowed.released_on_cancel():
            return _run_with_peers(call, slot, tensor, op)
    if (formed := call.namespace.find_group(call.caller, spec)) is not None:
        joining.check_fit(call, formed)
    whole = tensor.detach().reshape(result_shape(spec, tensor.shape))
    return whole.clone(memory_format=torch.contiguous_format)


def _run_with_peers(
    call: MemberCall, slot: OrderingSlot | None, tensor: torch.Tensor, op: CollectiveOp
) -> torch.Tensor:
    spec = call.spec
    formed = _enter(call, slot)
    if slot is None and formed.fast_path is not None:
        result = short_cut._try_fast_path(formed.fast_path, formed, call, tensor, op)
        if result is not None:
            return result
        joining.check_before_announcing(call, formed)
    rank, layout = formed.ranks[call.device], formed.layout
    if layout.local > 1:  # They are combined in their buffers.
        op.stage()
    proposal = Proposal(
        kind=spec.kind,
        op=op_of(spec) if reduces(spec) else "",
        dtype=dtype_name(tensor.dtype),
        shape=tensor.shape,
    )

    def contribution(response: CollectiveAnswer) -> Contribution:
        return Contribution(response, rank, layout, op, call.timeout, call.gpu)

    def launch_anyway(_: object) -> None:
        if (response := request.answer) is not None and not response.HasField("error"):
            moving._launch_unattended(call, formed, contribution(response))

    request = AgreementRequest(call, formed, proposal)
    try:
        if slot is not None:
            slot.leave()
        if not formed.confirmed:
            call.when_slow = lambda: joining.remind_coordinator(call, formed)
        moved = moving._move(call, formed, contribution(request.agreed()))
    except BaseException:
        if (borrowed := op.borrowed) is not None:
            borrowed.release()
        request.response.on_done(launch_anyway)
        raise
    finally:
        call.when_slow = None
    if call.gpu is not None:
        moved = call.gpu.bring(moved)
    return op.finish(moved, layout, rank)


def fail(call: MemberCall, slot: OrderingSlot | None, error: OpmeshError) -> NoReturn:
    """Raises it, and has the instance fail for the other members, whenever they come."""
    if call.spec.group_size > 1 and call.abort is None:
        # Whatever else goes wrong, this is the error that must not be lost.
        with contextlib.suppress(OpmeshError):
            announce_failure(call, _enter(call, slot), _no_input(call, error))
    raise error from error.__cause__


def fail_in_advance(call: MemberCall, error: OpmeshError) -> None:
    """Has an instance fail that nobody may ever come to. It forms no group for that."""
    formed = call.namespace.find_group(call.caller, call.spec)
    if formed is not None:
        announce_failure(call, formed, _no_input(call, error), precaution=True)


def _no_input(call: MemberCall, error: OpmeshError) -> common_pb2.Error:
    prefix = f"{call.name} failed, because {call.device} has no input for it: "
    return naming.with_prefix(error, prefix)


def _enter(call: MemberCall, slot: OrderingSlot | None) -> FormedGroup:
    """Returns once the member may announce."""
    if slot is None:
        return joining.join(call, lambda: None)
    _await_turn(call, slot.start)
    formed = joining.join(call, slot.start.end)
    _await_turn(call, slot.announcement)
    return formed


def _await_turn(call: MemberCall, turn: OrderingTurn) -> None:
    if not call.wait_until(turn.up, call.deadline):
        raise naming.timed_out(
            call.name,
            call.timeout,
            f"on {call.device} for an earlier collective with its ordering token to start. "
            "Check what that one is queued behind, or raise `timeout`.",
        )
