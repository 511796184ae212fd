"""What `self` is for a Trainer's methods on a replica: a Trainer with only what its loss uses.

Its data sets, callbacks and accelerator stay in the client, and so do the methods that have nothing
to do with a step, along with whatever those have captured.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import convert_to_fp32
from torch import nn

from opmesh._execution.body import present_body
from opmesh._training.strategies.strategy import Strategy
from opmesh._transformers.comparing import is_data, is_small
from opmesh._transformers.inventory import Inventory
from opmesh._transformers.users_code import captured_by, is_users, names_in
from opmesh_runtime.compat.transformers import UNWRAPPED_FORWARD

_STEPS = ("training_step", "prediction_step")
# A replica has its own of these, or gets them with each run.
_REPLACED = frozenset({"accelerator", "log", "args", "state", "optimizer"})
# These never go to a replica. Most are also the names of other things, as in `model.train()`.
_NEVER_SENT = frozenset(
    {"callback_handler", "lr_scheduler", "train", "evaluate", "predict", "__init__"}
)
#: The attribute of a Trainer in the client that has its stand-in, while that is being pickled.
STAND_IN = "_opmesh_stand_in"
#: The attribute of a stand-in that has the names of those that it lacks.
WITHHELD = "_opmesh_withheld"


class StandIn:
    """Finds what a Trainer's steps may use, by the names in their code."""

    def __init__(self, trainer: Any, boundary: type) -> None:
        """The steps of `boundary` and its subclasses run in the client, and those above it not."""
        self._trainer, self._classes = trainer, type(trainer).__mro__
        self._names: set[str] = set(_STEPS)
        self._functions: dict[FunctionType, None] = {}
        for cls in self._classes[self._classes.index(boundary) + 1 :]:
            for name in _STEPS:
                self._read(vars(cls).get(name))
        self._own_functions = list(filter(is_users, self._functions))
        #: More objects for the replicas, by the name of the attribute that has each there.
        self.extras: dict[str, Any] = {}
        #: The attributes that the loss has changed. They go with each run, however they grow.
        self.changed: set[str] = set()

    def roots(self) -> list[Any]:
        """All that is replicated, for an `Inventory`."""
        members = (vars(cls).items() for cls in self._classes if is_users(cls))
        constants = [value for each in members for name, value in each if name in self._names]
        replicated = self._replicated()
        return [*replicated, *replicated.values(), *self._own_functions, *constants]

    def values(self) -> dict[str, Any]:
        """The attributes that go with each run, so that they may change at no cost."""
        trainer = self._trainer
        args, state = copy.copy(trainer.args), copy.copy(trainer.state)
        args.distributed_state = args.hub_token = None
        state.stateful_callbacks = {}
        if "log_history" not in self._names:
            state.log_history = []
        used = {name: value for name, value in self._used() if self._is_small(name, value)}
        return used | {"args": args, "state": state}

    @contextlib.contextmanager
    def packed(self, inventory: Inventory) -> Iterator[Any]:
        """Gives the stand-in. In this scope, any reference to the Trainer is pickled as that."""
        kind = self._slim_class()
        stand_in: Any = object.__new__(kind)
        vars(stand_in).update(self._replicated())
        vars(stand_in)[WITHHELD] = frozenset(vars(self._trainer))
        with contextlib.ExitStack() as undo:
            vars(self._trainer)[STAND_IN] = stand_in
            undo.callback(vars(self._trainer).pop, STAND_IN)
            for holder in inventory.holders:
                if isinstance(holder, nn.Module) and UNWRAPPED_FORWARD in (own := vars(holder)):
                    undo.callback(own.update, forward=own["forward"])
                    own["forward"] = _MixedPrecision(own[UNWRAPPED_FORWARD])
            yield stand_in

    def _used(self) -> list[tuple[str, Any]]:
        wanted = self._names - _REPLACED
        named = (pair for pair in vars(self._trainer).items() if pair[0] in wanted)
        return [(name, value) for name, value in named if not isinstance(value, Strategy)]

    def _is_small(self, name: str, value: Any) -> bool:
        if name in self.changed:
            return is_data(value, objects=True, most=math.inf)
        return name not in ("train_dataset", "eval_dataset") and is_small(value)

    def _replicated(self) -> dict[str, Any]:
        used = {name: value for name, value in self._used() if not self._is_small(name, value)}
        optimizer = self._trainer.optimizer if self._trainer.is_in_train else None
        return used | {"model": self._trainer.model, "optimizer": bare(optimizer)} | self.extras

    def _read(self, member: Any) -> None:
        for function in _functions_in(member):
            if function in self._functions:
                continue
            self._functions[function] = None
            for name in sorted(set(names_in(function.__code__)) - self._names - _NEVER_SENT):
                self._names.add(name)
                for owner in (self._trainer, *self._classes) if name not in _REPLACED else ():
                    self._read(vars(owner).get(name))
            # A helper may be handed `self`, and a decorator hides the method that it wraps.
            for value in captured_by(function):
                if isinstance(value, FunctionType) and is_users(value):
                    self._read(value)

    def _slim_class(self) -> type:
        """The Trainer's class. Those of the user's own are copies that lack the unused methods."""
        own = list(filter(is_users, self._classes))
        by_name = any(value is cls for f in self._functions for value in _named(f) for cls in own)
        used = self._names - _REPLACED - {*_STEPS}
        copies: dict[type, type] = {}
        for cls in () if by_name else reversed(own):
            cell = CellType()
            members = {
                name: _with_class(member, cell)
                for name, member in vars(cls).items()
                if name in ("__module__", "__getattr__")
                or (name in used and not name.startswith("__"))
                or (name in _STEPS and member in self._functions)
            }
            if any(_hides_super(member) for member in members.values()):
                return self._classes[0]
            bases = tuple(copies.get(base, base) for base in cls.__bases__)
            copies[cls] = cell.cell_contents = type(cls)(cls.__name__, bases, members)
        return copies.get(self._classes[0], self._classes[0])


class _MixedPrecision:
    """Accelerate's wrapper of `forward` cannot be pickled, and is for the client's device."""

    def __init__(self, forward: Any) -> None:
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(present_body().device.torch_device.type, torch.bfloat16):
            outputs = self.__wrapped__(*args, **kwargs)
        return convert_to_fp32(outputs)


def bare(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _functions_in(member: Any) -> Iterator[FunctionType]:
    if isinstance(member, FunctionType):
        yield member
        yield from _functions_in(vars(member).get("__wrapped__"))
    elif isinstance(member, property):
        yield from _functions_in(member.fget)
        yield from _functions_in(member.fset)
    elif isinstance(member, functools.cached_property | functools.partial):
        yield from _functions_in(member.func)
    elif isinstance(member, staticmethod | classmethod | MethodType):
        yield from _functions_in(member.__func__)


def _named(function: FunctionType) -> Iterator[Any]:
    """What it has captured, but for the class that a bare `super()` goes by."""
    return captured_by(_with_class(function, CellType()))


def _with_class(member: Any, cell: CellType) -> Any:
    """A method whose `super()` goes on from the class in that cell."""
    if not (isinstance(member, FunctionType) and "__class__" in member.__code__.co_freevars):
        return member
    pairs = zip(member.__code__.co_freevars, member.__closure__ or (), strict=True)
    closure = tuple(cell if name == "__class__" else old for name, old in pairs)
    made = FunctionType(member.__code__, member.__globals__, None, member.__defaults__, closure)
    made.__kwdefaults__, made.__module__ = member.__kwdefaults__, member.__module__
    return made


def _hides_super(member: Any) -> bool:
    """Whether it has a `super()` that `_with_class` cannot reach, as under a decorator."""
    inner = [each for each in _functions_in(member) if each is not member]
    if isinstance(member, FunctionType):
        inner += [each for each in captured_by(member) if isinstance(each, FunctionType)]
    return any("__class__" in each.__code__.co_freevars for each in inner)
