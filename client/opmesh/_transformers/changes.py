"""Finds what a step has changed on a replica, and makes the same changes in the client."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Container, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opmesh._transformers.comparing import ATOMS, digest
from opmesh._transformers.users_code import members_of, variables_of
from opmesh_runtime.base.errors import InvalidArgumentError


class Change(NamedTuple):
    """The new value of an attribute, which is `...` if that has been deleted."""

    value: Any
    #: Whether it is the same object as before.
    in_place: bool


class Snapshot:
    """Some named values as they were when it was made. It copies none of them."""

    def __init__(
        self, values: dict[str, Any], apart: Container[int] = (), skip: Container[str] = ()
    ) -> None:
        """It looks at no name in `skip`, and into no object whose id is in `apart`."""
        self._apart, self._skip = apart, skip
        #: It keeps them alive, so that no id is used again.
        self.values = dict(values)
        self._digests = {
            name: digest(value, apart)
            for name, value in values.items()
            if not (name in skip or type(value) in ATOMS)
        }

    def changes(self, values: dict[str, Any]) -> dict[str, Change]:
        found = {name: Change(..., False) for name in self.values.keys() - values.keys()}
        for name, value in values.items():
            old = self.values.get(name, ...)
            if name in self._skip or (value is old and name not in self._digests):
                continue
            before = self._digests[name] if name in self._digests else digest(old)
            if digest(value, self._apart) != before:
                found[name] = Change(value, value is old)
        return found


class SharedVariables:
    """The globals, captured variables and class attributes that the user's code names.

    A trial of a step changes those as the step does, and nothing puts them back. So a change cannot
    be sent to the client.
    """

    def __init__(self, code: Sequence[Any], apart: Container[int]) -> None:
        self._snapshots = [(each, Snapshot(_variables(each), apart)) for each in code]

    def check(self) -> None:
        for code, snapshot in self._snapshots:
            for name in snapshot.changes(_variables(code)):
                kind = "a class attribute of" if isinstance(code, type) else "a variable used by"
                raise InvalidArgumentError(
                    f"A step has changed `{name}`, {kind} {code.__name__}. Each worker has a copy "
                    "of that, so the script would not see the change. Keep it in an attribute of "
                    "the Trainer or the model that __init__ sets, or pass the value to self.log. "
                    "If it only hands values on within a step, empty it before the loss returns."
                )


def _variables(code: Any) -> dict[str, Any]:
    return variables_of(code) if isinstance(code, FunctionType) else members_of(code)


def assign(owner: dict[str, Any], name: str, change: Change) -> None:
    """In place if it was so on the replica, since the script may hold the same object."""
    old: Any = owner.get(name)
    value: Any = change.value
    if value is ...:
        owner.pop(name, None)
    elif not change.in_place or type(old) is not type(value):
        owner[name] = value
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(value)
    elif isinstance(old, dict | set):
        old.clear()
        old.update(value)
    elif isinstance(old, Tensor | np.ndarray) and old.shape == value.shape:
        with torch.no_grad():
            old[...] = value
    elif hasattr(old, "__dict__") and not isinstance(old, Tensor | enum.Enum):
        vars(old).clear()
        vars(old).update(vars(value))
    else:
        owner[name] = value
