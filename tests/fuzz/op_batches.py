"""A frame ends its link as a breach of the protocol, or each of its requests gets one reply.

It runs on a real engine that has no cluster. `_tame` keeps it to harmless ops on small tensors.
"""

import contextlib
import itertools
import logging
import struct
import warnings
from logging.handlers import BufferingHandler

from google.protobuf.message import DecodeError

from opmesh_protos.v1 import common_pb2, tensor_pb2
from opmesh_protos.v1 import worker_pb2 as pb
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.devices.configuration import cpus
from opmesh_runtime.engine.engine import Engine
from tests.fuzz import mutation

# None has a result that is larger than its inputs, broadcast.
OPS = [
    f"aten::{name}"
    for name in (
        *("neg", "add.Tensor", "add_.Scalar", "add.out", "mul.Scalar", "mm", "sum", "t", "max.dim"),
        *("select.int", "unbind.int", "_foreach_neg", "_local_scalar_dense", "clone", "rand_like"),
    )
]
_UNKNOWN_OP = "aten::nothing"
# These wait for another party, or reach outside the process.
_LEFT_OUT = ("send", "receive", "wait_for", "collective", "offer")
_UNANSWERED = ("reply", "output", "collective_control")
_LARGEST_SIZE, _MOST_DIMENSIONS = 8, 3
_PATIENCE = 60.0
# The frame's own link has no id, as a bare stub's has none. Its bundles may bring this one frames.
_OTHER_LINK = 7

_MATRIX = {"dtype": "float32", "shape": [2, 2]}
_VALUE = {"meta": _MATRIX, "data": struct.pack("<4f", 1, 2, 3, 4)}
_START = [pb.Item(lane=1, open_lane={}), pb.Item(lane=1, put={"id": 1, "tensor": _VALUE})]
_ONE = {"handle": {"id": 1}}
_GROUP = {"id": 1, "members": [{"endpoint": {"incarnation": 1}}] * 2}


def _op(name, *args, **fields):
    return pb.Item(lane=1, operation={"name": f"aten::{name}", "args": args, **fields})


def _signature(id, name, *args, outputs=1, **counts):
    operation = {"name": f"aten::{name}", "args": [{"tensor_operand": 0}, *args]}
    fields = {"operation": operation, "tensors": 1, "outputs": [_MATRIX] * outputs, **counts}
    return pb.Item(signature={"id": id, **fields})


def _bundle(sequence, *children):
    call = pb.Item(lane=1, call={"function": b"f"})
    frame = pb.Frame(sequence=sequence, items=[*_START, pb.Item(function={"digest": b"f"}), call])
    fields = {"link": _OTHER_LINK, "requests": [4], "reply_bytes": 99, "children": children}
    return pb.Bundle(process={"incarnation": 1}, frame=frame.SerializeToString(), **fields)


SEEDS = [
    pb.Frame(items=[*_START, *items]).SerializeToString(deterministic=True)
    for items in (
        [
            _signature(1, "mul.Scalar", {"real_operand": 0}, reals=1),
            _signature(2, "add_.Scalar", {"integer_operand": 0}, integers=1, outputs=0),
            pb.Item(lane=1, run={"words": [1, 1, 2, 2, 2, 7, 3, 1, 2, 3, 0, 1], "reals": [2, 3]}),
            pb.Item(lane=1, fetch={"id": 3}),
        ],
        [
            _op("add.Tensor", _ONE, {"tensor": _VALUE}, kwargs={"alpha": {"real": 2}}, outputs=[2]),
            _op("add.out", _ONE, _ONE, kwargs={"out": {"handle": {"id": 2}}}),
            _op("_foreach_neg", {"list": {"values": [_ONE, _ONE]}}),
            _op("max.dim", _ONE, {"integer": 0}, outputs=[3, 4]),
            _op("sum", _ONE, kwargs={"dtype": {"dtype": "float64"}}),
        ],
        [
            pb.Item(chunk={"transfer": 1, "size": 16, "data": bytes(4)}),
            pb.Item(chunk={"transfer": 1, "size": 16, "data": bytes(12)}),
            pb.Item(lane=1, put={"id": 2, "tensor": {"meta": _MATRIX, "transfer": 1}}),
            pb.Item(retain={"ids": [2]}),
            pb.Item(release={"ids": [2, 2]}),
            pb.Item(delivery={"key": 1, "tensor": _VALUE}),
        ],
        [
            _op("mm", _ONE, {"handle": {"id": 9}}, outputs=[2]),
            _op("add_.Scalar", _ONE, {"integer": 1}),
            pb.Item(reported={"failures": [1]}),
            pb.Item(lane=1, sync={}),
            pb.Item(lane=1, close_lane={"cancel": True}),
            pb.Item(sync={}),
        ],
        [
            pb.Item(trace={"action": 1, "serial": 1, "limit": 9}),
            pb.Item(seed={"seed": 1, "serial": 1}),
            pb.Item(lane=1, replay={"ticket": 1}),
            _op("rand_like", _ONE),
            pb.Item(function={"digest": b"f", "parcel": {"slots": [{"tensor": _VALUE}]}}),
            pb.Item(lane=1, call={"function": b"f", "captures": [_ONE]}),
            pb.Item(cancel={"request": 8}),
            pb.Item(trace={"action": 2, "serial": 1}),
        ],
        [
            pb.Item(eras={"current": 1, "aborted_below": 1, "abort": {"code": 1}}),
            *(
                pb.Item(collective_control={"announcement": {"group": _GROUP, **member}})
                for member in ({"ticket": 1}, {"ticket": 2, "rank": 1}, {"ticket": 3})
            ),
            pb.Item(collective_control={"withdrawal": {"ticket": 3, "waited": {"seconds": 1}}}),
            pb.Item(collective_control={"retirement": {"group": _GROUP, "breaks": True}}),
        ],
        [pb.Item(bundle=_bundle(1)), pb.Item(bundle=_bundle(1)), pb.Item(go_direct={})],
        [pb.Item(bundle=_bundle(3, _bundle(1, _bundle(2)), pb.Bundle(process={"incarnation": 2})))],
    )
]
mutate = mutation.of_message(
    pb.Frame,
    [
        *OPS,
        *[
            "float32",
            "int64",
            "bool",
            "complex64",
            "strided",
            "channels_last",
            "CPU:1",
            "alpha",
            "out",
            "self",
        ],
        "",
    ],
)
_context_ids = itertools.count(100)


def check(data):
    try:
        frame = pb.Frame.FromString(data)
    except DecodeError:
        return
    wanted = _tame(frame)
    complaints = BufferingHandler(capacity=1 << 20)
    complaints.setLevel(logging.ERROR)
    logging.getLogger("opmesh_runtime").addHandler(complaints)
    engine = _engine()
    try:
        with warnings.catch_warnings(action="ignore"):
            link, answered = _exchange(engine.context, frame, len(wanted))
            error = link.error
            assert not complaints.buffer, complaints.format(complaints.buffer[0])
            if error is None:
                assert sorted(answered) == wanted
            else:
                refusals = InvalidArgumentError | ResourceExhaustedError | UnimplementedError
                assert isinstance(error, refusals), error
    finally:
        engine.close(FailedPreconditionError("The input has been run."))
        logging.getLogger("opmesh_runtime").removeHandler(complaints)


def _exchange(context, frame, count):
    context.links.serve(pb.Hello(link=_OTHER_LINK))
    link, answered, done = context.links.serve(pb.Hello()), [], Promise()

    def take(item, flush=False):
        item.SerializeToString()
        answered.extend([item.request] if item.HasField("reply") else [])
        if len(answered) >= count:
            done.resolve(None)

    link.outbox.put = take
    link.ended.on_done(lambda _: done.resolve(None))
    link.receive(frame.SerializeToString())
    assert done.wait(_PATIENCE), f"only the requests {answered} were answered"
    return link, answered


def _tame(frame, sequence=0):
    """Returns the numbers of the requests that must be answered."""
    items = [item for item in frame.items if item.WhichOneof("kind") not in _LEFT_OUT]
    frame.CopyFrom(pb.Frame(sequence=sequence, items=[*items, pb.Item(sync={})]))
    for number, item in enumerate(frame.items, 1):
        item.request = 0 if item.WhichOneof("kind") in _UNANSWERED else number
    for part in list(mutation.parts(frame)):
        match part:
            case pb.Operation():
                part.name, part.library = part.name if part.name in OPS else _UNKNOWN_OP, ""
            case tensor_pb2.Tensor():
                sizes = part.meta.shape[:_MOST_DIMENSIONS]
                part.meta.shape[:] = [min(size, _LARGEST_SIZE) for size in sizes]
            case pb.Call() | pb.Release():
                part.ClearField("after")
                if isinstance(part, pb.Call):
                    part.ClearField("gates")
            case pb.Bundle() if part.frame:
                with contextlib.suppress(DecodeError):
                    inner = pb.Frame.FromString(part.frame)
                    _tame(inner, inner.sequence)
                    part.frame = inner.SerializeToString()
            case common_pb2.Endpoint():
                part.address = ""
    return [item.request for item in frame.items if item.request]


def _engine():
    """Its runner unpickles nothing."""
    endpoint = common_pb2.Endpoint(task="/job:worker/replica:0/task:0", incarnation=1)
    return Engine(
        endpoint,
        common_pb2.Context(id=next(_context_ids)),
        lambda: cpus(2),
        lambda call: pb.Reply(),
    )
