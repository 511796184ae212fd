"""A step that a `CancellationManager` covers, as its replicas see it.

It is not torn from its thread as an ordinary call is, which could stop an optimizer half-way. It
raises where it waits for opmesh, or before it begins, and so fails like any other step.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from opmesh._functions.function import ManagerToken
from opmesh._session.ambient import current_client
from opmesh._training.replica.current import current_replica
from opmesh_runtime.base.cancellation import CancelToken, current_token
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.invocation import users_code

_lock = threading.Lock()  # Guards the two below.
#: What stands here for each of the clients' managers, by its key.
_tokens: weakref.WeakValueDictionary[int, ManagerToken] = weakref.WeakValueDictionary()
#: Those that have been cancelled are kept for the runs that are still queued.
_cancelled: weakref.WeakKeyDictionary[Context, set[ManagerToken]] = weakref.WeakKeyDictionary()


def run_under(keys: list[int], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (run := current_replica.get()) is not None and run.step.request.concluded:
        keys = []
    own = CancelToken()
    covering = [*map(_token_of, keys), *filter(None, [current_token.get()])]
    for token in covering:
        token.add(own.cancel)
    outer = current_token.set(own)
    try:
        own.check()
        return users_code(function, args, kwargs)
    finally:
        current_token.reset(outer)
        for token in covering:
            token.remove(own.cancel)


def cancel(key: int) -> None:
    """Outside the lane."""
    token = _token_of(key)
    with _lock:
        _cancelled.setdefault(current_client().context, set()).add(token)
    token.end()


def _token_of(key: int) -> ManagerToken:
    with _lock:
        return _tokens.setdefault(key, ManagerToken())
