"""Applies each write of a scheduled function once, however often the function is run.

The client gives each attempt a ticket, and the function numbers its writes to each target. Whoever
holds the target keeps a receipt of how many it has applied, and skips those in a later attempt.
A ticket also says which functions and workers still count. So receipts are kept only for the
functions in flight, and a worker that was given up for lost is refused if it writes after all.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from opmesh._session.ambient import current_client
from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.engine.context import Context


class Ticket(NamedTuple):
    """For one attempt at a scheduled function."""

    issuer: int
    #: Larger than that of each earlier ticket of its issuer.
    serial: int
    #: The serial of the function's first ticket.
    job: int
    worker: int
    #: As of its issue: the functions that may yet run again, and the workers that are not lost.
    jobs: frozenset[int]
    workers: frozenset[int]


class Holder(Protocol):
    """A worker, as the client has it."""

    @property
    def id(self) -> int: ...

    @property
    def lost(self) -> bool: ...


class Issuer:
    """The client's side. One serves all its schedulers, since they may share a variable."""

    def __init__(self) -> None:
        self._id, self._serials = random_id(), itertools.count(1)
        self._lock = threading.Lock()  # Guards the two fields below, and the order of serials.
        self._jobs: set[int] = set()
        self._workers: weakref.WeakSet[Holder] = weakref.WeakSet()

    def issue(self, worker: Holder, earlier: Ticket | None) -> Ticket:
        """`earlier` is that of the function's last attempt, if it has had one."""
        with self._lock:
            serial = next(self._serials)
            job = serial if earlier is None else earlier.job
            self._jobs.add(job)
            self._workers.add(worker)
            workers = frozenset(each.id for each in self._workers if not each.lost)
            return Ticket(self._id, serial, job, worker.id, frozenset(self._jobs), workers)

    def retire(self, ticket: Ticket) -> None:
        """Its function will not run again."""
        with self._lock:
            self._jobs.discard(ticket.job)


@dataclass
class Receipt:
    """Of one function's writes to one target. Its user holds `lock`, or a lock of the target's."""

    #: The number of the first write that has not been applied.
    applied: int = 0
    #: What the latest step of each optimizer has set in it.
    settings: dict[int, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Receipts:
    """One issuer's, on one server."""

    def __init__(self, first: Ticket) -> None:
        self._latest = first
        self._receipts: dict[tuple[int, Hashable], Receipt] = {}

    def __len__(self) -> int:
        return len(self._receipts)

    def find(self, ticket: Ticket, target: Hashable) -> Receipt:
        if ticket.serial > self._latest.serial:
            self._latest = ticket
            self._receipts = {key: r for key, r in self._receipts.items() if key[0] in ticket.jobs}
        if ticket.worker not in self._latest.workers:
            raise CancelledError("This worker was given up for lost, so its write is refused.")
        return self._receipts.setdefault((ticket.job, target), Receipt())


_lock = threading.Lock()  # Guards the two below, and what they hold.
_issuers: weakref.WeakKeyDictionary[Context, Issuer] = weakref.WeakKeyDictionary()
_receipts: weakref.WeakKeyDictionary[Context, dict[int, Receipts]] = weakref.WeakKeyDictionary()


def issuer_of(context: Context) -> Issuer:
    with _lock:
        return _issuers.setdefault(context, Issuer())


def receipt_for(ticket: Ticket, target: Hashable) -> Receipt:
    """On the task that holds the target. It raises if the ticket's worker no longer counts."""
    with _lock:
        by_issuer = _receipts.setdefault(current_client().context, {})
        return by_issuer.setdefault(ticket.issuer, Receipts(ticket)).find(ticket, target)
