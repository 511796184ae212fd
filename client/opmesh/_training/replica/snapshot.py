"""A copy of all of a replica's state that is cheap to copy: everything but its heavy tensors."""

from __future__ import annotations

import contextlib
import copy
import random
from typing import Any

import numpy as np
import torch
from torch import nn

from opmesh._training.replica.state_index import HOOKS, StateIndex, slots_of
from opmesh_runtime.engine.randomness import RandomStream
from opmesh_runtime.tensors.raw import value_bytes

#: A tensor above this size is heavy, as are all parameters and all optimizer state.
LIGHT_BYTES = 1 << 20
_TABLE_NAMES = [name for name in HOOKS if isinstance(vars(nn.Module())[name], dict)]


class StateSnapshot:
    """Containers, hooks, light tensors and random state, as they were when it was made."""

    def __init__(
        self, state_index: StateIndex, stream: RandomStream, computed: bool = True
    ) -> None:
        """Unless its tensors are `computed`, a lazy device has only recorded them."""
        self._stream, self._random = stream, stream.mark()
        self._containers = [(each, _contents(each)) for each in state_index.containers]
        self._others = [(each, state_of(each)) for each in state_index.others]
        self._modules = state_index.modules
        self._leaves = [tensor for tensor in state_index.tensors if tensor.is_leaf]
        self._learning = [tensor.requires_grad for tensor in self._leaves]
        self._hooks = [(table, dict(table)) for table in self._hook_tables() if table]
        #: False if there is state that no copy can be put back into, such as an iterator's.
        self.complete = not state_index.iterators
        light, self.heavy = _by_weight(state_index)
        self._copies = [(tensor, copy_of(tensor, computed)) for tensor in light]

    def restore(self) -> None:
        for table in self._hook_tables():
            if table:
                table.clear()
        for container, contents in (*self._containers, *self._hooks):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)
        for value, state in self._others:
            set_state(value, state)
        for tensor, old in self._copies:
            write_back(tensor, old)
        for tensor, learning in zip(self._leaves, self._learning, strict=True):
            if tensor.requires_grad != learning and tensor.is_leaf:
                tensor.requires_grad_(learning)
        self.rewind_randomness()

    def rewind_randomness(self) -> None:
        self._stream.rewind(self._random)

    def generators_have_moved(self) -> bool:
        """Whether one of Python's or NumPy's generators among the objects has been drawn from."""
        kinds = (random.Random, np.random.Generator, np.random.RandomState)
        drawn = ((state_of(each), old) for each, old in self._others if isinstance(each, kinds))
        return any(repr(now) != repr(old) for now, old in drawn)

    def _hook_tables(self) -> list[Any]:
        tables = [vars(module).get(name) for module in self._modules for name in _TABLE_NAMES]
        tables += [tensor._backward_hooks for tensor in self._leaves]
        return tables + [tensor._post_accumulate_grad_hooks for tensor in self._leaves]


def copy_of(tensor: torch.Tensor, computed: bool = True) -> torch.Tensor:
    """A copy on a lazy device would be part of the run's graph, which then changes with it."""
    return tensor.cpu().detach() if is_lazy(tensor) and computed else tensor.detach().clone()


def write_back(tensor: torch.Tensor, old: torch.Tensor) -> None:
    """It leaves the tensor's version as it is."""
    if (tensor.shape, tensor.dtype) != (old.shape, old.dtype) or tensor.is_sparse:
        tensor.data = old.to(tensor.device, copy=True)
    # An expanded one takes no write. On a lazy device, comparing would take a graph.
    elif is_lazy(tensor) or not torch.equal(tensor, old.to(tensor.device)):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(old.to(tensor.device))


def is_lazy(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "xla"


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _by_weight(state_index: StateIndex) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    stepped = {
        id(value)
        for optimizer in state_index.optimizers
        for state in optimizer.state.values()
        if isinstance(state, dict)
        for value in state.values()
    }
    light: list[torch.Tensor] = []
    heavy: list[torch.Tensor] = []
    for tensor in state_index.tensors:
        if hasattr(tensor, "_opmesh_hollow"):  # Its values are elsewhere.
            continue
        trained = isinstance(tensor, torch.nn.Parameter) or id(tensor) in stepped
        (heavy if trained or value_bytes(tensor) > LIGHT_BYTES else light).append(tensor)
    return light, heavy


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def state_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= LIGHT_BYTES and value.flags.writeable else None
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value.bit_generator.state)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    return {name: getattr(value, name) for name in slots_of(value) if hasattr(value, name)}


def set_state(value: Any, state: Any) -> None:
    if isinstance(value, np.ndarray):
        if state is not None and state.shape == value.shape:
            value[...] = state
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(state)
    else:
        for name, item in state.items():
            with contextlib.suppress(AttributeError):
                object.__setattr__(value, name, item)
