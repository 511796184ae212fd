"""PyTorch's pytree. To walk a user's values, use `opmesh_runtime.tensors.trees`."""

from __future__ import annotations

from collections import deque

from torch.utils._pytree import (
    SUPPORTED_NODES,
    GetAttrKey,
    KeyEntry,
    KeyPath,
    MappingKey,
    SequenceKey,
    keystr,
    tree_leaves,
    tree_map_only,
)

__all__ = [
    "BUILTIN_NODES",
    "GetAttrKey",
    "KeyEntry",
    "KeyPath",
    "MappingKey",
    "SequenceKey",
    "keystr",
    "tree_leaves",
    "tree_map_only",
]

#: How pytree takes apart and rebuilds each built-in container, by its exact type. The types that
#: libraries register are left out, so that no result depends on what has been imported.
BUILTIN_NODES = {kind: SUPPORTED_NODES[kind] for kind in (list, tuple, dict, deque)}
