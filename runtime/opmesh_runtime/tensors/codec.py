"""Turns tensors, and pickles with their tensors, into messages and back.

A tensor keeps its dtype and the order of its axes in memory.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from opmesh_protos.v1 import tensor_pb2
from opmesh_runtime.base.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from opmesh_runtime.base.limits import MAX_EMPTY_ENTRIES, MAX_MESSAGE_BYTES
from opmesh_runtime.compat.dispatch import no_dispatch
from opmesh_runtime.compat.tensor import is_zero_tensor, sparse_indices, sparse_values
from opmesh_runtime.tensors import faults
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.tensors.raw import is_frozen, to_host

#: Larger values go ahead in chunks.
INLINE_BYTES = 64 << 10
# Keeps a message of many small tensors far below gRPC's limit.
_INLINE_BYTES_PER_MESSAGE = 4 << 20

#: Sends bytes ahead and returns the transfer's id. Unless they are read-only, they may change
#: once it has returned.
Ship = Callable[[memoryview], int]
#: Takes the bytes of a transfer that has arrived, as a uint8 tensor.
Claim = Callable[[int], torch.Tensor]


class Encoder:
    """The encoder of one message's values. With no `ship`, everything is inline."""

    __slots__ = ("_room", "_ship")

    def __init__(self, ship: Ship | None = None, *, for_grpc: bool = False) -> None:
        """`for_grpc` refuses, before copying them, inline tensors that no RPC could carry."""
        self._ship = ship
        unshipped = MAX_MESSAGE_BYTES if for_grpc else sys.maxsize
        self._room = unshipped if ship is None else _INLINE_BYTES_PER_MESSAGE

    def tensor(self, tensor: torch.Tensor) -> tensor_pb2.Tensor:
        if not tensor.is_cpu:
            if tensor.is_meta:
                raise UnimplementedError("A tensor on the meta device has no data to send.")
            tensor = to_host(tensor)
        meta = Meta.of(tensor)
        if meta.sparse:
            with no_dispatch():
                indices, values = sparse_indices(tensor), sparse_values(tensor)
            return tensor_pb2.Tensor(
                meta=meta.proto,
                indices=self.tensor(indices),
                values=self.tensor(values),
                coalesced=tensor.is_coalesced(),
            )
        if self._ship is None:
            self._take_room(meta.nbytes)
        tensor = _packed(tensor, meta)
        size, proto = meta.nbytes, meta.compact().proto
        if size and not tensor.data_ptr():
            raise UnimplementedError(f"A {type(tensor).__name__} with no data cannot be sent.")
        # By address, because .numpy() lacks some dtypes and bars the storage from resizing.
        if self._ship is None or self._fits(size):
            return tensor_pb2.Tensor(meta=proto, data=ctypes.string_at(tensor.data_ptr(), size))
        memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
        vars(memory)["owner"] = tensor  # A stream may still be reading it if the caller gives up.
        data = memoryview(memory).cast("B")
        transfer = self._ship(data.toreadonly() if is_frozen(tensor) else data)
        return tensor_pb2.Tensor(meta=proto, transfer=transfer)

    def blob(self, data: bytes | memoryview) -> tuple[bytes, int]:
        """The inline bytes and the transfer's id, one of which is empty."""
        if self._ship is None or self._fits(len(data)):
            return bytes(data), 0
        return b"", self._ship(memoryview(data))

    def _take_room(self, size: int) -> None:
        if size > self._room:
            raise ResourceExhaustedError(
                f"A tensor of {size} bytes does not fit in this message, which may have "
                f"{MAX_MESSAGE_BYTES >> 20} MiB. Fetch it in parts, or over a link with an id."
            )
        self._room -= size

    def _fits(self, size: int) -> bool:
        if size > INLINE_BYTES or size > self._room:
            return False
        self._room -= size
        return True


def decode(message: tensor_pb2.Tensor, claim: Claim | None = None) -> torch.Tensor:
    """Checks the message and returns a CPU tensor that owns its memory."""
    if message.meta.sparse:
        return _decode_sparse(message, claim)
    shipped = claim(message.transfer) if message.transfer and claim else None
    meta = Meta.from_proto(message.meta)
    if meta.compact() is not meta and meta.compact().proto != meta.proto:
        raise InvalidArgumentError(
            f"A tensor of shape {meta.shape} and strides {meta.strides} does not fill its bytes: "
            "send it without gaps, overlaps, an offset or lazy bits."
        )
    if message.meta.dtype.startswith("q"):
        raise UnimplementedError(f"Quantized tensors ({meta.dtype}) are not supported.")
    data = message.data
    size = len(data) if shipped is None else shipped.numel()
    if size != meta.nbytes:
        raise InvalidArgumentError(
            f"A {message.meta.dtype} tensor of shape {meta.shape} needs {meta.nbytes} bytes, "
            f"but {size} were sent."
        )
    if shipped is not None:
        empty = torch.empty(0, dtype=meta.dtype, device="cpu")
        return empty.set_(shipped.untyped_storage(), 0, meta.shape, meta.strides)
    try:
        tensor = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="cpu")
    except RuntimeError as error:
        raise faults.classify(error, f"Making a tensor of shape {meta.shape}") from None
    ctypes.memmove(tensor.data_ptr(), data, size)
    return tensor


def _decode_sparse(message: tensor_pb2.Tensor, claim: Claim | None) -> torch.Tensor:
    if message.indices.meta.sparse or message.values.meta.sparse:
        raise InvalidArgumentError("The indices and values of a sparse tensor must be dense.")
    indices, values = decode(message.indices, claim), decode(message.values, claim)
    meta = Meta.from_proto(message.meta)
    if values.dtype is not meta.dtype:
        raise InvalidArgumentError(f"A sparse {meta.dtype} tensor has {values.dtype} values.")
    return assemble_sparse(indices, values, meta.shape, message.coalesced)


def _packed(tensor: torch.Tensor, meta: Meta) -> torch.Tensor:
    strides = meta.compact().strides
    as_it_is = strides == meta.strides and not meta.special
    if as_it_is and not is_zero_tensor(tensor):
        return tensor
    # The caller may be inside a device scope, which would take these ops for the user's.
    with no_dispatch(), torch.no_grad():
        packed = torch.empty_strided(meta.shape, strides, dtype=meta.dtype, device="cpu")
        return packed.zero_() if is_zero_tensor(tensor) else packed.copy_(tensor)


def assemble_sparse(
    indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], coalesced: bool
) -> torch.Tensor:
    """A sparse COO tensor from parts that came from a message or a file, and may be bad."""
    if indices.dtype is not torch.int64 or indices.dim() != 2:
        problem = "its indices are not a matrix of int64"
    elif not indices.numel() and indices.shape[1] > MAX_EMPTY_ENTRIES:
        # PyTorch's own checks would take memory for each.
        problem = f"it has no indices for its entries, and over {MAX_EMPTY_ENTRIES:,} of them"
    else:
        try:
            return torch.sparse_coo_tensor(
                indices,
                values,
                shape,
                device=values.device,
                is_coalesced=coalesced,
                check_invariants=True,
            )
        except RuntimeError as error:
            problem = str(error).rstrip(".")
    raise InvalidArgumentError(f"The sparse tensor is malformed: {problem}.")


class Slot(NamedTuple):
    """One thing that a payload holds beside its pickle."""

    #: A value, a handle, or the key of a delivery.
    content: torch.Tensor | tensor_pb2.Handle | int
    requires_grad: bool = False


class Payload(NamedTuple):
    """A pickled value with its tensors and handles beside it. Its message is a `Parcel`."""

    pickle: bytes | memoryview
    slots: Sequence[Slot]

    def encode(self, ship: Ship | None) -> tensor_pb2.Parcel:
        message = tensor_pb2.Parcel()
        self.encode_into(message, ship)
        return message

    def encode_into(self, message: tensor_pb2.Parcel, ship: Ship | None) -> None:
        if not self.slots and len(self.pickle) <= INLINE_BYTES:
            message.pickle = bytes(self.pickle)
            return
        encoder = Encoder(ship)
        message.pickle, message.pickle_transfer = encoder.blob(self.pickle)
        message.slots.extend(encode_slots(self.slots, encoder))

    @staticmethod
    def decode(message: tensor_pb2.Parcel, claim: Claim) -> Payload:
        transfer, slots = message.pickle_transfer, message.slots
        data = claim(transfer).numpy().data if transfer else message.pickle
        return Payload(data, decode_slots(slots, claim) if slots else ())


def encode_slots(slots: Iterable[Slot], encoder: Encoder) -> list[tensor_pb2.Slot]:
    messages = []
    for content, requires_grad in slots:
        if isinstance(content, tensor_pb2.Handle):
            messages.append(tensor_pb2.Slot(handle=content, requires_grad=requires_grad))
        elif isinstance(content, int):
            messages.append(tensor_pb2.Slot(awaited=content))
        else:
            tensor = encoder.tensor(content)
            messages.append(tensor_pb2.Slot(tensor=tensor, requires_grad=requires_grad))
    return messages


def decode_slots(messages: Iterable[tensor_pb2.Slot], claim: Claim) -> list[Slot]:
    slots = []
    for message in messages:
        kind = message.WhichOneof("kind")
        if kind == "tensor":
            slots.append(Slot(decode(message.tensor, claim), message.requires_grad))
        elif kind == "handle":
            slots.append(Slot(message.handle, message.requires_grad))
        else:
            slots.append(Slot(message.awaited))
    return slots
