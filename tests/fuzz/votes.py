"""What a process says on a fast path between hosts is refused, or read alike in any pieces."""

import struct

from opmesh_runtime.collectives.backends.socket_fast_path import VoteStream
from tests.fuzz import mutation


def _message(kind, signature=b"", data=b""):
    return struct.pack("!BBHI", kind, 0, len(signature), len(data)) + signature + data


SEEDS = [
    _message(0, b"key", b"data") + _message(2) + _message(1) + _message(0, b"empty"),
    _message(3) + _message(1) + _message(4) + _message(0, b"key", bytes(40)) + _message(5),
]
mutate = mutation.of_bytes


def _read(data, step):
    stream = VoteStream()
    stream.next_round()
    try:
        for start in range(0, len(data), step):
            stream.feed(data[start : start + step])
    except ValueError:
        return None
    assert sum(len(vote.signature) + len(vote.data) for vote in stream.votes) <= len(data)
    return list(stream.votes), stream.behind, stream.at_the_leader, stream.left


def check(data):
    assert _read(data, 1) == _read(data, 7) == _read(data, len(data) + 1)
