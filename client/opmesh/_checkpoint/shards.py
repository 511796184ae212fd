"""Writes, verifies and reads one safetensors file, on the task that has it."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import safetensors
import torch

from opmesh._session.ambient import current_client
from opmesh._tensor import moving
from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    DataLossError,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from opmesh_runtime.tensors.raw import as_bytes

# Any other dtype is stored as a vector of its bytes. The format fixes this table.
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 4 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

#: A tensor's dtype and shape, in the words of a file's header.
Form = tuple[str, list[int]]


class VerifiedShard(NamedTuple):
    #: Tells another task whether it sees this very file.
    stamp: tuple[int, ...]
    forms: dict[str, Form]


def form_of(dtype: torch.dtype, shape: Sequence[int]) -> Form:
    if dtype in _CODES:
        return _CODES[dtype], list(shape)
    return "U8", [torch.Size(shape).numel() * dtype.itemsize]


def write(path: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Returns the file's size and checksum once it is durable.

    The library's writer needs all tensors in this process's memory at once. This takes one at a
    time, from any device, and sums the bytes as they go out.
    """
    # The widest come first, which aligns all.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name in names:
        tensor = tensors[name]
        code, shape = form_of(tensor.dtype, tensor.shape)
        start, size = size, size + tensor.numel() * tensor.dtype.itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256()
    with writing(path), open(path, "xb") as file:
        for chunk in itertools.chain([head], *(_chunks(tensors[name]) for name in names)):
            check_cancelled()
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        sync_folder(os.path.dirname(path))
    return {"bytes": len(head) + size, "sha256": digest.hexdigest()}


def verify(path: str, size: int, checksum: str) -> VerifiedShard:
    with reading(path):
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode) or found.st_size != size:
            raise damaged(path, f"it has {found.st_size} bytes instead of {size}")
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK):
                check_cancelled()
                digest.update(chunk)
        if digest.hexdigest() != checksum:
            raise damaged(path, "its checksum is wrong")
        with safetensors.safe_open(path, "pt") as shard:
            views = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            forms = {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
    return VerifiedShard(_stamp(found), forms)


def read(path: str, stamp: tuple[int, ...], name: str, start: int, size: int) -> bytearray:
    """Some of a tensor's bytes. The library maps the file, whose pages would count as memory."""
    check_cancelled()
    data = bytearray(size)
    with reading(path), open(path, "rb") as file:
        file.seek(_offsets(path, stamp)[name] + start)
        if file.readinto(data) != size:
            raise damaged(path, "it was cut short while it was read")
    return data


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """On the CPU. It makes no tensor of a rare dtype, of which PyTorch may warn."""
    like = dtype if dtype in _CODES else _SAME_SIZE.get(dtype.itemsize, dtype)
    tensor = torch.empty(tuple(shape), dtype=like, device="cpu")
    return tensor if like is dtype else tensor.view(dtype)


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Small views that have its elements in order, so that it is never copied whole."""
    if tensor.dtype not in _CODES and not (tensor.is_conj() or tensor.is_neg()):
        # Some dtypes have no kernel even for a copy.
        tensor = tensor.view(_SAME_SIZE.get(tensor.itemsize, tensor.dtype))
    # On XLA each view would be a graph to compile.
    if tensor.nbytes <= _CHUNK or tensor.device.type == "xla":
        yield tensor
    elif len(tensor) == 1:
        yield from pieces(tensor[0])
    else:
        step = max(1, _CHUNK * len(tensor) // tensor.nbytes)
        for start in range(0, len(tensor), step):
            yield from pieces(tensor[start : start + step])


def sees(path: str, stamp: tuple[int, ...]) -> bool:
    try:
        return _stamp(os.stat(path)) == stamp and os.access(path, os.R_OK)
    except OSError:
        return False


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such call.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"{own_task()} cannot write {path}: {error.strerror or error}."
        if error.errno in _FULL:
            raise ResourceExhaustedError(
                f"{what} Free some space: a save needs room for the last checkpoint and the new."
            ) from None
        raise FailedPreconditionError(f"{what} Save to a folder that it can write.") from None


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except PermissionError:
        raise FailedPreconditionError(
            f"{own_task()} has no permission to read {path}. Grant it, or pass io_device."
        ) from None
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, str(error)) from None


def damaged(path: str, how: str) -> DataLossError:
    return DataLossError(f"The checkpoint's file {path} is damaged: {how}. Restore another copy.")


def own_task() -> str:
    return short_task(current_client().engine.endpoint.task)


def _chunks(tensor: torch.Tensor) -> Iterator[Any]:
    for piece in pieces(tensor.detach()) if tensor.numel() else ():
        yield as_bytes(moving.bring(piece, None).cpu()).numpy().data


@functools.lru_cache(maxsize=64)
def _offsets(path: str, stamp: tuple[int, ...]) -> dict[str, int]:
    """Where each tensor begins in a file that has been verified."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns
