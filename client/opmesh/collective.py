"""Collectives in which each member makes its own call.

Under a device scope a call is queued like any op. In a function with no scope, it waits and returns
a plain tensor. Inputs are never changed, and gradients do not flow through a collective.
"""

from opmesh._collectives.dispatch import abort, reset
from opmesh._collectives.members import (
    Options,
    OrderingToken,
    all_gather,
    all_reduce,
    all_to_all,
    assign_group,
    broadcast,
    reduce_scatter,
)
from opmesh._collectives.reducer import Reducer

__all__ = [
    "Options",
    "OrderingToken",
    "Reducer",
    "abort",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "assign_group",
    "broadcast",
    "reduce_scatter",
    "reset",
]
