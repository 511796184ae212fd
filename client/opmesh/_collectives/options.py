"""What a caller may say about how its collectives run."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

from opmesh._functions.future import seconds
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.collectives.control.spec import IMPLEMENTATIONS, OPS

# Far beyond any wait, and within what a protobuf Duration can hold.
_FOREVER = 1e10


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
