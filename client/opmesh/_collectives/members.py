"""One member's call of each kind of collective, with its keys and its options."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch

from opmesh._collectives.dispatch import fetched, issue
from opmesh._functions.future import seconds
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.collectives.control.spec import IMPLEMENTATIONS, OPS

Key = int | torch.Tensor
# Far beyond any wait, and within what a protobuf Duration can hold.
_FOREVER = 1e10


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


class OrderingToken:
    """Collectives that share one start on their device in the order in which they were issued.

    That holds whichever executors issued them, so it decides which uses of one instance key meet.
    A token may be passed to a function.
    """

    def __init__(self) -> None:
        self._id = random_id()

    def __repr__(self) -> str:
        return f"<OrderingToken {self._id:016x}>"


@dataclasses.dataclass(frozen=True)
class Options:
    """For a `Reducer`. A field that is left at its default counts as not set.

    Args:
        implementation: A hint: "auto", "ring" or "nccl".
        timeout: How long a device waits for the others, in seconds. The default is 300.
        bytes_per_pack: `batch_reduce` packs tensors until a pack has this many bytes. With 0,
            opmesh chooses.
    """

    implementation: str = "auto"
    timeout: float | None = None
    bytes_per_pack: int = 0

    def __post_init__(self) -> None:
        if self.implementation not in IMPLEMENTATIONS:
            raise ValueError(_choices("implementation", self.implementation, IMPLEMENTATIONS))
        seconds(self.timeout)
        if integer("bytes_per_pack", self.bytes_per_pack) < 0:
            raise ValueError(f"bytes_per_pack must be 0 or more, not {self.bytes_per_pack}.")

    def merge(self, other: Options | None) -> Options:
        """New options, with the fields that `other` sets and these for the rest."""
        if other is None:
            return self
        if not isinstance(other, Options):
            raise TypeError(f"Options are an om.collective.Options, not {type(other).__name__}.")
        given = {
            field.name: getattr(other, field.name)
            for field in dataclasses.fields(other)
            if getattr(other, field.name) != field.default
        }
        return dataclasses.replace(self, **given)


def make_spec(
    kind: CollectiveSpec.Kind.ValueType,
    keys: tuple[Any, Any, Any],
    op: str = "sum",
    implementation: str = "auto",
    timeout: float | None = None,
    ordering_token: OrderingToken | None = None,
) -> CollectiveSpec:
    """`keys` are the group size, the group key and the instance key, as the user gave them."""
    check_op(op)
    if implementation not in IMPLEMENTATIONS:
        raise InvalidArgumentError(_choices("implementation", implementation, IMPLEMENTATIONS))
    spec = CollectiveSpec(
        kind=kind,
        group_size=integer("group_size", keys[0]),
        group_key=integer("group_key", keys[1]),
        instance_key=integer("instance_key", keys[2]),
        op=op,
        implementation=implementation,
    )
    if spec.group_size < 1:
        raise InvalidArgumentError(f"group_size must be at least 1, not {spec.group_size}.")
    if timeout is not None and seconds(timeout) >= _FOREVER:
        spec.no_timeout = True
    elif timeout is not None:
        spec.timeout.FromNanoseconds(math.ceil(timeout * 1e9))
    if isinstance(ordering_token, OrderingToken):
        spec.ordering_token = ordering_token._id
    elif ordering_token is not None:
        raise TypeError(
            f"ordering_token must be an om.collective.OrderingToken, not {ordering_token!r}."
        )
    return spec


def check_op(op: str) -> None:
    if op not in OPS:
        raise InvalidArgumentError(_choices("op", op, OPS))


def integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an int or a scalar integer tensor, not {value!r}."
        ) from None
    if not -(1 << 63) <= number < 1 << 63:
        raise InvalidArgumentError(f"{name} must fit in 64 bits, and {number} does not.")
    return number


def _choices(name: str, value: object, choices: tuple[str, ...]) -> str:
    return f"{name} must be one of {', '.join(choices)}, not {value!r}."
