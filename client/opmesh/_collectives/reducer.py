"""`om.all_reduce` and `Reducer`: all-reduces in which one call issues several members."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opmesh._collectives import dispatch
from opmesh._collectives.members import Options, OrderingToken, integer, make_spec
from opmesh._execution.body import current_body
from opmesh._session.ambient import current_client, home_name
from opmesh._state.packed import PackedTensor, merge
from opmesh._tensor import moves, remote, scope
from opmesh._tensor.transfer import device_of
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.collectives.protocol.topology import named_by

# A pack costs two copies of its tensors, which from about this size outweigh the calls it saves.
_BYTES_PER_PACK = 4 << 20
# Far from the keys that people choose.
_SHARED_KEYS = -(1 << 62)


class Reducer:
    """All-reduces over fixed devices, with keys that it picks. Threads may share one.

    Args:
        devices: The members whose calls it makes.
        group_size: If it is more than their number, other reducers make the calls of the rest: in
            other functions, or in other clients of one namespace. Each one's n-th reduction then
            meets the others' n-th, so they must all reduce in one order.
        options: The defaults of its calls.
        group_key: Tells apart several such groups of one size.
    """

    def __init__(
        self,
        devices: Iterable[str | DeviceSpec],
        group_size: int | None = None,
        options: Options | None = None,
        *,
        group_key: int | None = None,
    ) -> None:
        if isinstance(devices, str | DeviceSpec):
            raise TypeError(f"A Reducer takes a list of devices, not {devices!r} alone.")
        devices = list(devices)
        size = len(devices) if group_size is None else integer("group_size", group_size)
        if not devices:
            raise ValueError("A Reducer needs at least one device.")
        if size < 1 or size % len(devices):
            raise ValueError(
                f"group_size must be positive and divisible by the number of devices, "
                f"{len(devices)}, but is {size}."
            )
        self._devices = [scope.resolve(device).name for device in devices]
        if len(set(self._devices)) != len(devices):
            raise ValueError(f"A Reducer's devices must all differ, but are {self._devices}.")
        self._size = size
        self._key = _SHARED_KEYS + size if group_key is None else integer("group_key", group_key)
        self._options = Options().merge(options)
        self._order = OrderingToken()

    def __repr__(self) -> str:
        return f"Reducer({self._devices}, group_size={self._size})"

    def reduce(
        self, tensors: Iterable[Any], op: str = "sum", options: Options | None = None
    ) -> list[torch.Tensor]:
        """Takes a tensor for each device, in their order, and returns the reduction on each.

        A tensor that is elsewhere is copied to its device. `options` override those they set.
        """
        with scope.entered(None), torch.no_grad():
            return self._reduce(self._place(tensors), op, self._options.merge(options))

    def batch_reduce(
        self, lists: Iterable[Iterable[Any]], op: str = "sum", options: Options | None = None
    ) -> list[list[torch.Tensor]]:
        """Like `reduce` of each of the lists, but small tensors are packed and travel together."""
        options = self._options.merge(options)
        with scope.entered(None), torch.no_grad():
            values = [self._place(tensors) for tensors in lists]
            results: list[list[torch.Tensor]] = [[] for _ in values]
            firsts = [tensors[0] for tensors in values]
            for pack in _packs(firsts, options.bytes_per_pack or _BYTES_PER_PACK):
                if len(pack) == 1:
                    results[pack[0]] = self._reduce(values[pack[0]], op, options)
                    continue
                by_device = zip(*(values[index] for index in pack), strict=True)
                flat = [torch.cat([t.reshape(-1) for t in tensors]) for tensors in by_device]
                for total in self._reduce(flat, op, options):
                    pieces = total.split([firsts[index].numel() for index in pack])
                    for index, piece in zip(pack, pieces, strict=True):
                        results[index].append(piece.view(firsts[index].shape).detach())
        return results

    def _place(self, given: Iterable[Any]) -> list[torch.Tensor]:
        if isinstance(given, PackedTensor):
            given = [remote.component(given, name) for name in self._devices]
        elif isinstance(given, torch.Tensor):
            raise TypeError("A Reducer takes a list of tensors, one for each device.")
        tensors = list(map(dispatch.as_tensor, given))
        if len(tensors) != len(self._devices):
            raise ValueError(
                f"This Reducer has {len(self._devices)} devices, but was given {len(tensors)} "
                "tensors. Pass one for each device."
            )
        places = [None if name == home_name() else scope.resolve(name) for name in self._devices]
        tensors = list(map(moves.bring, tensors, places))
        _check_members(tensors, "A Reducer")
        return tensors

    def _reduce(self, tensors: list[torch.Tensor], op: str, options: Options) -> list[torch.Tensor]:
        if self._size == len(self._devices):
            specs = _private_specs(self._devices, tensors, op, options)
        else:
            kind, keys = CollectiveSpec.KIND_ALL_REDUCE, (self._size, self._key, _SHARED_KEYS)
            spec = make_spec(kind, keys, op, options.implementation, options.timeout, self._order)
            specs = [spec] * len(tensors)
        if self._devices == [home_name()] and current_body.get() is not None:
            return [dispatch.run_here(tensors[0], specs[0])]
        return dispatch.queue_all(tensors, specs)


def _packs(tensors: Sequence[torch.Tensor], size: int) -> Iterator[list[int]]:
    """The indexes of tensors that go together. It depends only on their dtypes and shapes."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        nbytes = tensor.numel() * tensor.element_size()
        if nbytes >= size:
            yield [index]
            continue
        pack, filled = filling.pop(tensor.dtype, ([], 0))
        pack.append(index)
        if filled + nbytes >= size:
            yield pack
        else:
            filling[tensor.dtype] = (pack, filled + nbytes)
    yield from (pack for pack, _ in filling.values())


def all_reduce(
    tensors: Iterable[torch.Tensor], op: str = "sum", *, timeout: float | None = None
) -> Any:
    """Takes one tensor per device, and returns their reduction on each of those devices.

    It is queued like any op. Gradients do not flow through it.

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
        names = _check_members(parts, "om.all_reduce")
        specs = _private_specs(names, parts, op, Options(timeout=timeout))
        results = dispatch.queue_all(parts, specs)
        return merge(names, results) if pack else results


def _private_specs(
    devices: Sequence[str], tensors: Iterable[torch.Tensor], op: str, options: Options
) -> list[CollectiveSpec]:
    """Each device's part in one all-reduce of its tensor, with keys that meet no others."""
    members = sorted(zip(devices, map(_incarnation, tensors), strict=True))
    # A restart changes the key, so members agree on the group even if some have yet to hear of it.
    key = int.from_bytes(hashlib.blake2b(repr(members).encode(), digest_size=7).digest())
    kind, keys = CollectiveSpec.KIND_ALL_REDUCE, (len(members), key, random_id())
    common = make_spec(kind, keys, op, options.implementation, options.timeout)
    common.private_keys = True
    naming: dict[Sequence[int], CollectiveSpec] = {}
    specs = {}
    for index, (device, _) in enumerate(members):
        if (named := named_by(index, len(members))) not in naming:
            names, incarnations = zip(*map(members.__getitem__, named), strict=True)
            naming[named] = CollectiveSpec(devices=names, incarnations=incarnations)
            naming[named].MergeFrom(common)
        specs[device] = naming[named]
    return [specs[device] for device in devices]


def _incarnation(tensor: torch.Tensor) -> int:
    device = moves.location(tensor)
    owner = current_client().engine.endpoint if device is None else device.peer.link.peer
    return owner.incarnation


def _check_members(tensors: list[torch.Tensor], taker: str) -> list[str]:
    """Checks that the tensors can be reduced together, and returns their devices."""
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
