"""Turns the arguments and results of ops into `Value` messages and back, without pickle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opmesh_protos.v1.tensor_pb2 import Complex, Value, ValueList
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.base.limits import MAX_LIST_DEPTH
from opmesh_runtime.tensors.meta import dtype_name, dtype_named


def encode(value: Any, other: Callable[[Any], Value], depth: int = 0) -> Value:
    """`other` encodes whatever is not a constant or a list, such as a tensor."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None:
        return Value()
    if isinstance(value, bool):
        return Value(boolean=value)
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 64:
            raise InvalidArgumentError(f"The integer {value} does not fit in 64 bits.")
        return Value(integer=value) if value < 1 << 63 else Value(unsigned=value)
    if isinstance(value, float):
        return Value(real=value)
    if isinstance(value, list | tuple):
        _check_depth(depth)
        return Value(list=ValueList(values=[encode(item, other, depth + 1) for item in value]))
    if isinstance(value, complex):
        return Value(complex=Complex(real=value.real, imaginary=value.imag))
    if isinstance(value, str):
        return Value(text=value)
    if isinstance(value, torch.dtype):
        return Value(dtype=dtype_name(value))
    if isinstance(value, torch.layout):
        return Value(layout=str(value).removeprefix("torch."))
    if isinstance(value, torch.memory_format):
        return Value(memory_format=str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Value(own_device=True)
    return other(value)


def unsupported(value: Any) -> UnimplementedError:
    return UnimplementedError(
        f"A {type(value).__name__} cannot travel as a typed value. Tensors, numbers, strings, "
        "None and lists of them can."
    )


def decode(message: Value, other: Callable[[str, Value], Any], depth: int = 0) -> Any:
    """`other` gets the kind's name, and decodes tensors, handles, operands and the device."""
    kind = message.WhichOneof("kind")
    if kind is None:
        return None
    if kind in ("boolean", "integer", "unsigned", "real", "text"):
        return getattr(message, kind)
    if kind == "list":
        _check_depth(depth)
        return [decode(item, other, depth + 1) for item in message.list.values]
    if kind == "complex":
        return complex(message.complex.real, message.complex.imaginary)
    if kind == "dtype":
        return dtype_named(message.dtype)
    if kind in ("layout", "memory_format"):
        name = getattr(message, kind)
        constant = vars(torch).get(name)
        if not isinstance(constant, getattr(torch, kind)):
            raise InvalidArgumentError(f"Unknown {kind} {name[:40]!r}.")
        return constant
    return other(kind, message)


def _check_depth(depth: int) -> None:
    if depth >= MAX_LIST_DEPTH:
        raise InvalidArgumentError(f"Lists may nest {MAX_LIST_DEPTH} deep at most.")
