"""Any value as its pickle and its tensors, so that those can be copied apart from the rest."""

from __future__ import annotations

from typing import Any

import torch

from opmesh._serialization.pickling import Packer, Unpacker
from opmesh._session.handle import Handle
from opmesh._tensor import moving, remote

#: A pickle, and for each of its slots a tensor, or the handle of what is kept by reference.
Parts = tuple[bytes, list[Any]]


def take_apart(value: Any, what: str) -> Parts:
    packer = Packer()
    data = packer.pack(value, what)
    return data, [_content(item) for item in packer.items]


def freeze(parts: Parts) -> Parts:
    """Replaces its tensors with plain copies of their present values."""
    data, items = parts
    return data, [i if isinstance(i, Handle) else moving.copy_value(i, None) for i in items]


def put_together(parts: Parts, local: bool) -> Any:
    data, items = parts
    if local:
        items = [i if isinstance(i, Handle) else moving.bring(i, None) for i in items]
    return Unpacker(data, items).unpack()


def _content(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    by_reference = isinstance(item, remote.RemoteTensor) and type(item) is not remote.RemoteTensor
    return remote.handle_of(item) if by_reference else item.detach()
