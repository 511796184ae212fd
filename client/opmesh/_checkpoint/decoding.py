"""Turns the index's JSON into a state whose tensors are still stored. It trusts nothing."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from opmesh._checkpoint import layouts, shards, trees
from opmesh._checkpoint.stored import NUMPY, File, Stored
from opmesh_runtime.base.limits import MAX_CHECKPOINT_DEPTH, MAX_DIMENSIONS, MAX_EMPTY_ENTRIES
from opmesh_runtime.tensors.meta import dtype_named

_DICTS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "dtype": dtype_named,
    "device": torch.device,
}
_FROM_ITEMS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
    "complex": lambda items: complex(*items),
    "range": lambda items: range(*items),
}


class Decoder:
    """For one restore. Use it under `index.understanding`."""

    def __init__(self, files: Mapping[str, tuple[File, dict[str, shards.Form]]]) -> None:
        self._files = files
        #: The shapes of the parameters of each optimizer that was saved, by the id of its state.
        self.parameter_shapes: dict[int, list[tuple[int, ...]]] = {}

    def decode(self, node: Any, depth: int = 0) -> Any:
        if depth >= MAX_CHECKPOINT_DEPTH:
            raise RecursionError
        if isinstance(node, list):
            return [self.decode(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        kind = node["type"]
        if kind in _DICTS:
            return self._dict(node, depth)
        if kind in _FROM_TEXT:
            try:
                return _FROM_TEXT[kind](node["value"])
            except RuntimeError as error:
                raise ValueError(error) from None
        if kind == "tensor":
            return self._tensor(node)
        if kind == "deque":
            return deque(self._list(node["items"], depth), node["maxlen"])
        if kind in ("numpy.dtype", "numpy.scalar", "numpy.array"):
            return self._numpy(node, depth)
        return _FROM_ITEMS[kind](self._list(node["items"], depth))

    def _list(self, node: Any, depth: int) -> list[Any]:
        """Any other iterable could be a range, which declares a length that the file lacks."""
        if not isinstance(node, list):
            raise ValueError("the items of a container are not a list")
        items: list[Any] = self.decode(node, depth)
        return items

    def _dict(self, node: dict[str, Any], depth: int) -> Any:
        if "entries" in node:
            keys, items = list(node["entries"]), list(node["entries"].values())
        else:
            keys, items = self._list(node["keys"], depth), node["items"]
        result = _DICTS[node["type"]](dict(zip(keys, self._list(items, depth), strict=True)))
        if "metadata" in node:
            result._metadata = self.decode(node["metadata"], depth + 1)
        if "parameter_shapes" in node:
            self.parameter_shapes[id(result)] = list(map(_shape, node["parameter_shapes"]))
        return result

    def _numpy(self, node: dict[str, Any], depth: int) -> Any:
        description = self.decode(node["dtype"], depth)
        if not all(isinstance(leaf, str | int) for _, leaf in trees.leaves(description)):
            raise ValueError("a numpy dtype is described by more than names and sizes")
        dtype = np.lib.format.descr_to_dtype(description)
        if dtype.hasobject:
            raise ValueError("a numpy value claims to hold Python objects")
        if node["type"] == "numpy.dtype":
            return dtype
        if node["type"] == "numpy.scalar":
            return np.ndarray((), dtype, bytearray(base64.b64decode(node["value"])))[()]
        shape, (part,) = _shape(node["shape"]), map(self._dense, node["parts"])
        count = math.prod(shape)
        fits = (part.dtype, part.shape) == (torch.uint8, (count * dtype.itemsize,))
        if not fits or dtype.shape or (not dtype.itemsize and count > MAX_EMPTY_ENTRIES):
            raise ValueError(f"{part.name!r} has the wrong size")
        return Stored(shape, dtype, NUMPY, parts=(part,))

    def _tensor(self, node: dict[str, Any]) -> Stored:
        if "layout" not in node:
            return self._dense(node)
        parts = tuple(map(self._dense, node["parts"]))
        if len(parts) != layouts.PARTS[node["layout"]]:
            raise ValueError(f"a {node['layout']} tensor has {len(parts)} parts")
        shape, dtype, layout = _shape(node["shape"]), dtype_named(node["dtype"]), node["layout"]
        if layout.startswith("sparse"):
            agrees = parts[1 if layout == "sparse_coo" else 2].dtype is dtype
        else:
            agrees = (parts[0].shape, parts[0].dtype) == (shape, layouts.INTEGERS.get(dtype))
        if not agrees:
            raise ValueError(f"the parts of {parts[0].name!r} have another shape or dtype")
        return Stored(shape, dtype, layout, parts=parts)

    def _dense(self, node: dict[str, Any]) -> Stored:
        shape, dtype, name = _shape(node["shape"]), dtype_named(node["dtype"]), node["name"]
        file, forms = self._files[node["shard"]]
        if forms[name] != shards.form_of(dtype, shape) or dtype in layouts.QUANTIZED:
            raise ValueError(f"{name!r} has another shape or dtype in {node['shard']}")
        return Stored(shape, dtype, file=file, name=name)


def _shape(sizes: Any) -> tuple[int, ...]:
    valid = len(sizes) <= MAX_DIMENSIONS and all(type(n) is int and n >= 0 for n in sizes)
    if not valid or math.prod(max(size, 1) for size in sizes) >= 1 << 63:
        raise ValueError(f"{str(sizes)[:80]} is not a shape")
    return tuple(sizes)
