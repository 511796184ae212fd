"""Two ends of a link, joined by hand so that frames can be lost and repeated at will."""

import random

import pytest
import torch

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.tensors import codec
from opmesh_runtime.transport.link import Link


def numbered(number):
    return worker_pb2.Item(cancel=worker_pb2.Cancel(request=number))


@pytest.fixture
def ends():
    return Link(common_pb2.Endpoint()), Link(common_pb2.Endpoint())


@pytest.mark.parametrize("seed", range(10))
def test_items_arrive_once_and_in_order_however_streams_break(ends, seed):
    sender, receiver = ends
    chance, arrived = random.Random(seed), []
    receiver.handler = lambda item: arrived.append(item.cancel.request)
    _, frames = sender.outbox.attach(None)
    for number in range(1, 200):
        sender.send(numbered(number), flush=True)
        frame = next(frames)
        if chance.random() < 0.3:  # The frame is lost with its stream.
            _, frames = sender.outbox.attach(None)
        else:
            receiver.receive(frame)
        while len(arrived) < number:
            receiver.receive(next(frames))
        if chance.random() < 0.2:
            _, greeting = receiver.outbox.attach(worker_pb2.Hello())
            sender.receive(next(greeting))
    assert arrived == list(range(1, 200))


def test_a_repeated_frame_is_counted_once(ends):
    (_, receiver), sizes = ends, []
    receiver.count_bytes = sizes.append
    frame = worker_pb2.Frame(sequence=1, items=[numbered(1)]).SerializeToString()
    receiver.receive(frame)
    receiver.receive(frame)
    assert sizes == [len(frame)]


def test_a_large_tensor_goes_ahead_in_chunks_and_is_copied_at_once(ends):
    sender, receiver = ends
    tensor = torch.arange(1_400_000.0)
    message = codec.Encoder(sender.ship).tensor(tensor)
    expected, _ = tensor.clone(), tensor.zero_()
    _, frames = sender.outbox.attach(None)
    sender.outbox.finish()
    sizes = [receiver.receive(frame) or len(frame) for frame in frames]
    assert not message.data
    assert sum(size > 1 << 20 for size in sizes) == 3
    assert torch.equal(codec.decode(message, receiver.transfers.claim), expected)


def test_the_end_of_a_link_fails_pending_and_later_requests(ends):
    link, _ = ends
    pending = link.request(numbered(1))
    link.end(UnavailableError("gone", "/job:worker/replica:0/task:1"))
    for request in (pending, link.request(numbered(2))):
        with pytest.raises(UnavailableError) as raised:
            request.result()
        assert raised.value.task == "/job:worker/task:1"
