"""Pickles a value with its tensors and handles taken out, and puts them back at the other end."""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch.amp.grad_scaler import GradScaler

from opmesh._calls import optimizers, parametrized, whereabouts
from opmesh._core import amp, classes
from opmesh._core.handle import Handle
from opmesh._tensor import remote
from opmesh_runtime.errors import InvalidArgumentError

_PLAIN = (torch.Tensor, torch.nn.Parameter, remote.RemoteTensor)
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RecursionError)
_NO_FILE = "<dynamic-code>"


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value. What it takes out is in `items`: tensors, handles and futures.

    A class takes part by defining `_opmesh_reduce(packer)`, which works like `__reduce__`.
    """

    def __init__(self, for_a_call: bool = False, file: Any = None) -> None:
        #: Whether its items go into a call, which can wait for futures and bind callbacks.
        self.for_a_call = for_a_call
        self._file = io.BytesIO() if file is None else file
        super().__init__(self._file, protocol=pickle.HIGHEST_PROTOCOL)
        self.items: list[Any] = []
        #: The handles of the references met, whose objects the receiver is to get.
        self.references: list[Handle] = []
        #: The modules and optimizers met, and the handles of replicated objects.
        self.stateful: list[Any] = []
        #: Whether one of those objects is or holds a module.
        self.learns = False
        #: Whether it has met a packed tensor, whose components do not decide where a call runs.
        self.packed = False
        #: Whether what the pickle gives depends on when and where it is loaded.
        self.varies = False

    def pack(self, value: Any, what: str) -> bytes:
        try:
            self.dump(value)
        except _UNPICKLABLE as error:
            raise InvalidArgumentError(
                f"{what} cannot be sent, because {_culprit(value)} cannot be pickled: "
                f"{error}. Make that part where it is needed, inside the function or with "
                "om.create."
            ) from error
        finally:
            self.clear_memo()
        return self._file.getvalue()

    def slot(self, item: Any) -> int:
        self.items.append(item)
        return len(self.items) - 1

    def handle(self, item: Any) -> Any:
        """A reduction that gives the item's handle, even on the handle's own device."""
        return ask, (Here, "handle", self.slot(item))

    def tensor(self, tensor: torch.Tensor, rebuild: Any = None) -> Any:
        """`rebuild` makes the wrapper from a handle. Without it, one at home is a plain tensor."""
        leaf = tensor.is_leaf
        grad = tensor.grad if leaf else None
        extras = remote.attributes(tensor) or None
        flags = (tensor.requires_grad and leaf, remote.is_parameter(tensor))
        return ask, (Here, "tensor", self.slot(tensor), *flags, grad, rebuild), extras, *_SET

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _PLAIN:
            return self.tensor(obj)
        if kind is Handle:
            return self.handle(obj)
        if kind is CodeType:
            # cloudpickle drops the file's name, and a worker's traceback would not say where.
            make, parts = self.dispatch_table[CodeType](obj)
            return make, tuple(obj.co_filename if _is_no_file(p) else p for p in parts)
        if kind is torch.Generator and obj.device.type == "cpu":
            return _generator, (obj.get_state().numpy().tobytes(),)
        if kind is FunctionType or isinstance(obj, type):
            if classes.travels_by_value(obj.__module__):
                self.by_value(obj)
        elif kind is ModuleType:
            if classes.travels_by_value(obj.__name__):
                self.by_value(obj)
        elif isinstance(obj, ModuleType) and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)  # Such as `torch.backends.cudnn`.
        elif isinstance(obj, torch.optim.Optimizer):
            self.stateful.append(obj)
            if optimizers.is_ordinary(obj):
                return optimizers.reduce(obj)
        elif isinstance(obj, torch.nn.Module):
            self.stateful.append(obj)
            if parametrized.is_parametrized(obj):
                return parametrized.reduce(obj)
        elif isinstance(obj, GradScaler) and amp.is_disabled_here(obj):
            return _new, (kind,), obj.__getstate__(), None, None, amp.set_scaler_state
        elif (reduce := getattr(kind, "_opmesh_reduce", None)) is not None:
            if hasattr(kind, "_opmesh_replicated"):
                self.stateful.append(obj)
            return reduce(obj, self)
        return super().reducer_override(obj)

    def by_value(self, code: Any) -> None:
        """Told of each function, class and module of the user's own."""
        if isinstance(code, type):
            classes.note_sent(code)


class _Witness(Packer):
    """Pickles again what has failed, to see at which object."""

    last: Any = None

    def reducer_override(self, obj: Any) -> Any:
        if hasattr(type(obj), "_opmesh_reduce"):
            return tuple, ()
        self.last = obj
        return super().reducer_override(obj)


def _culprit(value: Any) -> str:
    witness = _Witness()
    with contextlib.suppress(Exception):
        try:
            witness.dump(value)
        except _UNPICKLABLE:
            if path := whereabouts.path_to(witness.last, value):
                return f"`{path}`"
    return "part of it"


def _is_no_file(part: object) -> bool:
    return isinstance(part, str) and part == _NO_FILE


def is_plain(data: bytes | memoryview) -> bool:
    """True only if the pickle names no class or function, and so needs no `Unpacker`."""
    return type(data) is bytes and len(data) < 256 and pickle.STACK_GLOBAL not in data


class Here:
    """Unpickles as the `Unpacker` that is at work."""


def ask(unpacker: Unpacker, method: str, *args: Any) -> Any:
    """In a reduction, has the unpacker at the other end make the value."""
    return getattr(unpacker, method)(*args)


def _new(cls: Any) -> Any:
    return cls.__new__(cls)


def _generator(state: bytes) -> torch.Generator:
    """As a tensor, the state would arrive on a body's accelerator, where it is of no use."""
    return torch.Generator().set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _set_attributes(tensor: torch.Tensor, extras: dict[str, Any]) -> None:
    vars(tensor).update(extras)


_SET = (None, None, _set_attributes)


class Unpacker(classes.ClassKeepingUnpickler):
    """`contents` has an entry for each slot: a tensor or a handle."""

    def __init__(self, data: bytes | memoryview, contents: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.contents = contents
        #: The tensors that it has made, by slot.
        self.tensors: dict[int, torch.Tensor] = {}

    def unpack(self) -> Any:
        try:
            return self.load()
        finally:
            self.memo.clear()  # It holds this unpacker, and so would keep the value in a cycle.

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == "Here":
            return self
        return super().find_class(module, name)

    def handle(self, index: int) -> Any:
        return self.contents[index]

    def awaited(self, index: int) -> Any:
        """The result of a future. Only a call's inputs hold those."""
        raise NotImplementedError

    def reference(self, index: int, rebuild: Callable[[Handle], Any]) -> Any:
        return rebuild(self.contents[index])

    def tensor(
        self, index: int, leaf: bool, parameter: bool, grad: torch.Tensor | None, rebuild: Any
    ) -> torch.Tensor:
        tensor = self.make_tensor(index, rebuild)
        if tensor.is_leaf:
            tensor = remote.dress(tensor, leaf or self.needs_grad(index), parameter, {})
        if grad is not None and tensor.is_leaf:
            tensor.grad = grad
        self.tensors[index % len(self.contents)] = tensor
        return tensor

    def make_tensor(self, index: int, rebuild: Any) -> torch.Tensor:
        content = self.contents[index]
        if isinstance(content, Handle):
            return (rebuild or remote.wrap)(content)
        return content  # type: ignore[no-any-return]

    def needs_grad(self, index: int) -> bool:
        return False
