"""Pickles a function once, sends it to each engine once, and notices when it has changed."""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from opmesh._execution.captures import CaptureGuard
from opmesh._serialization.pickling import CurrentUnpickler, PayloadPickler, ask
from opmesh._session import generators
from opmesh._session.peer import Peer
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.tensors import codec
from opmesh_runtime.tensors.codec import Payload, Slot

# What one engine keeps for one link. The function called last stays, whatever its size.
_MAX_FUNCTIONS = 1024
_MAX_BYTES = 256 << 20
# How many it keeps under one name that the program no longer holds, such as older versions.
_MAX_UNUSED = 4

_copies = itertools.count(1)
#: The latest serialized function with each digest.
_in_use: weakref.WeakValueDictionary[bytes, SerializedFunction] = weakref.WeakValueDictionary()


class _FunctionPickler(PayloadPickler):
    """Keeps plain tensors with the function, and numbers what each call supplies from -1 down."""

    def __init__(self, read_only: bool) -> None:
        super().__init__(for_a_call=True)
        self.defers_hook_errors, self.read_only = True, read_only

    def _begin(self) -> None:
        super()._begin()
        self.captures: list[Any] = []

    def slot(self, item: Any) -> int:
        if type(item) in (torch.Tensor, torch.nn.Parameter):
            return super().slot(item)
        self.captures.append(item)
        return -len(self.captures)

    def reducer_override(self, obj: Any) -> Any:
        if generators.is_host_generator(obj):
            return ask, (CurrentUnpickler, "stream", *generators.describe_captured(obj))
        return super().reducer_override(obj)


class SerializedFunction:
    """The immutable pickle of a function, as the function was when this was made."""

    #: As for a `PayloadPickler`.
    read_only = False

    def __init__(
        self, function: Callable[..., Any], name: str, reused: bool = True, users_code: bool = False
    ) -> None:
        #: Whether it is or runs the user's code, and so needs its caller's modes and settings.
        self.users_code = users_code
        # This comes first, so that it misses no change.
        self._guard = CaptureGuard(function) if reused else None
        pickler = _FunctionPickler(self.read_only)
        if self._guard is not None:
            pickler.namespaces = self._guard.namespaces()
        data = pickler.pack(function, f"The function {name}")
        #: Equal functions share their bytes on an engine, but not what is unpickled from them.
        self.copy = next(_copies) if reused and not pickler.varies else 0
        self.name = name
        #: The plain tensors that it captured, which go with it.
        self.values: list[torch.Tensor] = pickler.items
        #: The handles and futures that it captured, which go with each call.
        self.captures = pickler.captures
        self.stateful = pickler.stateful
        self.cut_off, self.compiles = pickler.cut_off, pickler.compiles
        self._payload = Payload(data, [Slot(value, value.requires_grad) for value in self.values])
        digest = hashlib.blake2b(data, digest_size=20)

        def absorb(memory: memoryview) -> int:
            digest.update(memory)
            return 1

        self._size = len(data)
        for value in self.values:
            digest.update(codec.Encoder(absorb).tensor(value).SerializeToString())
            self._size += 0 if value.is_sparse else value.nbytes
        self.digest = digest.digest()
        _in_use[self.digest] = self

    def is_current(self) -> bool:
        """False once the function, or anything that it has captured, has changed."""
        return self._guard is not None and self._guard.unchanged()

    def prepare(self, peer: Peer, ship: codec.Ship | None) -> worker_pb2.Function | None:
        """Sends large parts ahead, unless the peer has the function. Call it outside the lock."""
        if self.digest in peer.functions:
            return None
        return worker_pb2.Function(digest=self.digest, parcel=self._payload.encode(ship))

    def define(self, peer: Peer, prepared: worker_pb2.Function | None) -> bool:
        """The caller holds the lock until it has queued its call. False means prepare again."""
        known = peer.functions
        if prepared is None:
            if self.digest in known:
                known.move_to_end(self.digest)
            return self.digest in known
        known.pop(self.digest, None)
        unused = [d for d, (name, _) in known.items() if name == self.name and d not in _in_use]
        for digest in unused[:-_MAX_UNUSED]:
            del known[digest]
            prepared.forget.append(digest)
        size = sum(nbytes for _, nbytes in known.values()) + self._size
        while known and (len(known) >= _MAX_FUNCTIONS or size > _MAX_BYTES):
            digest, (_, freed) = known.popitem(last=False)
            prepared.forget.append(digest)
            size -= freed
        peer.link.send(worker_pb2.Item(function=prepared))
        known[self.digest] = self.name, self._size
        return True


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", None) or type(function).__name__)
