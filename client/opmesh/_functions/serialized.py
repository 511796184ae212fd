"""What a call sends: its function and its arguments.

A function is pickled once and sent to each engine once, until it changes. Arguments are pickled for
each call.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from opmesh._execution import modes
from opmesh._execution.body import current_body
from opmesh._execution.captures import CaptureGuard
from opmesh._serialization.pickling import CurrentUnpickler, Detach, PayloadPickler, ask, pack_atoms
from opmesh._session import generators
from opmesh._session.executor import Executor
from opmesh._session.lane import WaitLimit
from opmesh._session.peer import Handle, Mark, Peer, PeerDevice, Use
from opmesh._tensor import remote, scope
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.tensors import codec
from opmesh_runtime.tensors.codec import Payload, Slot, encode_slots
from opmesh_runtime.transport.link import TransferScope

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
        self,
        function: Callable[..., Any],
        name: str,
        reused: bool = True,
        users_code: bool = False,
        detach: Detach | None = None,
    ) -> None:
        #: Whether it is or runs the user's code, and so needs its caller's modes and settings.
        self.users_code = users_code
        # This comes first, so that it misses no change.
        self._guard = CaptureGuard(function) if reused else None
        pickler = _FunctionPickler(self.read_only)
        if self._guard is not None:
            pickler.namespaces = self._guard.namespaces()
        what = f"The function {name}"
        data = (
            pickler.pack_apart(function, what, detach) if detach else pickler.pack(function, what)
        )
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
        if peer.unused:
            peer.note_use()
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


class CallArguments:
    """The pickled arguments of one call, and the handles among them.

    The caller's thread makes it, binds it and sends it. It does not change after that. A call with
    no tensor or handle keeps the defaults below, since each container that a call in flight holds
    brings Python's next full collection nearer.
    """

    #: The tensors that require grad, in the order in which the device numbers them.
    leaves: Sequence[torch.Tensor] = ()
    differentiable = grad_enabled = False
    #: As for a `PayloadPickler`.
    cut_off = ""
    #: See `worker_pb2.Call`.
    seed = 0
    #: The remote tensors, by the number of their slot.
    tensors: Mapping[int, remote.RemoteTensor] = MappingProxyType({})
    # `bind` fills in the rest.
    uses: Sequence[tuple[Handle, Use]] = ()
    #: The calls whose results it takes, by the key under which each is to be delivered.
    awaited: Mapping[int, Any] = MappingProxyType({})
    wait_limit: WaitLimit | None = None
    _items: Sequence[Any] = ()
    _captures: Sequence[Slot] = ()
    _slots: Sequence[Slot] = ()

    def __init__(
        self,
        serialized: SerializedFunction,
        args: Any,
        kwargs: dict[str, Any],
        device: PeerDevice | None,
    ) -> None:
        self._serialized, self._modes = serialized, modes.present(serialized.users_code)
        captures = serialized.values or serialized.captures
        if not captures and (atoms := pack_atoms((args, kwargs), (*args, *kwargs.values()))):
            self._pickle, self.device = atoms, device or scope.scope_or_home()
            return
        pickler = PayloadPickler(for_a_call=True)
        pickler.defers_hook_errors = serialized.users_code
        self._pickle = pickler.pack((args, kwargs), f"An argument of {serialized.name}")
        self.device = device or _choose_device(pickler)
        if not (pickler.items or captures):
            return
        self._items = pickler.items
        self._opened = {id(h) for h in pickler.references if h.device is self.device}
        everything = (*serialized.values, *serialized.captures, *pickler.items)
        self.leaves = [t for t in everything if isinstance(t, torch.Tensor) and t.requires_grad]
        self.differentiable = self._modes.grad_enabled and bool(self.leaves)
        self.grad_enabled = self._modes.grad_enabled
        self.cut_off = pickler.cut_off or serialized.cut_off
        self.tensors = {
            index: item
            for index, item in enumerate(everything)
            if isinstance(item, remote.RemoteTensor) and not item.is_inference()
        }

    def bind(self, executor: Executor) -> list[Mark]:
        """Fixes what the call is given, and returns the work that must be done before it."""
        if not (self._items or self._serialized.captures):
            return []
        uses: list[tuple[Handle, Use]] = []
        awaited: dict[int, Any] = {}
        self.uses, self.awaited = uses, awaited
        slot = functools.partial(self._slot, executor, uses, awaited)
        self._captures = list(map(slot, self._serialized.captures))
        self._slots = list(map(slot, self._items))
        return [mark for handle, use in uses for mark in handle.waits(use)]

    def nbytes(self) -> int:
        if not self._slots:
            return len(self._pickle)
        values = (slot.content for slot in self._slots if isinstance(slot.content, torch.Tensor))
        return len(self._pickle) + sum(value.nbytes for value in values if not value.is_sparse)

    def send(self, add: Callable[[worker_pb2.Item], object]) -> None:
        """Gives `add` the call's item, under the peer's lock, once the peer has the function."""
        peer, serialized, body = self.device.peer, self._serialized, current_body.get()
        item = worker_pb2.Item()
        call = item.call  # Filled in place, since a message that is given to another is copied.
        call.function, call.copy, call.name = serialized.digest, serialized.copy, serialized.name
        call.device = self.device.name
        peer.client.note_view(call)
        call.era = peer.client.context.eras.state.current if body is None else body.era
        self._modes.fill(call)
        if self.seed:
            call.seed = self.seed
        if serialized.compiles:
            call.compiles = True
        with TransferScope(peer.link) as ship:
            if self._captures:
                call.captures.extend(encode_slots(self._captures, codec.Encoder(ship)))
            Payload(self._pickle, self._slots).encode_into(call.arguments, ship)
            while True:
                prepared = serialized.prepare(peer, ship)
                with peer.lock:
                    if serialized.define(peer, prepared):
                        add(item)
                        return

    def _slot(
        self, executor: Executor, uses: list[tuple[Handle, Use]], awaited: dict[int, Any], item: Any
    ) -> Slot:
        if hasattr(item, "_opmesh_bind"):
            self.wait_limit = self.wait_limit or executor._limit_here()
            item = item._opmesh_bind(self.wait_limit)
        if not isinstance(item, torch.Tensor | Handle):
            key = self.device.peer.new_id()
            awaited[key] = item
            return Slot(key)
        requires_grad = isinstance(item, torch.Tensor) and item.requires_grad
        handle = remote.find_handle(item)
        if handle is None:
            return Slot(item, requires_grad)  # type: ignore[arg-type]
        handle.device.peer.check()
        given_whole = id(handle) in self._opened or not handle.storage.shared
        home = handle.device is self.device and given_whole
        uses.append((handle, Use.WRITE if home else Use.LEND))
        return Slot(handle.describe(), requires_grad)


def _choose_device(pickler: PayloadPickler) -> PeerDevice:
    if pickler.references:
        return pickler.references[0].device
    may_follow = pickler.items and not pickler.packed
    if may_follow and scope.current_scope() is None and current_body.get() is None:
        for item in pickler.items:
            if type(item) is remote.RemoteTensor:
                return item._handle.device
        for item in pickler.items:
            if hasattr(item, "settled"):  # The call of a future. Its result lives there.
                return item.device  # type: ignore[no-any-return]
    return scope.scope_or_home()
