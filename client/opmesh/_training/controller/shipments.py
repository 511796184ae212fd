"""Keeps the functions that a strategy has run lately, so that each is pickled once."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from opmesh._functions.function import BoundFunction, Function, ManagerToken
from opmesh._functions.reference import ClassWatcher
from opmesh._functions.serialized import SerializedFunction, name_of
from opmesh._session.ambient import current_body
from opmesh._training.replica import cancelling
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.tensors.codec import Slot

_FUNCTIONS_KEPT = 32


class _Frozen(SerializedFunction):
    """It may be sent long after the call, so it copies the tensors that it captured."""

    read_only = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name, users_code=True)
        slots = [Slot(value.detach().clone(), value.requires_grad) for value in self.values]
        self._parcel = self._parcel._replace(slots=slots)


class Shipments:
    def __init__(
        self,
        caller: str,
        wrap: Callable[[Any], Callable[..., Any]],
        followed: ClassWatcher | None = None,
    ) -> None:
        """`wrap` makes, from the user's function, the one that a device is to call."""
        self._caller, self._wrap = caller, wrap
        #: The classes of the replicated objects.
        self.followed = followed or ClassWatcher()
        # Least recently run first. Threads may race to fill it, which only costs a pickling.
        self._known: OrderedDict[tuple[int, bool, int], tuple[Any, SerializedFunction]] = (
            OrderedDict()
        )

    def of(self, fn: Callable[..., Any]) -> SerializedFunction:
        key = id(fn), torch.is_inference_mode_enabled(), len(self.followed.changed())
        known = self._known.pop(key, None)
        if known is None or not known[1].is_current():
            known = (fn, self.ship(fn))
        self._known[key] = known
        if len(self._known) > _FUNCTIONS_KEPT:
            self._known.popitem(last=False)
        return known[1]

    def ship(self, fn: Callable[..., Any]) -> SerializedFunction:
        """Pickles it as it is now, and does not keep it."""
        if not callable(fn) or hasattr(fn, "_opmesh_replicated"):
            raise TypeError(
                f"{self._caller} takes a function first, not a {type(fn).__name__}. Pass the "
                "function itself and then its arguments, as in (step, model, opt, batch)."
            )
        keys = [manager.key for manager in managers_of(fn)]
        leading: tuple[Any, ...] = ()
        while isinstance(fn, BoundFunction):
            leading = (*fn._args, *leading)
            fn = fn._inner
        if isinstance(fn, Function):
            fn = functools.partial(fn._fn, *leading)
        name, own = name_of(fn), str(getattr(fn, "__module__", "")).startswith("opmesh.")
        if torch.is_inference_mode_enabled() and not own:
            fn = functools.partial(_inferring, fn)
        covered = functools.partial(cancelling.run_under, keys, fn) if keys else fn
        wrapped = self._wrap(covered)
        if classes := self.followed.changed():
            vars(wrapped)["classes"] = classes  # Unpickling them brings them up to date.
        return _Frozen(wrapped, name)


def _inferring(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    body = current_body.get()
    assert body is not None
    with body.device.inference_mode():
        return users_code(fn, args, kwargs)


def managers_of(fn: Callable[..., Any]) -> tuple[ManagerToken, ...]:
    """The tokens that cover a cancelable function. It raises if one has been cancelled."""
    tokens: tuple[ManagerToken, ...] = ()
    while isinstance(fn, BoundFunction):
        tokens, fn = (*tokens, *fn._tokens), fn._inner
    for token in tokens:
        token.check()
    return tokens
