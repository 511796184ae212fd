"""One end of a link. It is the same over a dialled stream, a served one, and in-process."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from google.protobuf.message import DecodeError

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import error_codec, promise, threads
from opmesh_runtime.base.errors import (
    InternalError,
    InvalidArgumentError,
    OpmeshError,
    ResourceExhaustedError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise, after_all
from opmesh_runtime.compat.dispatch import no_dispatch, no_torch_function
from opmesh_runtime.rpc import validation
from opmesh_runtime.tensors import codec
from opmesh_runtime.tensors.codec import Payload
from opmesh_runtime.transport.bundling import Bundling, OwedReply
from opmesh_runtime.transport.outbox import Outbox
from opmesh_runtime.transport.reader import SharedReader
from opmesh_runtime.transport.transfers import Transfers, discard

_log = logging.getLogger(__name__)

_DONE = worker_pb2.Reply()
# Whether one worker can be spared depends on which others are leaving.
_recalling = threading.Lock()
# How long a frame from a bundle waits for the link's own reader, in seconds.
_READER_SECONDS = 0.05


class DecodedReply(NamedTuple):
    """A reply, with whatever value it carried already decoded."""

    message: worker_pb2.Reply
    tensor: torch.Tensor | None = None
    payload: Payload | None = None


class PendingReply(Promise[DecodedReply]):
    """The promise of a reply. It fails with the reply's error, or with the link's."""

    __slots__ = ("id", "on_output", "refusal")

    def __init__(self) -> None:
        super().__init__()
        self.id = 0
        #: The reply's own error, set before the promise fails.
        self.refusal: common_pb2.Error | None = None
        self.on_output: Callable[[worker_pb2.Output], None] | None = None


class TransferScope:
    """A scope that ships one item's large parts, and abandons them if the item is never sent."""

    __slots__ = ("_link", "_transfers")

    def __init__(self, link: Link) -> None:
        self._link = link
        self._transfers: list[int] = []

    def __enter__(self) -> codec.Ship | None:
        return None if self._link.ship is None else self._ship

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        for transfer in self._transfers if kind else ():
            self._link.transfers.abandon(transfer)

    def _ship(self, data: memoryview) -> int:
        assert self._link.ship is not None
        self._transfers.append(self._link.ship(data))
        return self._transfers[-1]


class Link:
    """An ordered, exactly-once channel for items, in both directions, until it ends.

    Nothing here blocks but `ship` and `hurry`. What is sent after the end is dropped, and its
    requests fail.
    """

    def __init__(self, peer: common_pb2.Endpoint) -> None:
        self.peer = peer
        #: As in its `Hello`, once one has been sent.
        self.id = 0
        self.peer_versions = common_pb2.Versions()
        self.outbox = Outbox()
        self.transfers = Transfers(self.outbox, self.request)
        self.bundling = Bundling(self)
        #: None where the other end takes only inline values.
        self.ship: codec.Ship | None = self.transfers.ship
        #: Takes each incoming item that is not the link's own business. It must not block.
        self.handler: Callable[[worker_pb2.Item], None] = lambda item: None
        self.count_bytes: Callable[[int], object] = lambda size: None
        #: Since when its dialler has been trying to get through, if a stream has failed.
        self.down_since: float | None = None
        #: Fails, with the reason, when the link ends.
        self.ended: Promise[None] = Promise()
        self.drain = DrainState()
        #: Lets other threads read for themselves, while the stream is a socket.
        self.reader: SharedReader | None = None
        # `outbox.lock` guards these three. Request numbers also name failures, across links.
        self.error: OpmeshError | None = None
        self._requests: dict[int, PendingReply] = {}
        self._last_request = random_id()
        # The reader of a stream that was replaced may still be in `receive`.
        self._reading = threading.RLock()

    def send(self, item: worker_pb2.Item, flush: bool = False) -> None:
        self.outbox.put(item, flush)

    def request(
        self, item: worker_pb2.Item, request: PendingReply | None = None, flush: bool | None = True
    ) -> PendingReply:
        request = request or PendingReply()
        with self.outbox.lock:
            if self.error is None:
                self._last_request += 1
                item.request = request.id = self._last_request
                self._requests[request.id] = request
                self.outbox.put(item, flush)
                return request
        request.fail(self.error)
        return request

    def hurry(self, request: PendingReply) -> None:
        """For a thread that is about to wait for a reply, and has not flushed its request.

        It sends that itself, and takes the reply if it comes soon, which saves waking two threads.
        Ctrl-C can then keep the request's callbacks from running.
        """
        reader = self.reader
        if reader is None or promise.wait_tracer is not None or not reader.read_reply(request):
            self.outbox.write_now()

    def unanswered(self) -> set[int]:
        """The numbers of the requests that have had no reply."""
        with self.outbox.lock:
            return set(self._requests)

    def reply(self, request: int, reply: worker_pb2.Reply | None = None) -> None:
        if request:
            self.outbox.put(worker_pb2.Item(request=request, reply=reply or _DONE), True)
            if self.bundling.owed:
                self.bundling.release(request)

    def confirm(self, request: int, refusal: OpmeshError | None) -> None:
        """Answers a request that returns nothing, with the reason if it was refused."""
        reply = None if refusal is None else worker_pb2.Reply(error=error_codec.to_proto(refusal))
        self.reply(request, reply)

    def reply_at_once(self, request: int, reply: worker_pb2.Reply | None) -> None:
        """Writes on this thread, which is faster, unless more is about to follow."""
        if request:
            self.outbox.put(worker_pb2.Item(request=request, reply=reply or _DONE), None)
            self.outbox.write_now()
            if self.bundling.owed:
                self.bundling.release(request)

    def wait_until_sent(self, timeout: float) -> None:
        """Until what has been sent so far has left this process, in a bundle or otherwise."""
        self.bundling.send_off()
        self.outbox.wait_until_written(timeout)

    def receive(self, data: bytes) -> None:
        """Takes a frame from a stream. One that breaks the protocol ends the link."""
        try:
            self.receive_frame(worker_pb2.Frame.FromString(data), len(data))
        except DecodeError:
            self.end(validation.malformed(worker_pb2.Frame))

    def receive_frame(self, frame: worker_pb2.Frame, size: int) -> None:
        try:
            with self._reading:
                if self.error or not self.outbox.accept(frame.sequence, frame.acknowledged, size):
                    return
                self.count_bytes(size)  # Like its sender, not again if a new stream repeats it.
                for item in frame.items:
                    self._take(item)
        except OpmeshError as error:
            self.end(error)
        except MemoryError:
            self.end(ResourceExhaustedError(f"There is no room for an item from {self.peer.task}."))
        except Exception as error:
            _log.exception("An item from %s could not be taken", self.peer.task)
            self.end(InternalError(f"An item from {self.peer.task} could not be taken: {error!r}"))

    def receive_bundled(self, data: bytes, owed: dict[int, OwedReply]) -> bool:
        """On another link's reader. False if the frame cannot be taken now, and must come again.

        If the frame is new, the link takes over those of the `owed` replies that it asks for.
        """
        frame = validation.parse(data, worker_pb2.Frame)
        nests = any(item.bundle.frame for item in frame.items)  # That could go on to any depth.
        if nests or not self._reading.acquire(timeout=_READER_SECONDS):
            return False
        try:
            if self.error is not None:
                for item in frame.items:
                    if item.HasField("reply"):
                        self._take(item)
            elif self.outbox.is_next(frame.sequence):
                if owed:
                    self.bundling.expect(frame, owed)
                self.receive_frame(frame, len(data))
            return self.outbox.has_received(frame.sequence)
        finally:
            self._reading.release()

    def receive_own_reply(self, frame: worker_pb2.Frame, size: int, request: PendingReply) -> None:
        """On the thread that made the request, whose modes are not for the reply's tensors."""
        with self._reading:
            if self.error or self.outbox.has_received(frame.sequence):
                return
            if self._requests.pop(request.id, None) is not None:
                reply = frame.items[0].reply
                if reply.HasField("value") or reply.parcel.slots or reply.parcel.pickle_transfer:
                    with no_dispatch(), no_torch_function(), torch.inference_mode(False):
                        self._settle(request, reply)
                else:
                    self._settle(request, reply)
            self.outbox.accept(frame.sequence, frame.acknowledged, size)
            self.count_bytes(size)

    def receive_bulk(
        self, frame: worker_pb2.Frame, read_into: Callable[[memoryview], None]
    ) -> None:
        """Takes a frame whose chunk's bytes follow it. Raises OSError if they do not all come."""
        size = frame.bulk_bytes
        with self._reading:
            if self.error or self.outbox.has_received(frame.sequence):
                discard(size, read_into)
                return
            try:
                if [item.WhichOneof("kind") for item in frame.items] != ["chunk"]:
                    raise InvalidArgumentError("A frame with `bulk_bytes` must hold just a chunk.")
                self.transfers.receive_bulk(frame.items[0].chunk, size, read_into)
            except OpmeshError as error:
                self.end(error)
                discard(size, read_into)
                return
            self.outbox.accept(frame.sequence, frame.acknowledged, size)
            self.count_bytes(size)

    def end(self, error: OpmeshError) -> None:
        with self.outbox.lock:
            if self.error is not None:
                return
            self.error = error
            self.outbox.close()
        self.transfers.clear()
        self.bundling.release()
        self.bundling.last_replies().on_done(lambda _: self._fail_requests(error))
        self.ended.fail(error)
        self.handler = lambda item: None  # It refers back to this link.

    def _fail_requests(self, error: OpmeshError) -> None:
        with self.outbox.lock:
            requests, self._requests = self._requests, {}
        for request in requests.values():
            request.fail(error)

    def disown(self, error: OpmeshError) -> None:
        """Ends a forked child's copy. It takes no lock, and leaves the parent's socket alone."""
        self.error, self.reader = error, None
        self.outbox.disown()

    def loop_back(self) -> None:
        """Makes this the link from an engine to itself."""
        self.outbox.numbered = False
        self.ship = self.transfers.hand_over
        _, frames = self.outbox.attach(None)
        threads.spawn(lambda: self._pump(frames), "opmesh-loopback")

    def _pump(self, frames: Iterator[bytes]) -> None:
        for frame in frames:
            self.receive(frame)

    def _take(self, item: worker_pb2.Item) -> None:
        kind = item.WhichOneof("kind")
        if kind == "reply":
            with self.outbox.lock:
                request = self._requests.pop(item.request, None)
            if request is not None:
                self._settle(request, item.reply)
        elif kind == "chunk":
            dropped = self.transfers.receive(item.chunk)
            if item.request:
                self.count_bytes(item.chunk.shared.size)
                self.confirm(item.request, dropped)
        elif kind == "offer":
            self.confirm(item.request, self.transfers.accept_offer(item.offer))
        elif kind == "go_direct":
            self.bundling.release()
            self.reply(item.request)
        elif kind == "output":
            request = self._requests.get(item.output.request)
            if request is not None and request.on_output is not None:
                request.on_output(item.output)
        else:
            self.handler(item)

    def _settle(self, request: PendingReply, reply: worker_pb2.Reply) -> None:
        if reply.HasField("error"):
            request.refusal = reply.error
            request.fail(error_codec.from_proto(reply.error))
            return
        claim = self.transfers.claim
        try:
            if reply.HasField("parcel"):
                answer = DecodedReply(reply, None, Payload.decode(reply.parcel, claim))
            elif reply.value.HasField("tensor"):
                answer = DecodedReply(reply, codec.decode(reply.value.tensor, claim))
            else:
                answer = DecodedReply(reply)
        except Exception as error:
            request.fail(error if isinstance(error, OpmeshError) else InternalError(repr(error)))
        else:
            request.resolve(answer)


class DrainState:
    """Whether either end of a link is leaving in order. It has no lock: each access is atomic.

    Attributes:
        announced: Fails, with the error that will end the link, once the other end has said that
            it is leaving. Until then the link works as ever.
        declared: Whether this end has said so.
    """

    def __init__(self) -> None:
        self.announced: Promise[None] = Promise()
        self.declared = False
        self._holds: set[Promise[None]] = set()
        #: Each gives a clause that says why this end cannot do without the other, or "". It must
        #: not block.
        self.objectors: dict[object, Callable[[], str]] = {}

    def recall(self, error: OpmeshError | None) -> str:
        """The first objection to the other end's leaving. With none, the error is announced."""
        with _recalling:
            if self.announced.done:
                return ""
            objection = next(filter(None, (each() for each in list(self.objectors.values()))), "")
            if error is not None and not objection:
                self.announced.fail(error)
            return objection

    def hold(self) -> Promise[None]:
        """Asks the other end, should it be leaving, to stay until the result is resolved."""
        hold: Promise[None] = Promise()
        self._holds.add(hold)
        hold.on_done(self._holds.discard)
        return hold

    def hold_for(self, work: Callable[[], object]) -> None:
        """If the other end ever says that it is leaving, has it stay for that work."""

        def begin(_: object) -> None:
            hold = self.hold()

            def run() -> None:
                try:
                    work()
                finally:
                    hold.resolve(None)

            threads.spawn(run, "opmesh-drain")

        self.announced.on_done(begin)

    def after_holds(self, callback: Callable[[], object]) -> None:
        """The callback must not block."""
        after_all(list(self._holds), callback)
