"""A tensor that is still in its file, and how any task reads it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from opmesh._checkpoint import calls, layouts, shards, trees
from opmesh._session.ambient import current_client
from opmesh._session.peer import Device
from opmesh._tensor import moving, remote, scope
from opmesh._tensor.transfer import current_device

NUMPY = "numpy"
_ORDINARY = (torch.Tensor, torch.nn.Parameter, remote.RemoteTensor)


class File(NamedTuple):
    """A shard that has been verified."""

    path: str
    stamp: tuple[int, ...]
    #: The device that has verified it, and its task. It reads for tasks that do not see the file.
    reader: str
    task: str
    #: Only the reader may open it.
    private: bool


@dataclasses.dataclass(frozen=True)
class Stored:
    """A dense tensor has a file and a name. Any other, or a numpy array, has dense parts."""

    shape: tuple[int, ...]
    dtype: Any
    layout: str = layouts.DENSE
    file: File | None = None
    name: str = ""
    parts: tuple[Stored, ...] = ()


def read(saved: Any) -> Any:
    """A copy of the structure with plain tensors in place of the stored ones."""
    return read_onto(saved, lambda key, tensor: None)


def read_onto(saved: Any, choose: Callable[[trees.Key, Stored], Device | None]) -> Any:
    """Like `read`, but each tensor is read by the device chosen for it, and stays there."""
    chosen: dict[trees.Key, Device | None] = {}
    wanted: dict[Device | None, dict[Stored, Any]] = {}
    for key, leaf in trees.leaves(saved):
        if isinstance(leaf, Stored):
            chosen[key] = None if leaf.layout == NUMPY else choose(key, leaf)
            wanted.setdefault(chosen[key], {})[leaf] = None
    for device, group in wanted.items():
        if device is None:
            values = list(map(_read, group))
        else:
            values = [moving.bring(t, device) for t in calls.on(device, load, list(group))]
        wanted[device] = dict(zip(group, values, strict=True))
    return trees.walk(saved, lambda key, leaf: wanted[chosen[key]][leaf] if key in chosen else leaf)


def load(tensors: list[Stored]) -> list[torch.Tensor]:
    return [_read(tensor).to(current_device()) for tensor in tensors]


def fits(saved: Any, tensor: Any) -> bool:
    """Whether `fill` can read it straight into that tensor."""
    if not isinstance(saved, Stored) or type(tensor) not in _ORDINARY:
        return False
    if not saved.layout == layouts.DENSE == layouts.layout_of(tensor):
        return False
    expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (saved.shape, saved.dtype) == (tensor.shape, tensor.dtype) and not expanded


def fill(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Reads each stored tensor into one that it `fits`, on the task that has that one."""
    away: dict[Device, list[tuple[Stored, torch.Tensor]]] = {}
    for saved, tensor in pairs:
        device = moving.location(tensor)
        if device is None or calls.is_here(device):
            _fill(saved, tensor)
        else:
            away.setdefault(device, []).append((saved, tensor.detach()))
    for device, group in away.items():
        calls.on(device, fill, group)


def _fill(saved: Stored, tensor: torch.Tensor) -> None:
    file, start = saved.file, 0
    assert file is not None
    own = current_client().engine.endpoint.task == file.task
    direct = own or (not file.private and shards.sees(file.path, file.stamp))
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        for piece in shards.pieces(tensor.detach()) if tensor.numel() else ():
            span = (file.path, file.stamp, saved.name, start, piece.nbytes)
            if direct:
                data = shards.read(*span)
            else:
                data = calls.on(scope.resolve(file.reader), shards.read, *span)
            piece.copy_(torch.frombuffer(data, dtype=piece.dtype).view(piece.shape))
            start += piece.nbytes


def _read(saved: Stored) -> Any:
    if saved.parts:
        return _whole(saved, list(map(_read, saved.parts)))
    tensor = shards.empty(saved.shape, saved.dtype)
    _fill(saved, tensor)
    return tensor


def _whole(tensor: Stored, parts: list[torch.Tensor]) -> Any:
    try:
        if tensor.layout == NUMPY:
            return np.ndarray(tensor.shape, tensor.dtype, parts[0].numpy().data).copy()
        return layouts.put_together(tensor.layout, tensor.shape, parts)
    except (RuntimeError, TypeError, ValueError) as error:
        first = tensor.parts[0]
        assert first.file is not None
        raise shards.damaged(first.file.path, f"{first.name!r} is malformed ({error})") from None
