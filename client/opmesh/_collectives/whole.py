"""A collective whose members are all issued by one call."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from opmesh._collectives import issuing
from opmesh._collectives.options import Options, make_spec
from opmesh._session.ambient import current_client
from opmesh._state.packed import PackedTensor
from opmesh._tensor import moves, scope
from opmesh._tensor.transfer import device_of
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.ids import random_id


def all_reduce(
    tensors: Iterable[torch.Tensor], op: str = "sum", *, timeout: float | None = None
) -> Any:
    """Takes one tensor per device, and returns their reduction on each of those devices.

    It is queued like any op. The inputs are not changed, and gradients do not flow through it.

    Args:
        tensors: Of one shape and dtype, each on a different device. A packed tensor stands for its
            components, and gives a packed result.
        op: "sum", "mean", "prod", "min" or "max".
        timeout: How long a device waits for the others, in seconds. The default is 300.
    """
    pack = isinstance(tensors, PackedTensor)
    if isinstance(tensors, torch.Tensor) and not pack:
        raise TypeError("om.all_reduce takes a list of tensors, one for each device.")
    parts = tensors.components if isinstance(tensors, PackedTensor) else list(tensors)
    with scope.entered(None):
        names = check(parts, "om.all_reduce")
    spec = private_spec(names, parts, op, Options(timeout=timeout))
    if pack:
        return issuing.queue_packed(parts, spec)
    return issuing.queue_all(parts, [spec] * len(parts))


def private_spec(
    devices: Iterable[str], tensors: Iterable[torch.Tensor], op: str, options: Options
) -> CollectiveSpec:
    """One all-reduce of the tensors, which are on those devices, with keys that meet no others."""
    members = sorted(zip(devices, map(_incarnation, tensors), strict=True))
    names, incarnations = zip(*members, strict=True)
    # A restart changes the key, so members agree on the group even if some have yet to hear of it.
    key = int.from_bytes(hashlib.blake2b(repr(members).encode(), digest_size=7).digest())
    kind, keys = CollectiveSpec.KIND_ALL_REDUCE, (len(names), key, random_id())
    spec = make_spec(kind, keys, op, options.implementation, options.timeout)
    spec.private_keys = True
    spec.devices.extend(names)
    spec.incarnations.extend(incarnations)
    return spec


def _incarnation(tensor: torch.Tensor) -> int:
    device = moves.location(tensor)
    return (
        current_client().engine.endpoint if device is None else device.peer.link.peer
    ).incarnation


def check(tensors: list[torch.Tensor], taker: str) -> list[str]:
    """Returns their devices."""
    if not tensors:
        raise InvalidArgumentError(f"{taker} needs at least one tensor.")
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, PackedTensor):
            raise TypeError(f"{taker} takes tensors, not a {type(tensor).__name__}.")
    names = [device_of(tensor) for tensor in tensors]
    different = len(set(names)) == len(names)
    if different and len({(tensor.dtype, tensor.shape) for tensor in tensors}) == 1:
        return names
    need = "one shape and dtype" if different else "each tensor on a different device"
    given = "; ".join(f"{t.dtype} {tuple(t.shape)} on {device_of(t)}" for t in tensors)
    raise InvalidArgumentError(f"{taker} needs {need}, but was given {given}.")
