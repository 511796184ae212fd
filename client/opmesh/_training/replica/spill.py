"""Keeps the values of tensors in a temporary file, where a copy in memory would be too large."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterator, Sequence

import torch

from opmesh_runtime.tensors.raw import as_bytes, to_host

PIECE_BYTES = 4 << 20


class SpillFile:
    """The file has no name, so it goes with this object or with the process."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raises OSError if there is no room."""
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._sparse = [tensor.detach().clone() for tensor in tensors if tensor.is_sparse]
        for piece in pieces_of([tensor for tensor in tensors if not tensor.is_sparse]):
            as_bytes(to_host(piece)).numpy().tofile(self._file)

    def read_into(self, tensors: Sequence[torch.Tensor]) -> None:
        """They must be laid out as those that were written."""
        self._file.seek(0)
        for tensor, old in zip((t for t in tensors if t.is_sparse), self._sparse, strict=True):
            tensor.data = old.clone()
        for piece in pieces_of([tensor for tensor in tensors if not tensor.is_sparse]):
            values = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
            self._file.readinto(as_bytes(values).numpy().data)
            piece.copy_(values)


def pieces_of(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Views of a few megabytes at most, in row-major order. They depend on no layout."""
    for tensor in tensors:
        if tensor.nbytes <= PIECE_BYTES:
            yield tensor.data
        elif (rows := PIECE_BYTES // tensor[0].nbytes) > 0:
            yield from tensor.data.split(rows)
        else:
            yield from pieces_of(tensor.data.unbind())
