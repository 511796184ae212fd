"""The sending half of a link: batches items into frames, and keeps them until they are received."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base.promise import Promise

#: How long an item waits for others to share its frame, in seconds.
_LINGER = 0.001
# While items keep coming and nobody waits, that doubles up to this. Each frame costs the issuing
# thread about ten ops' time, in hand-offs of the GIL.
_LONGEST_LINGER = 0.004
_FRAME_BYTES = 1 << 20
#: Bytes that may be queued or unacknowledged before a large transfer has to wait.
_WINDOW_BYTES = 16 << 20
# The receiver acknowledges unasked after this much, which must be well below the window.
_ACKNOWLEDGE_BYTES = 1 << 20
_WRITTEN_AT_ONCE = 64 << 10

#: Returns once the stream has taken the frame, or has ended.
Write = Callable[[bytes], object]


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


class _Writer:
    """The state of one stream's writer, and the signal that wakes it now or at its next wait.

    Only one thread at a time may wake it.

    It is a bare lock because `SimpleQueue.get` can overlook a timeout as short as the linger.
    """

    def __init__(self, write: Write | None) -> None:
        #: If other threads may write to the stream, how. They take turns with its writer.
        self.write, self.writing = write, threading.Lock()
        self.writing.acquire()  # The first frames are the writer's.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self.wait = self._asleep.acquire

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
        self._items: deque[bytes] = deque()
        self._unacknowledged: deque[tuple[int, bytes]] = deque()
        self._held_bytes = 0
        self._room: Promise[None] | None = None
        self._written = 0  # Of `count`, how many a stream has taken.
        self._writing: Promise[None] | None = None
        self._sequence = 0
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

    def put(self, item: worker_pb2.Item, flush: bool) -> None:
        data = item.SerializeToString()
        self.put_framed(field_header(ITEMS_FIELD, len(data)) + data, flush)

    def put_and_write(self, item: worker_pb2.Item) -> None:
        """Like `put`, but saves two hand-offs between threads where the stream is free.

        It may wait for the stream, so it is not for a reader, nor for a holder of `lock`.
        """
        data, writer = item.SerializeToString(), self._writer
        framed = field_header(ITEMS_FIELD, len(data)) + data
        small = len(data) <= _WRITTEN_AT_ONCE
        if not (small and writer and writer.write and writer.writing.acquire(blocking=False)):
            self.put_framed(framed, flush=True)
            return
        try:
            with self.lock:
                if self._writer is not writer or self._items or self.words:
                    self.put_framed(framed, flush=True)
                    return
                self._held_bytes += len(framed)
                self.count += 1
                self._items.append(framed)
                frame, sealed = self._seal(), self.count
            self.count_bytes(len(frame))
            writer.write(frame)
            self._note_written(sealed)
        finally:
            writer.writing.release()

    def put_framed(self, framed: bytes, flush: bool) -> None:
        with self.lock:
            if self.run_lane:
                self._close_run()
            if not self._closed:
                self._held_bytes += len(framed)
                self.count += 1
                self._items += (framed,)
                self._wake_writer(flush)

    def flush(self) -> None:
        with self.lock:
            self._close_run()
            self._wake_writer(True)

    def wait_for_room(self) -> None:
        while True:
            with self.lock:
                if self._held_bytes < _WINDOW_BYTES or self._closed:
                    return
                room = self._room = self._room or Promise()
            room.wait()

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

    def accept(self, sequence: int, acknowledged: int, size: int) -> bool:
        """Takes note of an incoming frame, and says whether its items are new."""
        with self.lock:
            while self._unacknowledged and self._unacknowledged[0][0] <= acknowledged:
                self._free(len(self._unacknowledged.popleft()[1]))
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
        self, hello: worker_pb2.Hello | None, write: Write | None = None
    ) -> tuple[object, Iterator[bytes]]:
        """Gives a new stream its frames, starting with those not acknowledged, and its ticket."""
        with self.lock:
            self.detach(self._writer)
            writer = _Writer(write)
            self._writer, self._woken, self.detached_since = writer, False, None
            self._wake_writer(True)
            first = [frame for _, frame in self._unacknowledged]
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

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._close_run()
            self._items.clear()
            self._unacknowledged.clear()
            self._free(self._held_bytes)
            self.detach(self._writer)

    def _frames(self, writer: _Writer, first: list[bytes]) -> Iterator[bytes]:
        while first:
            yield first.pop(0)
        writer.writing.release()
        linger = _LINGER
        while not self._closed:
            busy = writer.is_woken()
            writer.wait()
            linger = min(2 * linger, _LONGEST_LINGER) if busy and not self._urgent else _LINGER
            if not self._urgent and self._writer is writer:
                writer.wait(timeout=linger)
            with writer.writing:
                with self.lock:
                    if self._writer is not writer:
                        return
                    frame = self._seal()
                    writer.wait(blocking=False)
                    self._woken = self._urgent = False
                    if self._items:
                        self._wake_writer(True)
                    last = self._finishing and not self._items
                    sealed = self.count - len(self._items)
                if frame:
                    self.count_bytes(len(frame))
                    yield frame
                del frame
                self._note_written(sealed)
            if last:
                return

    def _note_written(self, count: int) -> None:
        with self.lock:
            self._written, writing, self._writing = count, self._writing, None
        if writing is not None:
            writing.resolve(None)

    def _seal(self) -> bytes:
        self._close_run()
        pieces: list[bytes] = []
        size = 0
        while self._items and size < _FRAME_BYTES:
            pieces.append(self._items.popleft())
            size += len(pieces[-1])
        if not self.numbered:
            self._free(size)
            return b"".join(pieces)
        if not pieces and self._owed_bytes < _ACKNOWLEDGE_BYTES:
            return b""
        self._owed_bytes = 0
        if not pieces:
            return worker_pb2.Frame(acknowledged=self._received).SerializeToString()
        self._sequence += 1
        numbers = worker_pb2.Frame(sequence=self._sequence, acknowledged=self._received)
        frame = b"".join((numbers.SerializeToString(), *pieces))
        self._held_bytes += len(frame) - size
        self._unacknowledged.append((self._sequence, frame))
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
        if self._room is not None and self._held_bytes < _WINDOW_BYTES:
            room, self._room = self._room, None
            room.resolve(None)
