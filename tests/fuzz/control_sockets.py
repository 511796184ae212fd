"""Whatever a worker's other process writes, a request is whole or fails, and leaks no descriptor.

The messages are pickles, which both ends trust. So no input is unpickled here.
"""

import contextlib
import os
import pickle
import socket
import struct
import threading
import types
from unittest import mock

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.errors import OpmeshError
from opmesh_worker.ipc import control
from tests.fuzz import mutation

ROUNDS = 20
_ERROR = common_pb2.Error(code=14, message="gone").SerializeToString()
SEEDS = [
    b"\1" + struct.pack("!I", 5) + b"hello",
    b"\2" + struct.pack("!I", len(_ERROR) | 1 << 31) + _ERROR,
    b"\0" + struct.pack("!I", 1 << 31),
]
mutate = mutation.of_bytes


def check(data):
    """Its first byte says how many descriptors come with a request."""
    before, loaded = set(os.listdir("/proc/self/fd")), []
    codec = types.SimpleNamespace(dumps=pickle.dumps, loads=loaded.append)
    ours, theirs = control.datagram_pair()
    with ours, theirs, mock.patch.object(control, "pickle", codec):
        _request(control.ControlSocket(ours), theirs, sum(data[:1]) % 4, data[1:])
        _answer(control.ControlSocket(ours), theirs, data[1:])
    assert all(data[5 : 5 + len(each)] == each for each in loaded)
    assert set(os.listdir("/proc/self/fd")) <= before


def _request(ours, theirs, count, data):
    line, their_line = socket.socketpair()
    with line, their_line:
        socket.send_fds(theirs, [b"stray"], [line.fileno()] * count)
        their_line.sendall(data)
    with contextlib.suppress(OSError):
        if (request := ours.accept()) is not None:
            with request, request.attached or contextlib.nullcontext():
                pass


def _answer(ours, theirs, data):
    def answer():
        _, (fd,), _, _ = socket.recv_fds(theirs, 100, 1)
        with socket.socket(fileno=fd) as line, contextlib.suppress(OSError):
            line.recv(100)
            line.sendall(data)

    (thread := threading.Thread(target=answer)).start()
    with contextlib.suppress(OSError, OpmeshError):
        ours.ask("question")
    thread.join()
