"""One member's call of each kind of collective, and `assign_group`, which finds its keys."""

from __future__ import annotations

from typing import Any

import torch

from opmesh._collectives.dispatch import fetched, issue
from opmesh._collectives.options import OrderingToken, integer, make_spec
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.errors import InvalidArgumentError

Key = int | torch.Tensor


def all_reduce(
    t: Any,
    group_size: Key,
    group_key: Key,
    instance_key: Key,
    op: str = "sum",
    *,
    implementation: str = "auto",
    timeout: float | None = None,
    ordering_token: OrderingToken | None = None,
) -> torch.Tensor:
    """One member's part in a reduction over a group of devices. Every member gets the result.

    Args:
        t: A tensor, or a list of numbers, of the same shape and dtype for every member.
        group_size: How many devices take part.
        group_key: Names the group.
        instance_key: Names this collective within its group. It may be used again.
        op: "sum", "mean", "prod", "min" or "max".
        implementation: A hint: "auto", "ring" or "nccl".
        timeout: How long to wait for the others, in seconds. The default is 300.
        ordering_token: Collectives that share one start in the order of their calls.
    """
    keys, kind = _keys(group_size, group_key, instance_key), CollectiveSpec.KIND_ALL_REDUCE
    return issue(t, make_spec(kind, keys, op, implementation, timeout, ordering_token))


def reduce_scatter(
    t: Any,
    group_size: Key,
    group_key: Key,
    instance_key: Key,
    op: str = "sum",
    *,
    implementation: str = "auto",
    timeout: float | None = None,
    ordering_token: OrderingToken | None = None,
) -> torch.Tensor:
    """Like `all_reduce`, but the result is split evenly on axis 0, and each rank gets its piece."""
    keys, kind = _keys(group_size, group_key, instance_key), CollectiveSpec.KIND_REDUCE_SCATTER
    return issue(t, make_spec(kind, keys, op, implementation, timeout, ordering_token))


def all_gather(
    t: Any,
    group_size: Key,
    group_key: Key,
    instance_key: Key,
    *,
    implementation: str = "auto",
    timeout: float | None = None,
    ordering_token: OrderingToken | None = None,
) -> torch.Tensor:
    """Joins the members' tensors on axis 0, in rank order. Scalars make a vector.

    The arguments are those of `all_reduce`.
    """
    keys, kind = _keys(group_size, group_key, instance_key), CollectiveSpec.KIND_ALL_GATHER
    return issue(t, make_spec(kind, keys, "sum", implementation, timeout, ordering_token))


def all_to_all(
    t: Any,
    group_size: Key,
    group_key: Key,
    instance_key: Key,
    *,
    implementation: str = "auto",
    timeout: float | None = None,
    ordering_token: OrderingToken | None = None,
) -> torch.Tensor:
    """Splits each member's tensor evenly on axis 0. Rank r gets all the r-th pieces, joined.

    The arguments are those of `all_reduce`.
    """
    keys, kind = _keys(group_size, group_key, instance_key), CollectiveSpec.KIND_ALL_TO_ALL
    return issue(t, make_spec(kind, keys, "sum", implementation, timeout, ordering_token))


def broadcast(
    t: Any,
    group_size: Key,
    group_key: Key,
    instance_key: Key,
    *,
    is_source: bool | torch.Tensor,
    implementation: str = "auto",
    timeout: float | None = None,
    ordering_token: OrderingToken | None = None,
) -> torch.Tensor:
    """Gives every member the tensor of the one that says `is_source=True`.

    The others pass any tensor of that shape and dtype. The rest is as for `all_reduce`.
    """
    keys, kind = _keys(group_size, group_key, instance_key), CollectiveSpec.KIND_BROADCAST
    spec = make_spec(kind, keys, "sum", implementation, timeout, ordering_token)
    return issue(t, spec, fetched(is_source))


def _keys(group_size: Key, group_key: Key, instance_key: Key) -> tuple[Key, Key, Key]:
    return fetched(group_size), fetched(group_key), fetched(instance_key)


def assign_group(group_assignment: Any, device_index: Any, base_key: Any = 1) -> tuple[int, int]:
    """The size and key of the group that a device belongs to.

    Args:
        group_assignment: A row of device indexes for each group, as lists, an array or a tensor.
        device_index: The caller's, which must be in exactly one row.
        base_key: The key of the first row. The others count up from it.

    Example:
        >>> om.collective.assign_group([[0, 1], [2, 3]], 2, base_key=10)
        (2, 11)
    """
    wanted, base = integer("device_index", device_index), integer("base_key", base_key)
    table = group_assignment.tolist() if hasattr(group_assignment, "tolist") else group_assignment
    try:
        rows = [[integer("A device index", index) for index in row] for row in table]
    except TypeError:
        raise InvalidArgumentError(
            f"group_assignment must be rows of integers, like [[0, 1], [2, 3]], not {table!r}."
        ) from None
    places = [number for number, row in enumerate(rows) for index in row if index == wanted]
    if len(places) != 1:
        problem = f"appears {len(places)} times" if places else "is not"
        raise InvalidArgumentError(
            f"Device index {wanted} {problem} in the group assignment {rows}. Put it there once."
        )
    return len(rows[places[0]]), base + places[0]
