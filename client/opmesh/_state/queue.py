"""`om.FIFOQueue`."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from opmesh._execution.body import present_body
from opmesh._functions import internal
from opmesh._serialization import pickling
from opmesh._session.ambient import home_name
from opmesh._session.call_context import leaves_no_trace
from opmesh._session.peer import Handle
from opmesh._tensor import scope
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError, OutOfRangeError
from opmesh_runtime.base.promise import Promise

_call = internal.InternalCalls("FIFOQueue.").run


class FIFOQueue:
    """A blocking queue on the scope's device, which any thread or function may use.

    Its methods run outside the executors, so they never wait behind other work on that device.

    Args:
        capacity: How many elements it holds before `enqueue` waits.
    """

    def __init__(self, capacity: int) -> None:
        if operator.index(capacity) < 1:
            raise ValueError(f"A queue's capacity must be at least 1, not {capacity}.")
        self._handle: Handle = _call(scope.scope_or_home(), _make, capacity)

    def __repr__(self) -> str:
        device = self._handle.device
        return f"<FIFOQueue on {device.name}{device.peer.repr_suffix}>"

    def enqueue(self, x: Any) -> None:
        """Adds a copy of a tensor or any picklable value. It waits while the queue is full."""
        if leaves_no_trace():
            return
        _call(self._handle.device, _enqueue, self._handle, pickling.take_apart(x, "The element"))

    def dequeue(self) -> Any:
        """Takes the oldest element, waiting for one. Its tensors are on the queue's device.

        Raises:
            OutOfRangeError: The queue is closed and empty.
        """
        device = self._handle.device
        parts = _call(device, _dequeue, self._handle, on_unread=self._put_back)
        return pickling.put_together(parts, local=device.name == home_name())

    def size(self) -> int:
        """How many elements it holds now."""
        return _call(self._handle.device, _size, self._handle)

    def close(self) -> None:
        """Fails waiting and later `enqueue` calls. What it holds can still be dequeued."""
        _call(self._handle.device, _close, self._handle)

    def _put_back(self, parts: pickling.Parts) -> None:
        """Returns an element that was on its way to a caller who had just been cancelled."""
        with contextlib.suppress(OpmeshError):
            _call(self._handle.device, _return, self._handle, parts)


# The rest runs on the queue's device.


class _Elements:
    """A queue's contents, on its device."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.lock = threading.Lock()  # Guards the fields below.
        self.waiting: deque[pickling.Parts] = deque()
        self.closed = False
        self._next_change: Promise[None] = Promise()

    def change_when(self, ready: Callable[[], bool], change: Callable[[], Any]) -> Any:
        """Either the change is made and its reply sent, or the call is cancelled and it is not."""
        body = present_body()
        while True:
            with self.lock:
                later = self._next_change
                if ready():
                    body.commit()
                    self._next_change = Promise()
                    later.resolve(None)
                    return change()
            later.wait()


def _make(capacity: int) -> Handle:
    return internal.keep(_Elements(capacity))


def _enqueue(handle: Handle, parts: pickling.Parts) -> None:
    queue, element = internal.find(handle), pickling.freeze(parts)

    def add() -> None:
        if queue.closed:
            raise FailedPreconditionError(f"The queue on {handle.device.name} is closed.")
        queue.waiting.append(element)

    queue.change_when(lambda: queue.closed or len(queue.waiting) < queue.capacity, add)


def _dequeue(handle: Handle) -> Any:
    queue: _Elements = internal.find(handle)

    def take() -> pickling.Parts:
        if not queue.waiting:
            raise OutOfRangeError(f"The queue on {handle.device.name} is closed and empty.")
        return queue.waiting.popleft()

    return queue.change_when(lambda: queue.closed or bool(queue.waiting), take)


def _return(handle: Handle, parts: pickling.Parts) -> None:
    queue = internal.find(handle)
    queue.change_when(lambda: True, lambda: queue.waiting.appendleft(parts))


def _size(handle: Handle) -> int:
    return len(internal.find(handle).waiting)


def _close(handle: Handle) -> None:
    queue = internal.find(handle)
    queue.change_when(lambda: True, lambda: setattr(queue, "closed", True))
