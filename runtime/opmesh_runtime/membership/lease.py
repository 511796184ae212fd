"""Reads a context's description, the same way at the coordinator and on the workers."""

from __future__ import annotations

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.limits import MAX_LEASE_SECONDS
from opmesh_runtime.rpc import screening

DEFAULT_LEASE = 60.0


def lease_of(context: common_pb2.Context) -> float:
    """Checks the description, and returns its lease in seconds."""
    lease = context.lease.seconds + context.lease.nanos / 1e9
    if not context.id:
        raise InvalidArgumentError("A context's id must not be 0. Pick one at random.")
    if lease < 0:
        raise InvalidArgumentError(f"A context's lease must not be negative, but is {lease:g} s.")
    if lease > MAX_LEASE_SECONDS:
        raise InvalidArgumentError(
            f"A context's lease may be {MAX_LEASE_SECONDS:,} s at most, but is {lease:g} s."
        )
    screening.check_names(context)
    return lease if context.HasField("lease") else DEFAULT_LEASE
