"""Finds, makes and ends the links of one context."""

from __future__ import annotations

import copy
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import LOCAL_TASK
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.ids import RecentIds
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.engine.handles import Holdings
from opmesh_runtime.engine.link_handler import LinkHandler
from opmesh_runtime.membership.attachment import summon
from opmesh_runtime.membership.directory import Directory, fenced
from opmesh_runtime.membership.view import ends_with, lost_error
from opmesh_runtime.transport.dialer import dial
from opmesh_runtime.transport.frame_socket import FrameSocket
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.outbox import Outgoing
from opmesh_runtime.transport.versions import mismatch_error, own_versions

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context

_log = logging.getLogger("opmesh")

# How long a client gets to dial a worker that asked it to, in seconds.
_SUMMON_TIMEOUT = 30.0
# How long a broken link between two workers is waited for at most. Both may stay alive for ever,
# and no lease runs out while their client is there, so nothing else would end the wait.
_BETWEEN_WORKERS = 30.0
_KEPT_TO_SEND_BACK = 1024


class LinkRegistry:
    """The links of one context: it finds, makes and ends them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._refused = RecentIds()  # Incarnations of another release.
        self._lock = threading.Lock()  # Guards the fields below.
        self._handlers: dict[Link, LinkHandler] = {}
        # By the incarnation of the other end, and by that of its worker.
        self._ending_with: dict[int, list[Link]] = {}
        # The links on which this engine issues work, by the other end's incarnation.
        self._outgoing: dict[int, Link] = {}
        # The links that others dialled, by id, and since when some have had no stream.
        self._served: dict[int, Link] = {}
        self._idle_since: dict[Link, float] = {}
        # The link to the client, while it waits for the client to dial.
        self._summoned: tuple[Link, Promise[None]] | None = None
        # What waits for a process to dial, with its incarnation.
        self._to_send_back: deque[tuple[int, worker_pb2.Item]] = deque(maxlen=_KEPT_TO_SEND_BACK)
        self._end: OpmeshError | None = None
        self._holders_lock = threading.Lock()  # Guards the field below. It is taken last.
        # By incarnation. They outlast links, since a process may dial again.
        self._holders: dict[int, tuple[common_pb2.Endpoint, Holdings]] = {}

    def handlers(self) -> list[LinkHandler]:
        return list(self._handlers.values())

    def with_handlers(self) -> list[tuple[Link, LinkHandler]]:
        with self._lock:
            return list(self._handlers.items())

    def handler_of(self, link: Link) -> LinkHandler | None:
        return self._handlers.get(link)

    def holdings_of(self, holder: common_pb2.Endpoint) -> Holdings | None:
        """None for a client, for this process, and for another client's."""
        engine = self._context.engine
        ours = holder.address and holder.context in (0, self._context.id)
        if not ours or holder.incarnation == engine.endpoint.incarnation:
            return None
        with self._holders_lock:
            if (known := self._holders.get(holder.incarnation)) is not None:
                return known[1]
            holdings = Holdings(self._context.table)
            if engine.directory is not None and engine.directory.has_lost(holder):
                holdings.release_all()
            else:
                self._holders[holder.incarnation] = copy.deepcopy(holder), holdings
            return holdings

    def to(self, endpoint: common_pb2.Endpoint) -> Link:
        """The link to that process, at once. If it cannot be had, the link has ended or will."""
        link = self._outgoing.get(endpoint.incarnation)
        if link is not None and link.error is None:
            return link
        with self._lock:
            link = self._outgoing.get(endpoint.incarnation)
            if link is not None and link.error is None:
                return link
            link = self._outgoing[endpoint.incarnation] = self._add(endpoint)
            local = endpoint.incarnation == self._context.engine.endpoint.incarnation
            if not local and not endpoint.address and endpoint.incarnation == self._context.id:
                self._summoned = (link, Promise())
            summoned = self._summoned
        link.ended.on_done(lambda _: self._remove(link))
        if not local and not self.is_foreign(link):
            if (eras := self._context.eras.state).ByteSize():
                link.send(worker_pb2.Item(eras=eras), flush=True)
            self._context.tracing.on_new_link(link)
        directory = self._context.engine.directory
        if self._end is not None:
            link.end(self._end)
        elif local:
            link.peer_versions = own_versions()
            link.loop_back()
        elif summoned and summoned[0] is link:
            threads.spawn(lambda: self._summon(*summoned), "opmesh-summon")
        elif directory is None or not endpoint.address:
            link.end(UnavailableError(f"{endpoint.task} is out of reach.", endpoint.task))
        elif directory.has_lost(endpoint):
            link.end(lost_error(endpoint.task, "its process has ended"))
        elif (mismatch := self._mismatch(directory, endpoint)) is not None:
            link.end(mismatch)
        else:
            hello, timeout = self.hello(), self._reconnect_timeout(link)
            threads.spawn(lambda: dial(link, hello, directory, timeout), "opmesh-link")
        return link

    def send_back(self, endpoint: common_pb2.Endpoint, item: worker_pb2.Item) -> None:
        """Sends it on a link that the other process has dialled, or on the next that it dials."""
        with self._lock:
            if (link := self._dialled_by(endpoint)) is None:
                self._to_send_back.append((endpoint.incarnation, item))
                return
        link.send(item, flush=True)

    def between(self, endpoint: common_pb2.Endpoint) -> Link:
        """Like `to`, but a link that the other process has dialled will do."""
        with self._lock:
            link = self._dialled_by(endpoint)
        return link or self.to(endpoint)

    def served(self, id: int) -> Link | None:
        return self._served.get(id)

    def hello(self) -> worker_pb2.Hello:
        """Introduces this engine to one that it dials."""
        context = self._context
        return worker_pb2.Hello(
            context=context.description, sender=context.engine.endpoint, versions=own_versions()
        )

    def to_engines(self, foreign: bool = False) -> list[Link]:
        """The links to this context's other engines and, with `foreign`, to other contexts'."""
        with self._lock:
            # A link with no id has no engine at its other end.
            links = [link for link in self._handlers if link.outbox.numbered]
        return [link for link in links if foreign or not self.is_foreign(link)]

    def is_foreign(self, link: Link) -> bool:
        """Whether it leads to another client's process, for a group or a published function.

        That process has eras, a seed and traces of its own, and must not be told this one's.
        """
        return link.peer.context not in (0, self._context.id)

    def broadcast(self, item: worker_pb2.Item, but: Link | None, foreign: bool = False) -> None:
        for link in self.to_engines(foreign):
            if link is not but:
                link.send(item, flush=True)

    def serve(self, hello: worker_pb2.Hello) -> Link:
        """The link that a new stream is to carry."""
        from_client = hello.sender.task == LOCAL_TASK and bool(hello.link)
        # Another client of the namespace dials the leader of a group that has its own device.
        foreign = hello.context.id != self._context.id
        with self._lock:
            if self._end is not None:
                raise error_codec.fresh(self._end)
            if (link := self._served.get(hello.link)) is not None:
                return link
            if hello.resume:
                raise UnavailableError(
                    f"{self._context.engine.endpoint.task} gave up this link, which was down for "
                    "too long. Make the values again. A client can wait longer with its `lease`.",
                    self._context.engine.endpoint.task,
                )
            summoned, new = None, False
            if from_client and not foreign and self._summoned and self._summoned[0].error is None:
                summoned, self._summoned = self._summoned, None
                link = summoned[0]
            else:
                link, new = self._add(hello.sender), True
            if foreign:
                link.peer.context = hello.context.id
            if from_client:
                self._outgoing[hello.context.id] = link
            if hello.link:
                self._served[hello.link], link.id = link, hello.link
            else:
                link.outbox.numbered, link.ship = False, None
            link.peer_versions = hello.versions
            owed = [each for each in self._to_send_back if each[0] == hello.sender.incarnation]
            for each in owed:
                self._to_send_back.remove(each)
        for _, item in owed:
            link.send(item, flush=True)
        if new:
            link.ended.on_done(lambda _: self._remove(link))
        if summoned:
            summoned[1].resolve(None)
        # Its caller has checked, but news that came since then found no link to end.
        if (lost := fenced(self._context.engine.directory, hello.sender)) is not None:
            link.end(lost)
        return link

    def stream_began(
        self, link: Link, hello: worker_pb2.Hello, connection: FrameSocket, bare: bool
    ) -> tuple[object, Iterator[Outgoing]]:
        """Gives a stream its ticket and its frames, in the place of any earlier one."""
        with self._lock:
            self._idle_since.pop(link, None)
            return link.outbox.attach(hello, connection, bare)

    def stream_ended(self, link: Link, ticket: object) -> None:
        """Starts the wait for another stream, unless one has already taken over."""
        with self._lock:
            if link.outbox.detach(ticket) and link in self._handlers:
                self._idle_since[link] = time.monotonic()
        if not link.outbox.numbered:
            link.end(UnavailableError("Its stream has ended."))

    def expire(self, now: float) -> None:
        with self._lock:
            idle = list(self._idle_since.items())
        for link, since in idle:
            if now - since > (timeout := self._reconnect_timeout(link)):
                task = link.peer.task
                link.end(UnavailableError(f"{task} was cut off for over {timeout:g} s.", task))

    def lose(self, incarnation: int, error: UnavailableError) -> None:
        with self._lock:
            links = list(self._ending_with.get(incarnation, ()))
        for link in links:
            link.end(error)
        with self._holders_lock:
            keys = [key for key, (at, _) in self._holders.items() if ends_with(at, incarnation)]
            lost = [self._holders.pop(key) for key in keys]
        for _, holdings in lost:
            holdings.release_all()

    def close(self, error: OpmeshError) -> None:
        with self._lock:
            self._end = error
            links = list(self._handlers)
        for link in links:
            link.end(error)

    def _dialled_by(self, peer: common_pb2.Endpoint) -> Link | None:
        for link in reversed(self._ending_with.get(peer.incarnation, ())):
            if link.peer.incarnation == peer.incarnation and self._served.get(link.id) is link:
                return link
        return None

    def _mismatch(self, directory: Directory, peer: common_pb2.Endpoint) -> OpmeshError | None:
        """It is logged too, since a strategy goes on without a worker that it cannot link to."""
        info = directory.tasks.get(peer.task)
        if info is None or info.incarnation != peer.incarnation:
            return None
        error = mismatch_error(self._context.engine.endpoint.task, peer.task, info.versions)
        if error is not None and peer.incarnation not in self._refused:
            self._refused.add(peer.incarnation)
            _log.warning("%s", error.message)
        return error

    def _reconnect_timeout(self, link: Link) -> float:
        """How many seconds the link outlasts its last stream. Only workers have addresses."""
        between_workers = link.peer.address and self._context.engine.endpoint.address
        return min(self._context.lease, _BETWEEN_WORKERS if between_workers else math.inf)

    def _add(self, peer: common_pb2.Endpoint) -> Link:
        link = Link(copy.deepcopy(peer))  # A part of a frame would keep all of that frame alive.
        link.count_bytes = self._context.engine.metrics.received_bytes.inc
        link.outbox.count_bytes = self._context.engine.metrics.sent_bytes.inc
        self._handlers[link] = LinkHandler(self._context, link)
        for incarnation in {peer.incarnation, peer.supervisor} - {0}:
            self._ending_with.setdefault(incarnation, []).append(link)
        if (directory := self._context.engine.directory) is not None:
            directory.meet(peer)
        return link

    def _remove(self, link: Link) -> None:
        with self._lock:
            handler = self._handlers.pop(link)
            self._idle_since.pop(link, None)
            for incarnation in {link.peer.incarnation, link.peer.supervisor} - {0}:
                self._ending_with[incarnation].remove(link)
                if not self._ending_with[incarnation]:
                    del self._ending_with[incarnation]
            for key in (link.peer.incarnation, link.peer.context, self._context.id):
                if self._outgoing.get(key) is link:
                    del self._outgoing[key]
            if self._served.get(link.id) is link:
                del self._served[link.id]
        assert link.error is not None
        handler.close(link.error)

    def _summon(self, link: Link, dialled: Promise[None]) -> None:
        engine = self._context.engine
        link.ended.on_done(lambda _: dialled.resolve(None))
        reason = "it did not answer"
        backoff = Backoff(1.0, timeout=_SUMMON_TIMEOUT, stop=dialled)
        while engine.directory is not None and backoff.remaining:
            try:
                summon(engine.directory, self._context.id, engine.endpoint)
            except OpmeshError as error:
                reason = error.message
            backoff.wait()
            if dialled.done:
                return
        message = f"{engine.endpoint.task} needs its client, but cannot have it call: {reason}"
        link.end(UnavailableError(message, LOCAL_TASK))
