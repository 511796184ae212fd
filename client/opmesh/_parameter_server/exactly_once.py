"""Applies each write of a scheduled function once, however often the function is run.

The client gives each attempt a token, and the function numbers its writes to each target. The task
that holds the target counts the writes that it has applied, and skips them in a later attempt. A
token also lists the calls and workers that are still live. So counts are kept only for calls in
flight, and a worker that was given up for lost is refused if it writes after all.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opmesh._execution.body import present_body
from opmesh._functions.calls import Call
from opmesh._functions.internal import InternalCalls
from opmesh._session.ambient import current_client, current_executor
from opmesh._state.variable import Variable, assigner
from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.engine.context import Context

if TYPE_CHECKING:
    from opmesh._parameter_server.scheduled_call import SchedulerWorker

_variable_calls = InternalCalls("Variable.")


class AttemptToken(NamedTuple):
    """Identifies one attempt at a scheduled function, and fences off lost workers."""

    registry: int
    #: This is larger than the serial of each earlier token from the same registry.
    serial: int
    #: The id of the scheduled call, which is the serial of its first token.
    call: int
    worker: int
    #: When it was issued: the calls that might yet run again, and the workers that were not lost.
    calls: frozenset[int]
    workers: frozenset[int]


class AttemptRegistry:
    """Issues a client's tokens. Its schedulers share one, since they may share a variable."""

    def __init__(self) -> None:
        self._id, self._serials = random_id(), itertools.count(1)
        self._lock = threading.Lock()  # Guards the two fields below, and the order of serials.
        self._calls: set[int] = set()
        self._workers: weakref.WeakSet[SchedulerWorker] = weakref.WeakSet()

    def issue(self, worker: SchedulerWorker, earlier: AttemptToken | None) -> AttemptToken:
        """Makes a token. `earlier` is that of the call's last attempt, if it has had one."""
        with self._lock:
            serial = next(self._serials)
            call = serial if earlier is None else earlier.call
            self._calls.add(call)
            self._workers.add(worker)
            workers = frozenset(each.id for each in self._workers if not each.lost)
            return AttemptToken(self._id, serial, call, worker.id, frozenset(self._calls), workers)

    def retire(self, attempt: AttemptToken) -> None:
        """Notes that the token's call will not run again."""
        with self._lock:
            self._calls.discard(attempt.call)


@dataclass
class WriteProgress:
    """How far one call's writes to one target have come. `lock`, or the target's, guards it."""

    #: The number of the first write that has not been applied.
    applied: int = 0
    #: What the latest step of each optimizer has set in it.
    settings: dict[int, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class AppliedWrites:
    """One server's record of the writes that it has applied for one registry's calls."""

    def __init__(self, first: AttemptToken) -> None:
        self._latest = first
        self._applied: dict[tuple[int, Hashable], WriteProgress] = {}

    def find(self, attempt: AttemptToken, target: Hashable) -> WriteProgress:
        if attempt.serial > self._latest.serial:
            self._latest = attempt
            self._applied = {key: r for key, r in self._applied.items() if key[0] in attempt.calls}
        if attempt.worker not in self._latest.workers:
            raise CancelledError("This worker was given up for lost, so its write is refused.")
        return self._applied.setdefault((attempt.call, target), WriteProgress())


_lock = threading.Lock()  # Guards the two below, and what they hold.
_registries: weakref.WeakKeyDictionary[Context, AttemptRegistry] = weakref.WeakKeyDictionary()
_applied: weakref.WeakKeyDictionary[Context, dict[int, AppliedWrites]] = weakref.WeakKeyDictionary()


def registry_of(context: Context) -> AttemptRegistry:
    with _lock:
        return _registries.setdefault(context, AttemptRegistry())


def progress_of(attempt: AttemptToken, target: Hashable) -> WriteProgress:
    """Runs on the task that holds the target. It raises if the token's worker has been lost."""
    with _lock:
        by_registry = _applied.setdefault(current_client().context, {})
        writes = by_registry.setdefault(attempt.registry, AppliedWrites(attempt))
        return writes.find(attempt, target)


@contextlib.contextmanager
def applied_once(attempt: AttemptToken) -> Iterator[None]:
    """A scope in which each assignment to an `om.Variable` is applied once across attempts."""
    counts: collections.Counter[tuple[str, int]] = collections.Counter()

    def assign(variable: Variable, value: torch.Tensor, how: str) -> None:
        device = variable._handle.device
        target = device.name, variable._handle.storage.id
        args = (variable, value.detach(), how, attempt, target, counts[target])
        counts[target] += 1
        Call(_variable_calls.serialized(_assign), args, {}, device).run()

    outer = assigner.set(assign)
    try:
        yield
    finally:
        assigner.reset(outer)


def _assign(
    variable: Variable,
    value: torch.Tensor,
    how: str,
    attempt: AttemptToken,
    target: tuple[str, int],
    number: int,
) -> None:
    """Runs on the variable's device."""
    progress, body = progress_of(attempt, target), present_body()
    with progress.lock:
        if number >= progress.applied:
            body.commit()  # The caller's loss must not come between the write and its record.
            variable._update(value, how)
            current_executor().wait()
            progress.applied = number + 1
