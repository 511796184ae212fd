"""Takes a tensor's hooks along, which PyTorch's own pickles leave out."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from opmesh._tensor import moving
from opmesh_runtime.errors import InvalidArgumentError

#: A tensor's tables of hooks, by attribute.
Hooks = dict[str, Any]


def of(leaf: torch.Tensor) -> Hooks:
    """The tables themselves, so that a handle that travels with them still removes its hook."""
    if leaf._backward_hooks is None and leaf._post_accumulate_grad_hooks is None:
        return {}
    tables = {name: getattr(leaf, name) or {} for name in moving.HOOK_TABLES}
    return {name: t for name, t in tables.items() if not all(map(moving.is_own_hook, t.values()))}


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
    return [(table, list(table)) for leaf in leaves if (table := leaf._backward_hooks)]


@contextlib.contextmanager
def left_out(hooks: list[tuple[Any, list[int]]]) -> Iterator[None]:
    """For gradients that go back to the caller, where those hooks then run."""
    aside = [(table, key, table[key]) for table, keys in hooks for key in keys if key in table]
    for table, key, _ in aside:
        table[key] = moving.no_hook
    try:
        yield
    finally:
        for table, key, hook in aside:
            table[key] = hook


def _new_table(last: int) -> OrderedDict[int, Any]:
    """Each process numbers its own hooks, and a later one must not replace one of these."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, last + 1)
    return OrderedDict()


def _refuse(tensor: torch.Tensor) -> NoReturn:
    raise InvalidArgumentError(
        "This backward pass has reached a tensor whose hooks could not be pickled with the call. "
        "Call backward() outside the function, or use hooks that can be pickled."
    )
