"""Sends calls to many processes as one bundle, which a tree of them passes on.

The tree is the one through which a group of those processes agrees, so it needs no new link.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_protos.v1.worker_pb2 import BundledFrame, Item, Reply
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.protocol import topology
from opmesh_runtime.transport.bundling import OwedReply, SentBundle
from opmesh_runtime.transport.link import DecodedReply, Link, PendingReply

#: How many processes it takes for a bundle to be worth its hops.
FEWEST = topology.FAN_OUT + 2
# What a bundle may hold, and each of its frames. To pass more on would cost more than it saves.
_BUNDLE_BYTES, _FRAME_BYTES = 4 << 20, 64 << 10


class Links(Protocol):
    def served(self, id: int) -> Link | None: ...

    def between(self, endpoint: Endpoint) -> Link: ...


def send(requests: Mapping[Link, Sequence[int]]) -> None:
    """Writes what those links have queued, in rank order. The requests are those of the calls."""
    links = list(requests)
    # No worker can dial a client, or find a link that is yet to be dialled.
    if not all(link.peer.address and link.id for link in links):
        for link in links:
            link.outbox.write_now()
        return
    sizes = (min(link.outbox.queued_bytes(), _FRAME_BYTES) for link in links)
    ends, trees = [0, *itertools.accumulate(sizes)], [range(len(links))]
    while trees:
        tree = trees.pop(0)
        if len(tree) >= FEWEST and ends[tree.stop] - ends[tree.start] <= _BUNDLE_BYTES:
            _send_bundle(links[tree.start : tree.stop], requests)
        else:
            trees += topology.branches(tree)
        links[tree.start].outbox.write_now()


def _send_bundle(links: Sequence[Link], requests: Mapping[Link, Sequence[int]]) -> None:
    """The first is the root, whose own calls and replies need no bundle."""
    sent, item, reply = SentBundle(links[1:]), Item(), PendingReply()
    # Before it is sent, so that the replies are not taken on a thread that Ctrl-C can stop.
    reply.on_done(functools.partial(_take_replies, sent))
    reply_bytes = min(_BUNDLE_BYTES // len(links), _FRAME_BYTES)
    trees = [(item.bundle, range(len(links)))]
    try:
        for bundle, tree in trees:  # It grows.
            for branch in topology.branches(tree):
                link = links[branch.start]
                child = bundle.children.add(
                    process=link.peer,
                    link=link.id,
                    frame=link.bundling.take(sent, _FRAME_BYTES),
                    requests=requests[link],
                    reply_bytes=reply_bytes,
                )
                if len(branch) > 1:
                    trees.append((child, branch))
        links[0].request(item, reply, flush=None)
    except BaseException:  # Such as Ctrl-C.
        sent.end(whole=False)
        raise


def _take_replies(sent: SentBundle, reply: Promise[DecodedReply]) -> None:
    links, whole = {link.id: link for link in sent.links}, False
    try:
        with contextlib.suppress(OpmeshError):
            for each in reply.result().message.frames:
                if not links[each.link].receive_bundled(each.frame, {}):
                    links[each.link].bundling.go_direct()
            whole = True
    finally:
        sent.end(whole)


def pass_on(links: Links, parent: Link, item: Item) -> None:
    """On the reader of the link that has brought a bundle."""
    bundle, branch = item.bundle, _Branch(parent, item.request)
    for child in bundle.children:
        link = links.between(child.process)
        branch.await_child(link.request(Item(bundle=child), flush=None))
        link.outbox.write_now()
    if bundle.frame:
        own = links.served(bundle.link)
        owed = {request: OwedReply(Promise(), bundle.reply_bytes) for request in bundle.requests}
        for each in owed.values():
            branch.await_own(own, bundle.link, each.frame)
        try:
            if own is None or not own.receive_bundled(bundle.frame, owed):
                branch.fail(UnavailableError("A bundled frame has come out of turn."))
        except OpmeshError as error:
            branch.fail(error)
        for each in owed.values():  # The link's own stream has brought those calls.
            each.frame.resolve(b"")
    branch.add(())


class _Branch:
    """Collects the frames of a branch's replies, and passes them up. Any thread may add to it."""

    def __init__(self, parent: Link, request: int) -> None:
        self._parent, self._request = parent, request
        self._sent: Promise[None] = Promise()
        self._lock = threading.Lock()  # Guards the fields below.
        self._reply: Reply | None = Reply()
        self._awaited = 1  # Its maker adds last, once it has said what to wait for.

    def await_child(self, reply: Promise[DecodedReply]) -> None:
        def take(_: object) -> None:
            if reply.error is not None:
                self.fail(reply.error)
            else:
                self.add(reply.result().message.frames)

        self._await(reply, take)

    def await_own(self, link: Link | None, id: int, frame: Promise[bytes]) -> None:
        def take(_: object) -> None:
            if link is not None and frame.value:
                link.bundling.leaving = self._sent
            self.add([BundledFrame(link=id, frame=frame.value)] if frame.value else ())

        self._await(frame, take)

    def add(self, frames: Iterable[BundledFrame]) -> None:
        with self._lock:
            self._awaited -= 1
            if (reply := self._reply) is None:
                return
            reply.frames.extend(frames)
            if self._awaited:
                return
            self._reply = None
        self._parent.reply_at_once(self._request, reply)
        self._sent.resolve(None)

    def fail(self, error: OpmeshError) -> None:
        with self._lock:
            reply, self._reply = self._reply, None
        if reply is not None:
            self._parent.confirm(self._request, error)
            self._sent.fail(error)

    def _await(self, promise: Promise[Any], take: Callable[[object], None]) -> None:
        with self._lock:
            self._awaited += 1
        promise.on_done(take)
