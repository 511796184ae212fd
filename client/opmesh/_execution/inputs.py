"""Gives a body its function and arguments: plain where they are at home, and handles elsewhere."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opmesh._execution.body import BodyContext
from opmesh._execution.captures import CaptureGuard
from opmesh._serialization import hooks, reducers
from opmesh._serialization.pickling import PayloadUnpickler, is_plain
from opmesh._session.peer import Handle
from opmesh._tensor import moves, remote
from opmesh_protos.v1 import common_pb2, tensor_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import NotFoundError, UnimplementedError
from opmesh_runtime.compat.pickling import make_function
from opmesh_runtime.compat.tensor import lazy_clone, version
from opmesh_runtime.engine.failures import Skipped, memory_key
from opmesh_runtime.engine.invocation import Invocation
from opmesh_runtime.tensors.codec import Payload, Slot
from opmesh_runtime.tensors.meta import Meta

_COPIES_KEPT = 4
_COMPILED_KEPT = 16


class _LoadedFunction(NamedTuple):
    """An unpickled function. One call at a time has it."""

    function: Callable[..., Any]
    leaves: Sequence[torch.Tensor]
    #: Tells whether a call has changed it. None if it is not to be used again.
    guard: CaptureGuard | None

    def make_ready(self) -> bool:
        if self.guard is None or not self.guard.unchanged():
            return False
        self.guard.restore_classes()
        return True


class Inputs:
    """The function and the arguments of one call. The thread that runs the call owns it."""

    def __init__(self, call: Invocation, body: BodyContext) -> None:
        self.call, self.body = call, body
        #: The tensors that require grad, in the order of their slots.
        self.leaves: list[torch.Tensor] = []
        #: For each of those that stands for a handle, the gradient that it came with.
        self.gradients: dict[int, torch.Tensor | None] = {}
        #: The locks of the objects that it was given by reference, by id.
        self.object_locks: dict[int, threading.Lock] = {}
        # The tensors that stand for handles: by the number of their slot among all the call's,
        # each with its version and its handle.
        self._remote: dict[int, tuple[torch.Tensor, int, tensor_pb2.Handle]] = {}
        #: The storage ids of the memory that arrived as plain tensors. Each keeps its key taken.
        self.storages: dict[int, tuple[int, torch.Tensor]] = {}
        #: The hooks of its leaves that are the caller's.
        self.hooks: list[tuple[Any, list[int]]] = []
        # The tensors that require grad in the results of futures, by the keys of their deliveries.
        self._awaited: dict[int, list[torch.Tensor]] = {}
        self._copy: _LoadedFunction | None = None
        self._lazy = True
        self._function_pool: reducers.FunctionPool | None = None

    def function(self) -> Callable[..., Any]:
        call = self.call
        # Even CPUs do not share a copy: replicas that train one module at once can crash PyTorch.
        copy: _LoadedFunction | None = None
        if call.call.compiles:
            last = self.body.client.compiled.pop((call.device.name, call.call.name), None)
            number, copy, self._function_pool = last or (0, None, reducers.FunctionPool())
            copy = copy if number == call.call.copy else None
        elif copies := call.function.loaded.get(call.device):
            copy = copies.pop(call.call.copy, None)
        if copy is not None and copy.make_ready():
            self.leaves = list(copy.leaves)
        else:
            # Some kernels end a lazy clone by only reading it, which passes for a change.
            self._lazy = copy is None
            copy = self._new_copy()
        self._copy = copy
        return copy.function

    def fresh_function(self) -> Callable[..., Any]:
        assert self._copy is not None
        if self._copy.guard is not None and self._copy.guard.constant:
            return self._copy.function
        return Inputs(self.call, self.body)._load(own_generators=True)

    def unchanged_function(self) -> Callable[..., Any]:
        assert self._copy is not None
        if not self._copy.make_ready():
            other = Inputs(self.call, self.body)
            other._function_pool = self._function_pool
            self._copy = other._new_copy()
        return self._copy.function

    def give_back(self) -> None:
        """Leaves the function for the next call, once this one has finished with it."""
        call = self.call
        if self._function_pool is not None:
            kept = self.body.client.compiled
            kept[call.device.name, call.call.name] = call.call.copy, self._copy, self._function_pool
            for key in list(kept)[: -_COMPILED_KEPT * len(call.context.engine.devices)]:
                kept.pop(key, None)
        elif self._copy is not None and self._is_kept():
            with call.function.lock:
                copies = call.function.loaded.setdefault(call.device, {})
                copies[call.call.copy] = self._copy
                if len(copies) > _COPIES_KEPT:
                    copies.pop(min(copies.copy(), default=0), None)

    def _new_copy(self) -> _LoadedFunction:
        function = self._load()
        guard = CaptureGuard(function, received=True) if self._is_kept() else None
        return _LoadedFunction(function, tuple(self.leaves), guard)

    def _is_kept(self) -> bool:
        """What holds handles is unpickled for each call, so that it holds them no longer."""
        return bool(self.call.call.copy) and not self.call.captures

    def _load(self, own_generators: bool = False) -> Callable[..., Any]:
        known, captures = self.call.function, self.call.captures
        with known.lock:
            own = [
                Slot(_private(slot.content, self._lazy), slot.requires_grad)
                for slot in known.payload.slots
            ]
        order = [*range(len(own)), *reversed(range(len(own), len(own) + len(captures)))]
        unpickler = _InputUnpickler(
            self, known.payload.pickle, own + captures[::-1], False, own_generators
        )
        unpickler.function_pool = self._function_pool
        return self._unpack(unpickler, order, 0)  # type: ignore[no-any-return]

    def arguments(self) -> Any:
        data, slots = self.call.arguments
        if is_plain(data):
            return pickle.loads(data)
        before = len(self.call.function.payload.slots) + len(self.call.captures)
        return self._unpack(_InputUnpickler(self, data, slots, True), range(len(slots)), before)

    def finish_loading(self) -> None:
        """The caller joins those of futures to its graph in the same order."""
        for key in sorted(self._awaited):
            self.leaves += self._awaited[key]
        if self.leaves:
            self.hooks = hooks.callers(self.leaves)

    def changes(self) -> tuple[dict[int, torch.Tensor | None], list[int]]:
        """What the caller's autograd must hear of: new gradients, and the slots that were written.

        A body that calls `backward` or `zero_grad` sets `.grad` on its caller's tensors too.
        """
        if not self._remote:
            return {}, []
        self._keep_new_data()
        leaves = self.leaves
        return (
            {i: leaves[i].grad for i, old in self.gradients.items() if leaves[i].grad is not old},
            [slot for slot, (t, was, _) in self._remote.items() if version(t) != was],
        )

    def _keep_new_data(self) -> None:
        """Makes `x.data = ...` in the body last, as a write in place does."""
        table = self.call.context.table.tensors
        for tensor, _, message in self._remote.values():
            old = table.get(message.id) if self.at_home(message) else None
            if old is None or isinstance(tensor, remote.RemoteTensor) or old.is_sparse:
                continue
            if memory_key(tensor) == memory_key(old) and Meta.of(tensor) is Meta.of(old):
                continue
            if (tensor.shape, tensor.dtype) != (old.shape, old.dtype):
                raise UnimplementedError(
                    f"{self.call.call.name} changed the shape or dtype of a tensor that it was "
                    "given, which its caller's cannot follow. Return a new tensor instead."
                )
            old.copy_(self.call.device.adopt(tensor.detach().clone()))

    def at_home(self, message: tensor_pb2.Handle) -> bool:
        own = self.call.context.engine.endpoint.incarnation
        return message.device == self.call.device.name and message.owner.incarnation == own

    def _unpack(self, unpickler: _InputUnpickler, order: Sequence[int], before: int) -> Any:
        value, slots = unpickler.unpack(), unpickler.slots
        for number, index in enumerate(order, before):
            tensor, content = unpickler.tensors.get(index), slots[index].content
            if index in unpickler.copied:
                continue
            if tensor is not None and isinstance(content, tensor_pb2.Handle):
                self._remote[number] = (tensor, version(tensor), content)
            if slots[index].requires_grad:
                leaf = unpickler.tensors[index]
                if isinstance(content, tensor_pb2.Handle):
                    self.gradients[len(self.leaves)] = leaf.grad
                self.leaves.append(leaf)
        return value

    def result_of(self, key: int, open_references: bool) -> Any:
        content = self.call.awaited[key].result()
        if isinstance(content, common_pb2.Error):
            if content.failure:
                raise Skipped(self.call.context.failures.record(content, 0))
            raise error_codec.from_proto(content)
        assert isinstance(content, Payload)
        unpickler = _InputUnpickler(self, content.pickle, content.slots, open_references)
        value = unpickler.unpack()[0]
        with_history = [index for index, slot in enumerate(content.slots) if slot.requires_grad]
        self._awaited[key] = [unpickler.tensors[index] for index in with_history]
        return value


def _private(tensor: Any, lazy: bool) -> Any:
    """A `lazy` copy costs nothing until it is written."""
    return lazy_clone(tensor) if lazy and not tensor.is_sparse else tensor.clone()


class _InputUnpickler(PayloadUnpickler):
    """The unpickler of a call's function and arguments."""

    def __init__(
        self,
        inputs: Inputs,
        data: Any,
        slots: Sequence[Slot],
        open_references: bool,
        own_generators: bool = False,
    ) -> None:
        super().__init__(data, [slot.content for slot in slots])
        self._inputs, self.slots, self._open_references = inputs, slots, open_references
        self._own_generators = own_generators
        self.function_pool: reducers.FunctionPool | None = None
        #: The slots whose handles arrive as copies.
        self.copied: set[int] = set()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if self.function_pool and found is make_function:
            return self.function_pool.maker(found)
        return found

    def read_only(self, index: int, *rest: Any) -> torch.Tensor:
        self.copied.add(index % len(self.contents))
        return super().read_only(index, *rest)

    def stream(self, name: int, state: bytes) -> Any:
        body = self._inputs.body
        return body.client.generators.find(body.home, name, state, self._own_generators)

    def handle(self, index: int) -> Handle:
        return self._inputs.body.borrow(self.contents[index])

    def awaited(self, index: int) -> Any:
        return self._inputs.result_of(self.contents[index], self._open_references)

    def reference(self, index: int, rebuild: Callable[[Handle], Any], *classes: type) -> Any:
        inputs, message = self._inputs, self.contents[index]
        if not (self._open_references and inputs.at_home(message)):
            return rebuild(self.handle(index))
        resident = inputs.call.context.table.objects.get(message.id)
        if resident is None:
            raise NotFoundError(f"The object of a Ref is no longer on {message.device}.")
        inputs.object_locks[message.id] = resident.lock
        return resident.value

    def make_tensor(self, index: int, rebuild: Any) -> torch.Tensor:
        tensor = self._tensor_in(index, rebuild)
        copied = self.copied and index % len(self.contents) in self.copied
        return moves.copy_value(tensor, None) if copied else tensor

    def _tensor_in(self, index: int, rebuild: Any) -> torch.Tensor:
        inputs, content = self._inputs, self.contents[index]
        if isinstance(content, torch.Tensor):
            return inputs.call.device.adopt(content.detach())
        if rebuild is not None or not inputs.at_home(content):
            return (rebuild or remote.wrap)(self.handle(index))
        tensor = inputs.call.device.adopt(inputs.call.context.read(content.id, inputs.call.lane))
        inputs.storages[memory_key(tensor)] = (content.storage, tensor)
        # The body may change its shape or its flags, which the handle must not follow.
        return tensor.detach()

    def needs_grad(self, index: int) -> bool:
        return self.slots[index].requires_grad
