"""Takes a tensor's hooks along, which PyTorch's own pickles leave out."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from opmesh._tensor import moves, remote
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.compat.tensor import HOOK_TABLES, backward_hooks, hook_tables

#: A tensor's tables of hooks, by attribute.
Hooks = dict[str, Any]

_MODULE_TABLES = frozenset(
    name for name, table in vars(torch.nn.Module()).items() if "hook" in name and table is not None
)


def of(leaf: torch.Tensor) -> Hooks:
    """The tables themselves, so that a handle that travels with them still removes its hook."""
    if hook_tables(leaf) == (None, None):
        return {}
    tables = {name: getattr(leaf, name) or {} for name in HOOK_TABLES}
    return {name: t for name, t in tables.items() if not all(map(moves.is_own_hook, t.values()))}


def install(tensor: torch.Tensor, hooks: Hooks) -> None:
    for name, table in hooks.items() if tensor.is_leaf else ():
        setattr(tensor, name, table)


def refusing(hooks: Hooks) -> Hooks:
    """Stand-ins for hooks that cannot be pickled."""
    return {name: OrderedDict.fromkeys(table, _refuse) for name, table in hooks.items()}


def is_table(table: OrderedDict[Any, Any]) -> bool:
    """Whether it may hold hooks, as those of modules and optimizers do too."""
    return all(type(key) is int and callable(hook) for key, hook in table.items())


def reduce_table(table: OrderedDict[int, Any]) -> Any:
    return _new_table, (max(table),), None, None, iter(table.items())


def callers(leaves: Iterable[torch.Tensor]) -> list[tuple[Any, list[int]]]:
    """The hooks with which a call's inputs have come, for `left_out`."""
    return [(table, list(table)) for leaf in leaves if (table := backward_hooks(leaf))]


@contextlib.contextmanager
def left_out(hooks: list[tuple[Any, list[int]]]) -> Iterator[None]:
    """For gradients that go back to the caller, where those hooks then run."""
    aside = [(table, key, table[key]) for table, keys in hooks for key in keys if key in table]
    for table, key, _ in aside:
        table[key] = moves.no_hook
    try:
        yield
    finally:
        for table, key, hook in aside:
            table[key] = hook


def tables_of(modules: Iterable[torch.nn.Module], tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Every table that a hook could be added to. It makes those that tensors do not have yet."""
    tables = [t for module in modules for name, t in vars(module).items() if name in _MODULE_TABLES]
    for tensor in filter(remote.is_parameter, tensors):
        for name in HOOK_TABLES:
            if getattr(tensor, name) is None:
                setattr(tensor, name, OrderedDict())
            tables.append(getattr(tensor, name))
    return tables


def reserve(key: int) -> None:
    """Each process numbers its own hooks, and a later one must not replace one that has come."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, key + 1)


def _new_table(last: int) -> OrderedDict[int, Any]:
    reserve(last)
    return OrderedDict()


def _refuse(tensor: torch.Tensor) -> NoReturn:
    raise InvalidArgumentError(
        "This backward pass has reached a tensor whose hooks could not be pickled with the call. "
        "Call backward() outside the function, or use hooks that can be pickled."
    )
