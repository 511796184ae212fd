"""The sending half of a link: batches items into frames, and keeps them until they are received."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.transport.frame_socket import Buffer, Bulk, FrameSocket

#: How long an item waits for others to share its frame, in seconds.
_LINGER = 0.001
# While items keep coming and nobody waits, that doubles up to this. Each frame costs the issuing
# thread about ten ops' time, in hand-offs of the GIL.
_LONGEST_LINGER = 0.004
_FRAME_BYTES = 1 << 20
#: Bytes that may be queued or unacknowledged before a large transfer has to wait.
WINDOW_BYTES = 16 << 20
# The receiver acknowledges unasked after this much, which must be well below the window.
_ACKNOWLEDGE_BYTES = 1 << 20
# So many items, of this size in all, may be written by the thread that has them.
_ITEMS_AT_ONCE, _BYTES_AT_ONCE = 64, 1 << 20

#: What a stream is to send. None stands for the rest of a frame that another thread has begun.
Outgoing = bytes | Bulk | None


@functools.lru_cache(maxsize=1024)
def field_header(number: int, size: int) -> bytes:
    """The tag and length that precede a protobuf message or bytes field.

    Serialized messages merge when concatenated. Framing by hand lets an item be serialized once,
    and a chunk's bytes be copied once, where nested messages would copy them at every level.
    """
    header = bytearray()
    for value in (number << 3 | 2, size):
        while value > 0x7F:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)


ITEMS_FIELD: int = worker_pb2.Frame.ITEMS_FIELD_NUMBER


def framed_chunk(chunk: worker_pb2.Chunk, data: Buffer) -> bytes:
    """The item that holds the chunk and its data, as a field of a frame."""
    head = chunk.SerializeToString() + field_header(chunk.DATA_FIELD_NUMBER, len(data))
    for number in (worker_pb2.Item.CHUNK_FIELD_NUMBER, ITEMS_FIELD):
        head = field_header(number, len(head) + len(data)) + head
    return b"".join((head, data))


class BulkChunk:
    """A large chunk. It has a frame to itself, and a socket takes its data from where that lies."""

    def __init__(self, chunk: worker_pb2.Chunk, data: Buffer) -> None:
        self.chunk, self.data = chunk, data
        self.frame = worker_pb2.Frame()  # Its numbers, once it is sealed.
        #: Resolves once its data is needed no more.
        self.released: Promise[None] = Promise()

    def __len__(self) -> int:
        return len(self.data)

    def encode(self, bare: bool) -> bytes | Bulk:
        numbers = self.frame.SerializeToString()
        if not bare:
            return numbers + framed_chunk(self.chunk, self.data)
        rest = worker_pb2.Frame(items=[worker_pb2.Item(chunk=self.chunk)], bulk_bytes=len(self))
        return Bulk(numbers + rest.SerializeToString(), self.data)


class _Writer:
    """The state of one stream's writer, and the signal that wakes it now or at its next wait.

    The outbox's lock guards it.

    It is a bare lock because `SimpleQueue.get` can overlook a timeout as short as the linger.
    """

    def __init__(self, connection: FrameSocket | None, bare: bool) -> None:
        #: The stream, if it is a socket, and whether that takes bare bytes after a frame.
        self.connection, self.bare = connection, bare
        #: Whether the writer is in the middle of a frame. If not, other threads may write.
        self.writing = True
        #: Whether another thread has left it the rest of a frame, and whether any has written.
        self.unfinished = self.overtaken = False
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self.wait = self._asleep.acquire

    def encode(self, frame: bytes | BulkChunk) -> bytes | Bulk:
        return frame if isinstance(frame, bytes) else frame.encode(self.bare)

    def is_woken(self) -> bool:
        return not self._asleep.locked()

    def wake(self) -> None:
        if self._asleep.locked():
            self._asleep.release()


class Outbox:
    """A link's queue of frames, which outlives the streams that carry it. `lock` guards it.

    Issuers hold `lock` to extend the open run and to keep their own counts in step with it.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        #: The open `OpRun`: its lane, or 0 if there is none, and its contents.
        self.run_lane = 0
        self.words: list[int] = []
        self.reals: list[float] = []
        #: Whether the other end acknowledges frames. If not, they are forgotten once written.
        self.numbered = True
        #: How many items other than runs have been put.
        self.count = 0
        #: Takes the size of all that is sent, once each.
        self.count_bytes: Callable[[int], object] = lambda size: None
        #: Since when it has had no stream, if it has none.
        self.detached_since: float | None = time.monotonic()
        self._items: list[bytes | BulkChunk] = []
        self._unacknowledged: deque[tuple[int, bytes | BulkChunk]] = deque()
        self._held_bytes = 0
        self._room: Promise[None] | None = None
        self._written = 0  # Of `count`, how many a stream has taken.
        self._writing: Promise[None] | None = None
        self._sequence = 0
        self._first_taken = 0  # The first frame that was taken for a bundle and not written, or 0.
        self._received = 0
        self._owed_bytes = 0
        self._urgent = False
        self._woken = False
        self._finishing = False
        self._closed = False
        # Wakes the writer of the current stream. An older writer sees that it has been replaced.
        self._writer: _Writer | None = None

    def has_written(self, count: int) -> bool:
        """Whether a stream has taken that many of the items that were put."""
        return self._written >= count

    def open_run(self, lane: int) -> None:
        """Makes `words` and `reals` those of that lane. The caller holds `lock`."""
        self._close_run()
        self.run_lane = lane
        self._wake_writer(False)

    def put(self, item: worker_pb2.Item, flush: bool | None) -> None:
        """With `flush` it leaves at once, and else soon. With None, the caller must see to that."""
        data = item.SerializeToString()
        self.put_framed(field_header(ITEMS_FIELD, len(data)) + data, flush)

    def write_now(self) -> None:
        """Like `flush`, but writes on this thread if that takes no waiting, and wakes no other."""
        with self.lock:
            if self.run_lane:
                self._close_run()
            writer, items = self._writer, self._items
            if writer is None or not items:
                return
            connection = writer.connection
            small = len(items) <= _ITEMS_AT_ONCE and sum(map(len, items)) <= _BYTES_AT_ONCE
            if connection is None or writer.writing or writer.unfinished or not small:
                self._wake_writer(True)
                return
            try:
                frames = self._take_back() if self._first_taken else []
                while self._items:
                    frames.append(self._seal())
                self.count_bytes(sum(map(len, frames)))
                writer.unfinished = not connection.send_now(map(writer.encode, frames))
                writer.overtaken = self._woken
            except BaseException:
                connection.shutdown()  # The next stream sends the frames again.
                raise
            if writer.unfinished:
                self._wake_writer(True)
            else:
                self._note_written(self.count)

    def queued_bytes(self) -> int:
        with self.lock:
            self._close_run()
            return sum(map(len, self._items))

    def take_or_write(self, most_bytes: int) -> bytes:
        """What is queued, as a frame for a bundle. If that cannot be, it is written instead."""
        with self.lock:
            fits = 0 < self.queued_bytes() <= min(most_bytes, _FRAME_BYTES)
            if not (fits and self.numbered and all(type(each) is bytes for each in self._items)):
                self.write_now()
                return b""
            self._first_taken = self._first_taken or self._sequence + 1
            frame = self._seal()
            assert isinstance(frame, bytes)
            self._note_written(self.count - len(self._items))
            return frame

    def put_framed(self, framed: bytes | BulkChunk, flush: bool | None) -> None:
        with self.lock:
            if self.run_lane:
                self._close_run()
            if not self._closed:
                self._held_bytes += len(framed)
                self.count += 1
                self._items += (framed,)
                if flush is not None:
                    self._wake_writer(flush)
            elif isinstance(framed, BulkChunk):
                framed.released.resolve(None)

    def flush(self) -> None:
        with self.lock:
            self._close_run()
            self._wake_writer(True)

    def wait_for_room(self) -> None:
        while True:
            with self.lock:
                if self._held_bytes < WINDOW_BYTES or self._closed:
                    return
                room = self._room = self._room or Promise()
                self._wake_writer(True)
            room.wait(WAIT_SLICE)

    def wait_until_written(self, timeout: float) -> None:
        """Until what has been put so far has left this process, if there is a stream for it."""
        wanted = self.count
        while self._written < wanted:
            with self.lock:
                if self._written >= wanted or self._writer is None:
                    return
                writing = self._writing = self._writing or Promise()
                self._wake_writer(True)
            if not writing.wait(timeout):
                return

    def has_received(self, sequence: int) -> bool:
        return 0 < sequence <= self._received

    def is_next(self, sequence: int) -> bool:
        return sequence == self._received + 1

    def accept(self, sequence: int, acknowledged: int, size: int) -> bool:
        """Takes note of an incoming frame, and says whether its items are new."""
        with self.lock:
            while self._unacknowledged and self._unacknowledged[0][0] <= acknowledged:
                frame = self._unacknowledged[0][1]
                size_sent = len(frame)
                self._held_bytes -= size_sent  # With no call between the two, for Ctrl-C.
                del self._unacknowledged[0]
                if type(frame) is BulkChunk:
                    frame.released.resolve(None)
            if self._room is not None:
                self._free(0)
            if not sequence:
                return True
            if sequence <= self._received:
                return False
            self._received = sequence
            self._owed_bytes += size
            if self._owed_bytes >= _ACKNOWLEDGE_BYTES:
                self._wake_writer(True)
            return True

    def attach(
        self,
        hello: worker_pb2.Hello | None,
        connection: FrameSocket | None = None,
        bare: bool = True,
    ) -> tuple[object, Iterator[Any]]:
        """Gives a new stream its frames, starting with those not acknowledged, and its ticket.

        They are `Outgoing` for a socket, and else bytes.
        """
        with self.lock:
            if self._writer is not None and self._writer.connection is not None:
                self._writer.connection.shutdown()  # Its reader may be in the middle of a frame.
            self.detach(self._writer)
            writer = _Writer(connection, bare and connection is not None)
            self._writer, self._woken, self.detached_since = writer, False, None
            self._wake_writer(True)
            first: list[bytes | BulkChunk] = [frame for _, frame in self._unacknowledged]
            if hello is not None:
                greeting = worker_pb2.Frame(hello=hello, acknowledged=self._received)
                first.insert(0, greeting.SerializeToString())
        return writer, self._frames(writer, first)

    def detach(self, ticket: object) -> bool:
        """Ends that stream's frames. False if another stream has taken its place."""
        with self.lock:
            if self._writer is None or self._writer is not ticket:
                return False
            self._writer.wake()
            self._writer, self.detached_since = None, time.monotonic()
            return True

    def finish(self) -> None:
        """Ends the stream's frames once all that is queued has been written."""
        with self.lock:
            self._finishing = True
            self._wake_writer(True)

    def disown(self) -> None:
        """For a forked child, which shares the stream with its parent, and must not write to it."""
        self._writer, self._closed = None, True

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._close_run()
            for held in (*self._items, *(frame for _, frame in self._unacknowledged)):
                if isinstance(held, BulkChunk):
                    held.released.resolve(None)
            self._items.clear()
            self._unacknowledged.clear()
            self._free(self._held_bytes)
            self.detach(self._writer)

    def _frames(self, writer: _Writer, first: list[bytes | BulkChunk]) -> Iterator[Outgoing]:
        while first:
            yield writer.encode(first.pop(0))
        writer.writing = False
        linger, dozing = _LINGER, False
        while not self._closed:
            if dozing:
                writer.wait(timeout=_LONGEST_LINGER)
            else:
                busy = writer.is_woken()
                writer.wait()
                linger = min(2 * linger, _LONGEST_LINGER) if busy and not self._urgent else _LINGER
                if not self._urgent and self._writer is writer:
                    writer.wait(timeout=linger)
            with self.lock:
                if self._writer is not writer:
                    return
                # While other threads write for themselves, it looks in now and then. To be woken
                # for each item, only to find that it has left, would cost them more.
                if dozing := writer.overtaken and not self._urgent:
                    writer.overtaken = False
                    writer.wait(blocking=False)
                    continue
                self._close_run()
                if self._first_taken and self._items:
                    first = self._take_back()
                frame = self._seal()
                writer.wait(blocking=False)
                self._woken = self._urgent = False
                if self._items:
                    self._wake_writer(True)
                last = self._finishing and not self._items
                sealed = self.count - len(self._items)
                writer.writing = bool(frame) or writer.unfinished
            while first:
                yield writer.encode(first.pop(0))
            if frame:
                self.count_bytes(len(frame))
                yield writer.encode(frame)
            elif writer.writing:
                yield None
            del frame
            with self.lock:
                if writer.writing:
                    writer.writing = writer.unfinished = False
                self._note_written(sealed)
            if last:
                return

    def _take_back(self) -> list[bytes | BulkChunk]:
        """The frames that bundles may not have delivered. None may be written ahead of them."""
        first, self._first_taken = self._first_taken, 0
        return [frame for sequence, frame in self._unacknowledged if sequence >= first]

    def _note_written(self, count: int) -> None:
        self._written, writing, self._writing = max(count, self._written), self._writing, None
        if writing is not None:
            writing.resolve(None)

    def _seal(self) -> bytes | BulkChunk:
        self._close_run()
        items, pieces, size = self._items, list[bytes](), 0
        if items and isinstance(bulk := items[0], BulkChunk):
            self._sequence, self._owed_bytes = self._sequence + 1, 0
            bulk.frame.sequence, bulk.frame.acknowledged = self._sequence, self._received
            del items[0]  # With no call between the two, for Ctrl-C.
            self._unacknowledged += ((self._sequence, bulk),)
            return bulk
        for piece in items:
            if size >= _FRAME_BYTES or not isinstance(piece, bytes):
                break
            pieces.append(piece)
            size += len(piece)
        taken = len(pieces)  # A signal's handler or a finalizer may put more meanwhile.
        if not self.numbered:
            del items[:taken]
            self._free(size)
            return b"".join(pieces)
        if not pieces and self._owed_bytes < _ACKNOWLEDGE_BYTES:
            return b""
        self._owed_bytes = 0
        if not pieces:
            return worker_pb2.Frame(acknowledged=self._received).SerializeToString()
        sequence = self._sequence + 1
        numbers = worker_pb2.Frame(sequence=sequence, acknowledged=self._received)
        frame = b"".join((numbers.SerializeToString(), *pieces))
        added = len(frame) - size
        # No call stands between these, so Ctrl-C can neither lose the items nor repeat them.
        self._sequence = sequence
        del items[:taken]
        self._held_bytes += added
        self._unacknowledged += ((sequence, frame),)
        return frame

    def _close_run(self) -> None:
        if self.words:
            run = worker_pb2.OpRun(words=self.words, reals=self.reals)
            data = worker_pb2.Item(lane=self.run_lane, run=run).SerializeToString()
            framed = field_header(ITEMS_FIELD, len(data)) + data
            # No call stands between these, so Ctrl-C can neither lose the run nor repeat it.
            self._held_bytes += len(framed)
            self.words, self.reals = [], []
            self._items += () if self._closed else (framed,)
        self.run_lane = 0

    def _wake_writer(self, urgent: bool) -> None:
        # An urgent one always wakes it, in case Ctrl-C came after an earlier one set the flags.
        if self._writer is not None and (urgent or not self._woken):
            self._woken, self._urgent = True, urgent
            self._writer.wake()

    def _free(self, size: int) -> None:
        self._held_bytes -= size
        if self._room is not None and self._held_bytes < WINDOW_BYTES:
            room, self._room = self._room, None
            room.resolve(None)
