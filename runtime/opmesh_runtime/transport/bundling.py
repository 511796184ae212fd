"""Lets a link's frames travel inside other links, so that one message can serve many links.

A bundled frame keeps its number, and stays in its outbox until it is acknowledged. So whenever
bundling goes wrong, both ends only have to write what they hold, and whatever comes twice is
dropped.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from opmesh_protos.v1.worker_pb2 import Frame, GoDirect, Item, Reply
from opmesh_runtime.base import threads
from opmesh_runtime.base.promise import Promise, after_all, resolved

if TYPE_CHECKING:
    from opmesh_runtime.transport.link import Link

# How long the requests of a link that has ended wait for replies that are still in bundles.
_LAST_REPLY_SECONDS = 1.0
# How long a reply that must leave its process waits for the others of its branch.
_BRANCH_SECONDS = 0.1


class OwedReply(NamedTuple):
    #: Resolves with the frame of the reply, or with no bytes if that has gone its own way.
    frame: Promise[bytes]
    most_bytes: int


class SentBundle:
    """A bundle that has left its issuer."""

    def __init__(self, links: Collection[Link]) -> None:
        self.links = links
        #: Resolves once the frames that came back in it have been taken.
        self.over: Promise[None] = Promise()
        self._hurried = False  # Threads may race to set it, which only costs a look at each link.

    def hurry(self) -> None:
        """Has it come back without the replies that it waits for. Many links may ask at once."""
        for link in () if self._hurried else self.links:
            link.bundling.go_direct()
        self._hurried = True

    def end(self, whole: bool) -> None:
        """Unless it has come back `whole`, the links have to write what it held."""
        for link in self.links:
            if not whole:
                link.bundling.go_direct()
            link.bundling.sent.discard(self)
        self.over.resolve(None)


class Bundling:
    """One link's part in bundles. Its outbox's lock guards it."""

    def __init__(self, link: Link) -> None:
        self._link, self._outbox = link, link.outbox
        #: At the issuer: the bundles that may still hold a frame of this link, either way.
        self.sent: set[SentBundle] = set()
        self._diverting = False  # Whether the other end has been asked to bundle any reply.
        #: At the other end: the replies that bundles wait for, by request.
        self.owed: dict[int, OwedReply] = {}
        #: Resolves once the last reply that was bundled has left this process, or else fails.
        self.leaving: Promise[None] = resolved(None)

    def take(self, bundle: SentBundle, most_bytes: int) -> bytes:
        """The frame of what is queued, for that bundle. If there is none, the link writes it."""
        with self._outbox.lock:
            self.sent.add(bundle)
            self._diverting = True
            return self._outbox.take_or_write(most_bytes)

    def go_direct(self) -> bool:
        """Has both ends write what they have bundled. False if that is nothing."""
        # The holder of an ended link's lock may be failing a call, and so be here too.
        if self._link.error is not None:
            return False
        with self._outbox.lock:
            if not (self._diverting and self.sent):
                return False
            self._link.request(Item(go_direct=GoDirect()))
            self._diverting = False
            return True

    def last_replies(self) -> Promise[None]:
        """At the link's end, which may overtake a reply. It resolves when no more can come."""
        if not (sent := self.sent.copy()):
            return resolved(None)
        for bundle in sent:
            bundle.hurry()
        over: Promise[None] = Promise()
        after_all([bundle.over for bundle in sent], lambda: over.resolve(None))

        def give_up() -> None:
            over.wait(_LAST_REPLY_SECONDS)
            over.resolve(None)

        threads.spawn(give_up, "opmesh-bundle", may_wait=True)
        return over

    def expect(self, frame: Frame, owed: dict[int, OwedReply]) -> None:
        """Before a frame from a bundle is taken. It moves the frame's requests out of `owed`."""
        with self._outbox.lock:
            for item in frame.items:
                if item.request in owed and item.HasField("call"):
                    self.owed[item.request] = owed.pop(item.request)

    def divert(self, request: int, reply: Reply) -> bool:
        """Sends the reply with its request's bundle. False if no bundle waits for it."""
        with self._outbox.lock:
            if (owed := self.owed.pop(request, None)) is None:
                return False
            # Whatever else is queued must not wait for the bundle, which may be waiting for it.
            room = 0 if self._outbox.queued_bytes() else owed.most_bytes
            self._outbox.put(Item(request=request, reply=reply), None)
            frame = self._outbox.take_or_write(room)
        owed.frame.resolve(frame)
        return True

    def send_off(self) -> None:
        """Waits a moment for the last bundled reply to leave, and else has the link write it."""
        leaving = self.leaving
        if not leaving.wait(_BRANCH_SECONDS) or leaving.error is not None:
            self.leaving = resolved(None)
            # It asks nothing of an issuer, but the stream takes the bundled frames ahead of it.
            self._outbox.put(Item(go_direct=GoDirect()), None)
            self._outbox.write_now()

    def release(self, request: int | None = None) -> None:
        """That request's reply, or every one, is to go on the link's own stream."""
        with self._outbox.lock:
            requests = list(self.owed) if request is None else self.owed.keys() & {request}
            released = [self.owed.pop(each) for each in requests]
        for owed in released:
            owed.frame.resolve(b"")
