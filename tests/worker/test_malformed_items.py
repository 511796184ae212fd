"""Malformed items on an `Enqueue` stream: each fails alone, or ends only that stream."""

import itertools
import queue
import random

import pytest

from opmesh_protos.v1 import worker_pb2 as pb
from opmesh_protos.v1.tensor_pb2 import Tensor, TensorMeta, Value
from opmesh_runtime.base import limits
from tests.coordinator.harness import Stage
from tests.worker.caller import (
    EXHAUSTED,
    INVALID,
    LONG,
    NOT_FOUND,
    Caller,
    assert_says,
    frame,
    nested,
    opening,
    wrapped,
)


def chunk(transfer=1, **fields):
    return pb.Item(chunk=pb.Chunk(transfer=transfer, **fields))


def put_of(size):
    shipped = Tensor(meta=TensorMeta(dtype="uint8", shape=[size]), transfer=1)
    return pb.Item(lane=1, put=pb.Put(id=5, tensor=shipped))


def operation(name, *args):
    return pb.Item(lane=1, operation=pb.Operation(name=name, args=args))


def signature(*args, **fields):
    return pb.Item(signature={"id": 1, "operation": {"name": "aten::neg", "args": args}, **fields})


FAILING_ITEMS = {
    "an unknown op": ([operation("aten::nothing")], NOT_FOUND, "has no op"),
    "a long op": ([operation(LONG)], NOT_FOUND, "has no op"),
    "an unknown operand": ([operation("aten::neg", {"handle": {"id": 9}})], NOT_FOUND, "handle 9"),
    "an unknown handle": ([pb.Item(lane=1, fetch={"id": 9})], NOT_FOUND, "handle 9"),
    "an unknown function": ([pb.Item(call={"name": LONG})], NOT_FOUND, "was not sent"),
    "a long device": (
        [pb.Item(lane=2, open_lane={"device": LONG}), pb.Item(lane=2, sync={})],
        INVALID,
        "1,024 characters",
    ),
    "deep lists": ([operation("aten::neg", Value.FromString(nested(9)))], INVALID, "nest 8 deep"),
    "an unknown transfer": ([put_of(4)], INVALID, "have not all come"),
    "a short transfer": ([chunk(size=1 << 39, data=b"x"), put_of(4)], INVALID, "not all come"),
    "a huge chunk": ([chunk(size=1 << 50)], EXHAUSTED, "no room"),
    "another size": ([chunk(size=2, data=b"xx"), put_of(1 << 30)], INVALID, "but 2 were sent"),
    "a transfer over the cap": (
        [chunk(size=1 << 36, data=bytes(1 << 20)), put_of(1 << 36)],
        EXHAUSTED,
        "no room",
    ),
    "the largest transfer": (
        [chunk(size=(1 << 64) - 1, data=b"x"), put_of(1)],
        EXHAUSTED,
        "no room",
    ),
    "a result over the cap": (
        [operation("aten::zeros", {"list": {"values": [{"integer": 1 << 36}]}})],
        EXHAUSTED,
        "allocate memory",
    ),
    "a value that no frame can hold": (
        [
            pb.Item(
                lane=1,
                operation={
                    "name": "aten::empty.memory_format",
                    "args": [{"list": {"values": [{"integer": 1 << 27}]}}],
                    "outputs": [5],
                },
            ),
            pb.Item(lane=1, fetch={"id": 5}),
        ],
        EXHAUSTED,
        "256 MiB",
    ),
}


@pytest.mark.parametrize("name", FAILING_ITEMS)
def test_a_bad_item_fails_alone(caller, name):
    (*before, last), code, words = FAILING_ITEMS[name]
    last.request = 1
    replies = caller.replies(*before, last, pb.Item(request=2, sync={}))
    assert_says((replies[1].error.code, replies[1].error.message), code, words)
    assert not replies[2].HasField("error")


def run(*words):
    return pb.Item(lane=1, run={"words": words})


BREACHES = {
    "no message": (lambda: b"\xff" * 64, INVALID, "Frame is malformed"),
    "deep nesting": (lambda: wrapped(nested(5000), 4, 6, 2), INVALID, "nests over 100 deep"),
    "an unknown lane": (lambda: frame(pb.Item(lane=9, sync={})), INVALID, "9 is not"),
    "a lane twice": (lambda: opening()[1], INVALID, "pick a new id"),
    "an unknown signature": (lambda: frame(run(7, 1)), INVALID, "lacks a signature"),
    "too few words": (lambda: frame(signature(tensors=1 << 20), run(1, 2)), INVALID, "cut short"),
    "too few reals": (lambda: frame(signature(reals=1), run(1, 2)), INVALID, "cut short"),
    "many operands": (lambda: frame(signature(tensors=1 << 31)), INVALID, "1,048,576 operands"),
    "a huge signature id": (lambda: frame(signature(id=1 << 31)), INVALID, "out of range"),
    "a long chunk": (lambda: frame(chunk(size=1, data=b"xx")), INVALID, "was sent more"),
    "memory that was never offered": (
        lambda: frame(chunk(size=1 << 31, shared={"size": 1 << 31})),
        INVALID,
        "not accepted",
    ),
    "many unfinished transfers": (
        lambda: frame(
            *(chunk(n, size=8 << 20, data=b"x") for n in range(limits.MAX_UNFINISHED_TRANSFERS + 1))
        ),
        EXHAUSTED,
        "16,384 unfinished transfers",
    ),
    "many items": (lambda: wrapped(b"", 4) * (8 << 20), EXHAUSTED, "2,097,152 fields"),
    "many sizes": (lambda: wrapped(b"\1" * (16 << 20), 4, 8, 2, 1, 2), EXHAUSTED, "fields"),
}


@pytest.mark.parametrize("name", BREACHES)
def test_a_breach_ends_its_stream_and_no_other(caller, name):
    make, code, words = BREACHES[name]
    frames = queue.SimpleQueue()
    bystander = caller.start("Worker/Enqueue", iter(frames.get, None))
    try:
        frames.put(opening()[0])
        next(bystander)
        assert_says(caller.refusal("Worker/Enqueue", *opening(), make()), code, words)
        frames.put(frame(pb.Item(request=1, sync={})))
        assert pb.Frame.FromString(next(bystander)).items[0].request == 1
    finally:
        frames.put(None)
    assert list(bystander) == []


@pytest.mark.slow
def test_too_many_lanes_end_their_stream(tmp_path):
    """With no cap, since the scheduler decides how many threads it takes to close them."""
    lanes = frame(*(pb.Item(lane=2 + n, open_lane={}) for n in range(limits.MAX_LANES)))
    with Stage(tmp_path) as stage:
        caller = Caller(stage, cap=False)
        refusal = caller.refusal("Worker/Enqueue", *opening(), lanes)
        assert_says(refusal, EXHAUSTED, "16,384 open lanes")
        assert not caller.replies(pb.Item(request=1, sync={}))[1].HasField("error")


def test_a_declared_size_does_not_even_reserve_memory(caller):
    """If it did, these would fill the cap, and the last value would find no room."""
    sizes = [1 << bits for bits in range(31, 21, -1) for _ in range(8)]
    declared = [chunk(2 + n, size=size, data=b"x" * (n % 2)) for n, size in enumerate(sizes)]
    data = random.randbytes(8 << 20)
    cuts = [0, 1, 1000, 3 << 20, len(data)]
    parts = [chunk(size=len(data), data=data[a:b]) for a, b in itertools.pairwise(cuts)]
    fetch = pb.Item(lane=1, request=1, fetch={"id": 5})
    assert caller.replies(*declared, *parts, put_of(len(data)), fetch)[1].value.tensor.data == data
