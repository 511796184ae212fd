"""`om.collective.Reducer`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opmesh._collectives import issuing, whole
from opmesh._collectives.options import Options, OrderingToken, integer, make_spec
from opmesh._session.ambient import current_body, home_name
from opmesh._state.packed import PackedTensor
from opmesh._tensor import moves, remote, scope
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.device_spec import DeviceSpec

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
        tensors = list(map(issuing.as_tensor, given))
        if len(tensors) != len(self._devices):
            raise ValueError(
                f"This Reducer has {len(self._devices)} devices, but was given {len(tensors)} "
                "tensors. Pass one for each device."
            )
        places = [None if name == home_name() else scope.resolve(name) for name in self._devices]
        tensors = list(map(moves.bring, tensors, places))
        whole.check(tensors, "A Reducer")
        return tensors

    def _reduce(self, tensors: list[torch.Tensor], op: str, options: Options) -> list[torch.Tensor]:
        if self._size == len(self._devices):
            spec = whole.private_spec(self._devices, tensors, op, options)
        else:
            kind, keys = CollectiveSpec.KIND_ALL_REDUCE, (self._size, self._key, _SHARED_KEYS)
            spec = make_spec(kind, keys, op, options.implementation, options.timeout, self._order)
        if self._devices == [home_name()] and current_body.get() is not None:
            return [issuing.run_here(tensors[0], spec)]
        return issuing.queue_all(tensors, [spec] * len(tensors))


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
