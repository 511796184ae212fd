"""A member's try at the board, before it goes to the leader."""

from __future__ import annotations

import time

import torch

from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base import naming
from opmesh_runtime.collectives.backends.board import Board, Match
from opmesh_runtime.collectives.backends.in_process import InProcessBackend
from opmesh_runtime.collectives.control import joining
from opmesh_runtime.collectives.control.attempt import Attempt
from opmesh_runtime.collectives.control.kinds import Launch, Layout, Part
from opmesh_runtime.collectives.control.membership import Membership

_HERE = InProcessBackend()


def try_board(
    board: Board, membership: Membership, attempt: Attempt, tensor: torch.Tensor, part: Part
) -> torch.Tensor | None:
    """The member's result, if all members have met there. Each is in a process of its own."""
    spec = attempt.spec
    if spec.instance_key in membership.uneven_keys or attempt.gpu or spec.implementation == "ring":
        return None
    said = (membership.group.id, spec.instance_key, spec.kind, spec.op, tensor.dtype, tensor.shape)

    def combine(match: Match) -> torch.Tensor:
        # With every member's buffer at hand, it is as if all were in this process.
        layout = Layout((len(match.buffers),), 0, 0)
        moved = part.launch(Launch(_HERE, match.buffers, layout, match.source, 0)).wait(0)
        assert moved is not None
        return part.finish(moved, layout, membership.layout.process)

    def check() -> None:
        joining.check(attempt, membership)
        if time.monotonic() >= attempt.deadline:
            error = naming.timed_out(
                attempt.name,
                attempt.timeout,
                f"on {attempt.device} for a member that stopped just as all had issued it. "
                "Check that their processes are running, or raise `timeout`.",
            )
            attempt.report_fault(error, breaks=True)
            raise error

    sources = spec.is_source if spec.kind == CollectiveSpec.KIND_BROADCAST else None
    return board.meet(repr(said).encode(), part.buffer, sources, combine, check)
