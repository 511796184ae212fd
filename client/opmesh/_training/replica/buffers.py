"""Keeps the replicas' buffers, such as running statistics, in step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from opmesh._training.replica.replica_group import BROADCAST, ReplicaGroup
from opmesh._training.replica.tensor_bytes import pieces_of
from opmesh_runtime.compat.modules import non_persistent_buffers, own_buffers
from opmesh_runtime.compat.tensor import version
from opmesh_runtime.tensors.raw import as_bytes

# A larger buffer travels only when it has been written. Smaller ones always do, since batch norm
# writes its own without a trace in their versions.
_SMALL_BYTES = 256 << 10


class Buffers:
    """The persistent buffers of some modules, from the start of one run."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = list(filter(own_buffers, modules))
        self._places = [(module, name) for module in self._modules for name in persistent(module)]
        self._seen = {id(tensor): (tensor, version(tensor)) for tensor in self._find()[1]}

    def __bool__(self) -> bool:
        return bool(self._modules)

    def named(self) -> list[tuple[str, torch.Tensor | None]]:
        """What is now in the places of those that the run began with."""
        found = (
            (f"{type(m).__name__}.{name}", own_buffers(m).get(name)) for m, name in self._places
        )
        return [(label, tensor if _is_usual(tensor) else None) for label, tensor in found]

    def follow(self, group: ReplicaGroup, lead: int) -> str:
        """Takes the values of the replica `lead`. Even with no buffers, every replica must come.

        Returns the name of one whose own values were further from those than rounding explains.
        """
        small, large = self._find()
        written = [self._seen.get(id(t), (t, -1))[1] != version(t) for t in large]
        # A lazy device has no bytes to view, and needs no graph to hand over what it has computed.
        device = (
            group.device.torch_device if small and not group.device.lazy else torch.device("cpu")
        )
        pieces = [as_bytes(tensor.to(device)) for tensor in small]
        pieces.append(torch.tensor(written, dtype=torch.uint8, device=device))
        own = torch.cat(pieces)
        data = group.run(BROADCAST, own, source=lead)
        *values, flags = data.split([len(piece) for piece in pieces])
        changed = []
        if group.rank != lead and not torch.equal(data, own):
            for tensor, value, old in zip(small, values, pieces, strict=False):
                # XLA shares an uploaded scalar with equal constants, which changes the next graph.
                if not torch.equal(value, old):
                    value, old = (v.clone().view(tensor.dtype) for v in (value, old))
                    changed += [tensor] * _differs(old, value)
                    # Through `.data`, so that a graph which has saved it can be differentiated.
                    tensor.data.copy_(value.view(tensor.shape).to(tensor.device))
        for tensor, flag in zip(large, flags.tolist(), strict=True):
            if flag:
                for piece in [tensor] if group.device.lazy else pieces_of([tensor]):
                    value = group.run(BROADCAST, piece, source=lead)
                    changed += [tensor] * _differs(piece, value)
                    piece.data.copy_(value)
                self._seen[id(tensor)] = (tensor, version(tensor))
        named = self.named() if changed else ()
        return next((label for label, tensor in named if tensor is changed[0]), "")

    def _find(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        tensors = (t for module in self._modules for t in persistent(module).values())
        found = {id(tensor): tensor for tensor in tensors if _is_usual(tensor)}
        small = [tensor for tensor in found.values() if tensor.nbytes <= _SMALL_BYTES]
        return small, [tensor for tensor in found.values() if tensor.nbytes > _SMALL_BYTES]


def persistent(module: nn.Module) -> dict[str, Any]:
    skipped = non_persistent_buffers(module)
    return {name: tensor for name, tensor in own_buffers(module).items() if name not in skipped}


def _is_usual(tensor: Any) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return plain and not tensor.is_inference() and 0 not in tensor.stride()


def _differs(own: torch.Tensor, value: torch.Tensor) -> bool:
    """By more than rounding."""
    if not (own.is_floating_point() and own.numel()):
        return not torch.equal(own, value)
    room = torch.finfo(own.dtype).eps ** 0.5 * value.nan_to_num(0, 0, 0).abs().max()
    return bool(((own - value).abs() > room).any())
