"""Walks the containers in a user's value, and rebuilds them with their leaves changed.

PyTorch's pytree handles the built-in containers, and its keys name the places. It takes a subclass
or a dataclass for a leaf unless the type is registered for the whole process, so this module
handles those itself.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from opmesh_runtime.compat.pytree import (
    BUILTIN_NODES,
    GetAttrKey,
    KeyEntry,
    KeyPath,
    MappingKey,
    SequenceKey,
)


class TreeWalker:
    """A rule for what counts as a container, with the walks that follow from it.

    A subclass overrides `is_container`, and may override `children`, `keys` and `rebuild`, which
    accept any mapping, sequence or dataclass.
    """

    def is_container(self, value: Any) -> bool:
        """True for lists, tuples, deques, mutable mappings and dataclasses."""
        if isinstance(value, (torch.Tensor, torch.Size)):
            return False
        if isinstance(value, (list, tuple, MutableMapping)) or type(value) is deque:
            return True
        return dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)

    def children(self, container: Any) -> list[Any]:
        if node := BUILTIN_NODES.get(type(container)):
            return list(node.flatten_fn(container)[0])
        if isinstance(container, Mapping):
            return [item for _, item in container.items()]
        if isinstance(container, Sequence):
            return list(container)
        return [getattr(container, name) for name in _field_names(container)]

    def keys(self, container: Any) -> list[KeyEntry]:
        """The key of each child. Its `str` is the text that leads to the child, as in `['x']`."""
        if isinstance(container, Mapping):
            return [MappingKey(key) for key, _ in container.items()]
        if isinstance(container, Sequence):
            return [SequenceKey(index) for index in range(len(container))]
        return [GetAttrKey(name) for name in _field_names(container)]

    def rebuild(self, like: Any, children: list[Any]) -> Any:
        """A container of the same type, with these children. A list may get any number."""
        kind = type(like)
        if isinstance(like, tuple) and _are_same(children, like):
            return like
        if node := BUILTIN_NODES.get(kind):
            return node.unflatten_fn(children, node.flatten_fn(like)[1])
        if isinstance(like, Mapping):
            return _rebuild_mapping(like, children)
        if isinstance(like, Sequence):
            return kind(*children) if hasattr(kind, "_fields") else kind(children)
        record = copy.copy(like)
        for name, child in zip(_field_names(like), children, strict=True):
            object.__setattr__(record, name, child)
        return record

    def map(self, change: Callable[[Any], Any], tree: Any) -> Any:
        """A copy of the containers, with `change(leaf)` for each leaf."""
        if not self.is_container(tree):
            return change(tree)
        return self.rebuild(tree, [self.map(change, child) for child in self.children(tree)])

    def leaves(self, tree: Any, _within: tuple[int, ...] = ()) -> list[Any]:
        """The leaves, in `map`'s order. A container that holds itself is entered once."""
        if not self.is_container(tree):
            return [tree]
        if id(tree) in _within:
            return []
        within = (*_within, id(tree))
        return [leaf for child in self.children(tree) for leaf in self.leaves(child, within)]

    def items(self, container: Any, path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
        """Each child of the container at `path`, with its own path."""
        pairs = zip(self.keys(container), self.children(container), strict=True)
        return [((*path, key), child) for key, child in pairs]

    def map_with_path(
        self, change: Callable[[KeyPath, Any], Any], tree: Any, path: KeyPath = ()
    ) -> Any:
        """Like `map`, with `change(path, leaf)`."""
        if not self.is_container(tree):
            return change(path, tree)
        items = self.items(tree, path)
        return self.rebuild(tree, [self.map_with_path(change, child, at) for at, child in items])

    def leaves_with_path(self, tree: Any, path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
        if not self.is_container(tree):
            return [(path, tree)]
        items = self.items(tree, path)
        return [leaf for at, child in items for leaf in self.leaves_with_path(child, at)]


#: The walker for arguments, results and whatever `om.to` and `om.fetch` are given.
WALKER = TreeWalker()
tree_map, tree_leaves = WALKER.map, WALKER.leaves


def _are_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def _field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]


def _rebuild_mapping(like: Any, children: list[Any]) -> Any:
    items = zip([key for key, _ in like.items()], children, strict=True)
    if not isinstance(like, MutableMapping):
        return type(like)(dict(items))
    # A copy keeps the attributes, such as the `_metadata` of a module's `state_dict()`.
    mapping = copy.copy(like)
    if not isinstance(like, dict):
        # A shallow copy alone would share the dict in which such a class keeps its entries.
        attributes = getattr(mapping, "__dict__", {})
        attributes.update({k: copy.copy(v) for k, v in attributes.items() if isinstance(v, dict)})
    for key, child in items:
        mapping[key] = child
    return mapping
