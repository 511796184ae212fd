"""Links over real sockets, which break in the middle of frames, and on which Ctrl-C can strike."""

import contextlib
import itertools
import random
import signal
import socket
import sys
import threading

import pytest
import torch

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.tensors import codec, raw
from opmesh_runtime.transport import reader, transfers
from opmesh_runtime.transport.frame_socket import Finished, FrameSocket
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.reader import read_stream
from tests.support import eventually

CREDENTIALS = Credentials("0123456789abcdef" * 4)


class Pair:
    """A caller, and a server that keeps what it is sent. A stream that ends is replaced."""

    def __init__(self, secure=False):
        self.caller, self.server = Link(common_pb2.Endpoint()), Link(common_pb2.Endpoint())
        self.server.handler, self.taken, self.streams = self._take, [], 0
        self._secure, self._keeper = secure, threading.Thread(target=self._keep_up)
        self._keeper.start()
        eventually(lambda: self.caller.reader and self.server.reader)

    def ask(self, number, tensor=None):
        item = worker_pb2.Item(lane=number, put=worker_pb2.Put())
        if tensor is not None:
            item.put.tensor.CopyFrom(codec.Encoder(self.caller.ship).tensor(tensor))
        request = self.caller.request(item, flush=None)
        self.caller.hurry(request)
        return request

    def cut(self):
        self._ends[0].shutdown()

    def close(self):
        for link in (self.caller, self.server):
            link.end(ConnectionError())
        eventually(lambda: self.cut() or not self._keeper.is_alive())

    def _take(self, item):
        has = item.put.HasField("tensor")
        tensor = codec.decode(item.put.tensor, self.server.transfers.claim) if has else None
        self.taken.append((item.lane, tensor))
        self.server.reply_at_once(item.request, None)

    def _keep_up(self):
        while self.caller.error is None:
            self._ends = [FrameSocket(each) for each in socket.socketpair()]
            tls = CREDENTIALS.dialling("anywhere"), (CREDENTIALS.serving(False), None)
            sides = zip((self.caller, self.server), self._ends, tls, strict=True)
            readers = [threading.Thread(target=self._carry, args=side) for side in sides]
            self.streams += 1
            for thread in readers:
                thread.start()
            for thread in readers:
                thread.join()

    def _carry(self, link, end, tls):
        with end, contextlib.suppress(OSError, Finished), contextlib.ExitStack() as cleanup:
            if self._secure:
                end.start_tls(*tls)
            ticket, frames = link.outbox.attach(worker_pb2.Hello(), end)
            cleanup.callback(link.outbox.detach, ticket)
            threading.Thread(target=end.send_each, args=[frames], daemon=True).start()
            read_stream(link, end)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_tensors_arrive_whole_once_and_in_order_however_sockets_break(secure, monkeypatch):
    monkeypatch.setenv("OPMESH_SHARED_MEMORY", "0")
    chance = random.Random(secure)
    lengths = [6 << 20, *(int(2 ** chance.uniform(0, 21)) for _ in range(40))]
    with contextlib.closing(Pair(secure)) as pair:
        for number, length in enumerate(lengths):
            tensor = torch.arange(number, number + length, dtype=torch.int32)
            (cutter := threading.Timer(chance.random() * length / 1e9, pair.cut)).start()
            request = pair.ask(number, tensor)
            tensor.zero_()
            request.result()
            cutter.join()
        assert pair.streams > 10
        assert [number for number, _ in pair.taken] == list(range(len(lengths)))
        for (number, tensor), length in zip(pair.taken, lengths, strict=True):
            assert torch.equal(tensor, torch.arange(number, number + length, dtype=torch.int32))


def test_ctrl_c_at_any_point_of_a_request_neither_loses_nor_repeats_an_item():
    def interrupt_at(point):
        points = itertools.count()

        def profile(frame, event, _):
            # Python looks for signals as a function begins, and after a call into C.
            if event in ("call", "c_return") and next(points) == point:
                raise KeyboardInterrupt

        return profile

    with contextlib.closing(Pair()) as pair:
        strikes = 0
        for point in range(120):
            request = pair.caller.request(worker_pb2.Item(lane=2 * point, put={}), flush=None)
            try:
                sys.setprofile(interrupt_at(point))
                pair.caller.hurry(request)
            except KeyboardInterrupt:
                strikes += 1
            finally:
                sys.setprofile(None)
            pair.ask(2 * point + 1).result()
        assert strikes > 30
        assert [number for number, _ in pair.taken] == list(range(240))


def test_an_item_is_kept_wherever_in_a_write_a_signals_handler_puts_it():
    def put_at(point):
        points = itertools.count()

        def profile(frame, event, _):
            if event in ("call", "c_return") and next(points) == point:
                pair.caller.send(worker_pb2.Item(lane=2 * point + 1, put={}), flush=True)
                sent.append(2 * point + 1)

        return profile

    with contextlib.closing(Pair()) as pair:
        sent = []
        for point in range(40):
            request = pair.caller.request(worker_pb2.Item(lane=2 * point, put={}), flush=None)
            sent.append(2 * point)
            sys.setprofile(put_at(point))
            pair.caller.outbox.write_now()
            sys.setprofile(None)
            request.result()
        pair.ask(0).result()
        assert [number for number, _ in pair.taken] == [*sent, 0]


def test_a_signals_handler_can_use_the_link_that_its_thread_is_reading(monkeypatch):
    def handle(*_):
        answered.append(pair.ask(2).wait(10))
        pair.server.reply(request.id)

    def take(item):
        if item.lane == 1:
            eventually(lambda: pair.caller.reader._waiting)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        else:
            pair.server.reply(item.request)

    monkeypatch.setattr(reader, "_MILLISECONDS", 500)
    answered, before = [], signal.signal(signal.SIGUSR1, handle)
    with contextlib.ExitStack() as cleanup, contextlib.closing(Pair()) as pair:
        cleanup.callback(signal.signal, signal.SIGUSR1, before)
        pair.ask(0).result()
        eventually(lambda: is_free(pair.caller.reader._turn))
        pair.server.handler = take
        request = pair.caller.request(worker_pb2.Item(lane=1, put={}), flush=None)
        pair.caller.hurry(request)
        request.result()
    assert answered == [True]


def is_free(lock):
    return lock.acquire(blocking=False) and not lock.release()


def test_a_forked_childs_copy_of_a_link_writes_nothing():
    link, (ours, theirs) = Link(common_pb2.Endpoint()), socket.socketpair()
    with FrameSocket(ours) as end, theirs:
        writer, _ = link.outbox.attach(None, end)
        writer.writing = False
        link.request(worker_pb2.Item(put={}), flush=None)
        link.disown(ConnectionError())
        link.hurry(link.request(worker_pb2.Item(put={}), flush=None))
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("allowed", [True, False])
def test_a_very_large_tensor_is_read_where_it_lies_if_the_system_allows(allowed, monkeypatch):
    reads, read_process = [], transfers.read_process
    monkeypatch.setattr(
        transfers, "read_process", lambda *a: reads.append(a) or (allowed and read_process(*a))
    )
    tensor = torch.arange(9 << 20, dtype=torch.int32)
    with contextlib.closing(Pair()) as pair:
        for number in range(2):
            pair.ask(number, tensor).result()
            assert torch.equal(pair.taken.pop()[1], tensor)
    assert len(reads) == 1 + allowed


def test_a_frozen_tensor_is_not_copied_to_be_sent():
    link, tensor = Link(common_pb2.Endpoint()), raw.freeze(torch.zeros(2, 20_000))
    codec.Encoder(link.ship).tensor(tensor[1])
    codec.Encoder(link.ship).tensor(tensor[1].clone())
    lent, copied = (bulk.data for bulk in link.outbox._items)
    tensor.fill_(1)
    assert any(lent) and not any(copied)
