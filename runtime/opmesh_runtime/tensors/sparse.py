"""Puts a sparse COO tensor together from parts that came from a message or a file."""

from __future__ import annotations

import torch

from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.limits import MAX_EMPTY_ENTRIES


def assemble(
    indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], coalesced: bool
) -> torch.Tensor:
    if indices.dtype is not torch.int64 or indices.dim() != 2:
        problem = "its indices are not a matrix of int64"
    elif not indices.numel() and indices.shape[1] > MAX_EMPTY_ENTRIES:
        # PyTorch's own checks would take memory for each.
        problem = f"it has no indices for its entries, and over {MAX_EMPTY_ENTRIES:,} of them"
    else:
        try:
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        except RuntimeError as error:
            problem = str(error).rstrip(".")
    raise InvalidArgumentError(f"The sparse tensor is malformed: {problem}.")
