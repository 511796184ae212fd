"""A member's try at the fast_path, before it goes to the leader."""

from __future__ import annotations

import time

import torch

from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base import naming
from opmesh_runtime.collectives.backends.board import Gathered, SharedMemoryFastPath
from opmesh_runtime.collectives.backends.in_process import InProcessBackend
from opmesh_runtime.collectives.control import joining
from opmesh_runtime.collectives.control.attempt import MemberCall
from opmesh_runtime.collectives.control.kinds import CollectiveOp, LaunchArgs, RankLayout
from opmesh_runtime.collectives.control.membership import FormedGroup

_HERE = InProcessBackend()


def _try_fast_path(
    fast_path: SharedMemoryFastPath,
    formed: FormedGroup,
    call: MemberCall,
    tensor: torch.Tensor,
    op: CollectiveOp,
) -> torch.Tensor | None:
    """The member's result, if all members have met there. Each is in a process of its own."""
    spec = call.spec
    if spec.instance_key in formed.failed_keys or call.gpu or spec.implementation == "ring":
        return None
    said = (formed.group.id, spec.instance_key, spec.kind, spec.op, tensor.dtype, tensor.shape)

    def combine(gathered: Gathered) -> torch.Tensor:
        # With every member's buffer at hand, it is as if all were in this process.
        layout = RankLayout((len(gathered.buffers),), 0, 0)
        moved = op.launch(LaunchArgs(_HERE, gathered.buffers, layout, gathered.source, 0)).wait(0)
        assert moved is not None
        return op.finish(moved, layout, formed.layout.process)

    def check() -> None:
        joining.check_before_announcing(call, formed)
        if time.monotonic() >= call.deadline:
            error = naming.timed_out(
                call.name,
                call.timeout,
                f"on {call.device} for a member that stopped just as all had issued it. "
                "Check that their processes are running, or raise `timeout`.",
            )
            call.report_fault(error, breaks=True)
            raise error

    sources = spec.is_source if spec.kind == CollectiveSpec.KIND_BROADCAST else None
    return fast_path.exchange(repr(said).encode(), op.buffer, sources, combine, check)
