"""Keeps the classes of objects that live on a device as the program has them.

A method reads its class's attributes and its module's globals. Those came with the object, and a
function that only takes the object would not bring them again.
"""

from __future__ import annotations

from typing import Any

import torch

from opmesh._execution.captures import CaptureGuard
from opmesh._session import user_code
from opmesh._tensor import transfer


class ClassWatcher:
    """Threads may race to change it, which only sends a class that did not need to be."""

    def __init__(self) -> None:
        self._unchanged: dict[type, CaptureGuard] = {}
        self._changed: tuple[type, ...] = ()

    def add(self, value: Any) -> None:
        """The user's classes of all that it holds."""
        met, _ = transfer.reachable(value, lambda each: isinstance(each, torch.Tensor))
        kinds = {each if isinstance(each, type) else type(each) for each in met.values()}
        for cls in {base for kind in kinds for base in kind.__mro__}:
            known = cls in self._unchanged or cls in self._changed
            if not known and user_code.travels_by_value(cls.__module__):
                self._unchanged[cls] = CaptureGuard(cls)

    def changed(self) -> tuple[type, ...]:
        """Those that have ever changed, which each later call is to bring along."""
        for cls, watch in list(self._unchanged.items()):
            if not watch.unchanged():
                self._changed += (cls,)
                self._unchanged.pop(cls, None)
        return self._changed
