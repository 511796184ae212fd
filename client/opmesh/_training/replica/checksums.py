"""A checksum of a tensor's bytes, which is the same on every type of device."""

from __future__ import annotations

import zlib

import torch

from opmesh._training.replica.snapshot import is_lazy
from opmesh._training.replica.spill import pieces_of
from opmesh_runtime.tensors.raw import as_bytes, to_host

# Large tensors are folded where they are: as rows of this many words, summed along both axes.
_ROW_WORDS = 1024
_FOLDED_BYTES = 64 << 10


def checksum(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction(), torch.no_grad():
        if tensor.is_sparse:
            tensor = tensor.detach().coalesce()
            return checksum(tensor.indices()) ^ checksum(tensor.values())
        folds = []
        for piece in pieces_of([to_host(tensor.detach()) if is_lazy(tensor) else tensor]):
            data = as_bytes(piece)
            if len(data) >= _FOLDED_BYTES:
                data = data.clone() if data.storage_offset() % 4 else data
                end = len(data) - len(data) % (4 * _ROW_WORDS)
                words = data[:end].view(torch.int32).view(-1, _ROW_WORDS)
                folds += [as_bytes(words.sum(axis, dtype=torch.int32)) for axis in (0, 1)]
                # Those sums wrap around, and so would miss any even number of flipped signs.
                folds.append(as_bytes((words >> 16).sum(1, dtype=torch.int32)))
                data = data[end:]
            folds.append(data)
        folded = to_host(torch.cat(folds))
        return zlib.crc32(folded.numpy().data, zlib.crc32(repr(tensor.shape).encode()))
