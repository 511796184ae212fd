"""Which values count as data, and whether two of them, or one at two times, are the same."""

from __future__ import annotations

import dataclasses
import enum
import functools
import pickle
import zlib
from collections import deque
from collections.abc import Container, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from opmesh._training.replica.rollback import version_of
from opmesh._training.replica.tensor_bytes import checksum
from opmesh._transformers.users_code import is_users
from opmesh_runtime.compat.dispatch import no_dispatch, no_torch_function

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype})
_SEQUENCES = (list, tuple, set, frozenset, deque)
CONTAINERS = (dict, *_SEQUENCES)
#: A longer container is taken for a data set or a vocabulary, and is known by its digest.
LONGEST = 4096
_SMALL_BYTES = 1 << 20


def digest(value: Any, apart: Container[int] = ()) -> int:
    """A checksum of data. Parameters, code and the objects in `apart` count by their identity."""
    with no_torch_function(), no_dispatch():
        try:
            return _Digester(apart, has_cycles=False).of(value)
        except (ValueError, RecursionError):
            return _Digester(apart, has_cycles=True).of(value)


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Digester(pickle.Pickler):
    """It takes numbers, text and their containers with no loop in Python."""

    def __init__(self, apart: Container[int], has_cycles: bool) -> None:
        self._apart, self._checksum = apart, _Checksum()
        super().__init__(self._checksum, 4)
        self.fast = not has_cycles  # The memo would tell equal strings apart.

    def of(self, value: Any) -> int:
        self.dump(value)
        return self._checksum.value

    def reducer_override(self, obj: Any) -> Any:
        state: Any = id(obj)
        if obj is tuple:
            return NotImplemented
        if state in self._apart or isinstance(obj, nn.Parameter):
            pass
        elif isinstance(obj, Tensor):
            plain = type(obj).__torch_dispatch__ is Tensor.__torch_dispatch__
            # A write through `.data` shows only in the bytes, but reading those stalls a GPU.
            readable = plain and obj.is_cpu and obj.layout is torch.strided and not obj.is_nested
            state = (str(obj.dtype), checksum(obj)) if readable else (state, version_of(obj))
        elif isinstance(obj, np.ndarray | np.generic):
            data = obj.tolist() if obj.dtype.hasobject else zlib.crc32(np.ascontiguousarray(obj))  # type: ignore[arg-type]
            state = obj.dtype.str, obj.shape, data
        elif isinstance(obj, dict):
            state = list(obj.items())
        elif isinstance(obj, _SEQUENCES):
            state = list(obj)
        elif isinstance(obj, torch.device):
            state = str(obj)
        elif is_record(obj):
            state = vars(obj)
        return tuple, (), state


def is_small(value: Any) -> bool:
    """Whether it `is_data`, and little enough in all to be sent with every step."""
    pending, size = [value], 0
    for part in pending:  # It grows.
        if isinstance(part, str | bytes):
            size += len(part)
        elif type(part) in (Tensor, np.ndarray):
            size += part.nbytes
        elif isinstance(part, CONTAINERS):
            if len(pending) + len(part) > LONGEST:
                return False
            pending += part.values() if isinstance(part, dict) else part
        elif is_record(part):
            pending.append(vars(part))
    return size <= _SMALL_BYTES and is_data(value, objects=True)


def is_data(value: Any, objects: bool = False, most: float = _SMALL_BYTES, depth: int = 6) -> bool:
    """Whether it is numbers, text, tensors of at `most` so many bytes, or containers of those.

    With `objects`, it may also be a plain object of the user's that holds no more than that.
    """
    if type(value) in ATOMS or isinstance(value, enum.Enum | np.generic | torch.device):
        return True
    if isinstance(value, Tensor | np.ndarray):
        return type(value) in (Tensor, np.ndarray) and value.nbytes <= most
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, _SEQUENCES):
        parts = list(value)
    elif objects and is_record(value):
        parts = list(vars(value).values())
    else:
        return False
    return depth > 0 and all(is_data(part, objects, most, depth - 1) for part in parts)


def are_equal(a: Any, b: Any) -> bool:
    """For what `is_data`."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return alike and bool(torch.isclose(a.cpu(), b.cpu(), 0, 0, equal_nan=True).all())
    if isinstance(a, np.ndarray):
        return (a.shape, a.tobytes()) == (b.shape, b.tobytes())
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(are_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(are_equal, a, b))
    if is_holder(a):
        return are_equal(vars(a), vars(b))
    return bool(a == b or (a != a and b != b))


def leaves_of(value: Any, depth: int = 6) -> Iterator[Any]:
    """What is in its containers, and in the plain objects and distributions among those."""
    if depth and isinstance(value, CONTAINERS):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(part, depth - 1)
    elif depth and (is_record(value) or isinstance(value, torch.distributions.Distribution)):
        yield from leaves_of(vars(value), depth)
    else:
        yield value


def is_holder(value: Any) -> bool:
    """As an `Inventory` means it."""
    return _has_named_parts(type(value))  # type: ignore[arg-type]


def is_record(value: Any) -> bool:
    """Whether it is a holder that only holds values."""
    return is_holder(value) and not (
        callable(value) or isinstance(value, Optimizer | torch.utils.data.Dataset)
    )


@functools.lru_cache(maxsize=4096)
def _has_named_parts(kind: type) -> bool:
    if issubclass(kind, type | enum.Enum | transformers.Trainer) or not kind.__dictoffset__:
        return False
    known = (nn.Module, Optimizer, transformers.PreTrainedConfig, SimpleNamespace)
    return issubclass(kind, known) or dataclasses.is_dataclass(kind) or is_users(kind)
