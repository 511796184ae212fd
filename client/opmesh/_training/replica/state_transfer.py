"""Copies one replica's objects to the others, through their collectives.

The bytes travel between hosts, so the replicas need not be on one type of device.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from opmesh._execution.body import BodyContext
from opmesh._serialization import pickling
from opmesh._session.handle import Handle
from opmesh._tensor import moves
from opmesh._training.replica.replica_group import BROADCAST, ReplicaGroup
from opmesh._training.replica.snapshot import is_lazy
from opmesh._training.replica.spill import PIECE_BYTES, SpillFile, pieces_of
from opmesh_protos.v1 import tensor_pb2
from opmesh_runtime.devices.device import Device
from opmesh_runtime.tensors import codec
from opmesh_runtime.tensors.raw import as_bytes, to_host

# A smaller state than this is not worth a file.
_SHELVED_BYTES = 32 << 20


def share(
    group: ReplicaGroup,
    body: BodyContext,
    source: int,
    parts: pickling.Parts | None,
    make_room: Callable[[int], object] | None,
) -> pickling.Parts:
    """Every replica calls it, and the source gives its `parts`.

    Those that give `make_room` have it told the size, and get a copy.
    None holds more than a few megabytes beside its own state.
    """
    own = body.client.engine.devices
    cores = [own.get(name, body.device) for name in group.assignment.cores]
    if parts is not None:
        body.launch()
        items: list[Any] = [i if isinstance(i, Handle) else moves.bring(i, None) for i in parts[1]]
        descriptions = [_describe(item, cores) for item in items]
        header = pickle.dumps((parts[0], descriptions))
        group.run(BROADCAST, torch.tensor(len(header), device="cpu"), source=source)
        group.run(BROADCAST, torch.frombuffer(bytearray(header), dtype=torch.uint8), source=source)
        # A lazy device would take a graph for each view.
        dense = (to_host(i) if is_lazy(i) else i for i in items if _is_dense(i))
        for pieces in _batched(piece for tensor in dense for piece in pieces_of([tensor])):
            group.run(BROADCAST, torch.cat([as_bytes(to_host(p)) for p in pieces]), source=source)
        return parts
    size = group.run(BROADCAST, torch.tensor(0, device="cpu"), source=source)
    received = group.run(
        BROADCAST, torch.empty(int(size), dtype=torch.uint8, device="cpu"), source=source
    )
    data, descriptions = pickle.loads(received.numpy().tobytes())
    wanted = make_room is not None
    if make_room is not None:
        make_room(sum(d[2].numel() * d[1].itemsize for d in descriptions if d[0] == "dense"))
    items = [_make(each, body, cores if wanted else None) for each in descriptions]
    for pieces in _batched(pieces_of(list(filter(_is_dense, items)))):
        sizes = [piece.nbytes for piece in pieces]
        flat = group.run(
            BROADCAST, torch.empty(sum(sizes), dtype=torch.uint8, device="cpu"), source=source
        )
        for piece, values in zip(pieces, flat.split(sizes), strict=True) if wanted else ():
            piece.copy_(values.clone().view(piece.dtype).view(piece.shape))
    for index, each in enumerate(descriptions if wanted else ()):
        if each[0] == "dense" and each[-1] is not None:
            items[index] = cores[each[-1]].adopt(items[index])
    return data, items


class OffloadedState:
    """A replica's objects, with their large tensors in a file if there is room for one."""

    def __init__(self, objects: Any, what: str) -> None:
        self._data, self._items = pickling.take_apart(objects, what)
        self._spill: SpillFile | None = None
        plain = (i for i, t in enumerate(self._items) if type(t) is torch.Tensor and _is_dense(t))
        self._devices = {i: self._items[i].device for i in plain if not is_lazy(self._items[i])}
        tensors = [self._items[index] for index in self._devices]
        if sum(tensor.nbytes for tensor in tensors) > _SHELVED_BYTES:
            with contextlib.suppress(OSError):
                self._spill = SpillFile(tensors)
                for index in self._devices:
                    self._items[index] = torch.empty_like(self._items[index], device="meta")

    def take_back(self) -> Any:
        items = list(self._items)
        if self._spill is not None:
            for index, device in self._devices.items():
                items[index] = torch.empty_like(items[index], device=device)
            self._spill.read_into([items[index] for index in self._devices])
        return pickling.put_together((self._data, items), local=False)


def _is_dense(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.is_sparse


def _describe(item: Any, cores: Sequence[Device]) -> tuple[Any, ...]:
    if isinstance(item, Handle):
        return "handle", item.describe().SerializeToString()
    if item.is_sparse:
        return "sparse", codec.Encoder().tensor(item).SerializeToString()
    layout = torch.empty_strided(item.shape, item.stride(), device="meta")
    # None is for one that an accelerator's replica keeps on the host.
    core = next((i for i, core in enumerate(cores) if core.torch_device == item.device), None)
    return "dense", item.dtype, item.shape, torch.empty_like(layout).stride(), core


def _make(description: tuple[Any, ...], body: BodyContext, cores: Sequence[Device] | None) -> Any:
    """With no `cores`, it is only a stand-in."""
    match description:
        case "dense", dtype, shape, strides, core:
            device = torch.device("cpu" if cores else "meta")
            if cores and core is not None and not cores[core].lazy:
                device = cores[core].torch_device
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        case "handle", data if cores:
            return body.borrow(tensor_pb2.Handle.FromString(data))
        case "sparse", data if cores:
            return body.device.adopt(codec.decode(tensor_pb2.Tensor.FromString(data)))
    return None


def _batched(pieces: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """In the groups that travel together."""
    batch: list[torch.Tensor] = []
    size = 0
    for piece in pieces:
        if batch and size + piece.nbytes > 2 * PIECE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.nbytes
    if batch:
        yield batch
