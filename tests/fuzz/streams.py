"""A socket's bytes give a link whole items and tensors, or end the stream or the link by name."""

import contextlib
import socket
import struct
import threading

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.worker_pb2 import Chunk, Frame, Item
from opmesh_runtime.base.errors import InternalError
from opmesh_runtime.transport.frame_socket import Finished, FrameSocket
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.reader import read_stream
from tests.fuzz import mutation


def _message(message, flags=0):
    return struct.pack("!I", message.ByteSize() | flags) + message.SerializeToString()


def _chunk(sequence, transfer, size, bulk_bytes=0, data=b""):
    item = Item(chunk=Chunk(transfer=transfer, size=size, data=data))
    return _message(Frame(sequence=sequence, items=[item], bulk_bytes=bulk_bytes))


SEEDS = [
    _chunk(1, 1, 5, bulk_bytes=5) + b"hello" + _message(Frame(sequence=2, items=[Item(sync={})])),
    _chunk(1, 1, 6, data=b"abc") + _chunk(2, 1, 6, bulk_bytes=3) + b"def",
    (_chunk(1, 2, 2, bulk_bytes=2) + b"hi") * 2 + _message(Frame(acknowledged=7)),
    _message(Frame()) + _message(common_pb2.Error(code=14, message="gone"), 1 << 31),
]
mutate = mutation.of_bytes


def check(data):
    link, (ours, theirs) = Link(common_pb2.Endpoint()), socket.socketpair()

    def feed():
        with theirs, contextlib.suppress(OSError):
            theirs.sendall(data)

    (feeder := threading.Thread(target=feed)).start()
    with FrameSocket(ours) as connection, contextlib.suppress(ConnectionError, Finished):
        read_stream(link, connection)
    feeder.join()
    assert not isinstance(link.error, InternalError)
    assert link.reader is None
    for whole in link.transfers._complete.values():
        assert whole.size <= len(data)
        assert whole.buffer is None or whole.buffer.numel() == whole.size
