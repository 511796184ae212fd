"""Malformed requests to each RPC of both services, from the generated stubs."""

import pytest
from google.protobuf.duration_pb2 import Duration

from opmesh_protos.v1 import coordinator_pb2 as cpb
from opmesh_protos.v1 import groups_pb2 as gpb
from opmesh_protos.v1 import worker_pb2 as pb
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_protos.v1.common_pb2 import Context
from opmesh_protos.v1.tensor_pb2 import Tensor, TensorMeta, Value
from opmesh_runtime.base import limits
from tests.worker.caller import (
    EXHAUSTED,
    INVALID,
    LONG,
    NOT_FOUND,
    Code,
    assert_says,
    nested,
    new_context,
    op_call,
    tensor,
    wrapped,
)

SERVICES = {
    service.name: service
    for module in (pb, cpb, gpb)
    for service in module.DESCRIPTOR.services_by_name.values()
}


def sparse(shape, indices, values):
    meta = TensorMeta(dtype="float32", shape=shape, sparse=True)
    return Tensor(meta=meta, indices=indices, values=values, coalesced=True)


BAD_TENSORS = {
    "too few bytes": (tensor([3], 8), "needs 12 bytes, but 8"),
    "too many bytes": (tensor([1], 8), "needs 4 bytes, but 8"),
    "a size that fits in memory": (tensor([1 << 28], 4), "needs 1073741824 bytes"),
    "a huge size": (tensor([1 << 50], 4), "but 4 were sent"),
    "elements that overflow": (tensor([1 << 32, 1 << 32]), "too large"),
    "bytes that overflow": (tensor([1 << 62]), "but 0 were sent"),
    "an empty shape that overflows": (tensor([0, 1 << 62, 1 << 62]), "too large"),
    "a negative size": (tensor([-1, -1], 4), "No tensor has shape"),
    "a negative stride": (tensor([2], 8, strides=[-1]), "No tensor has shape"),
    "a negative offset": (tensor([2], 8, offset=-1), "No tensor has shape"),
    "a huge stride": (tensor([2], 8, strides=[1 << 28]), "does not fill its bytes"),
    "a huge offset": (tensor([2], 8, offset=1 << 40), "does not fill its bytes"),
    "overlaps": (tensor([1 << 28], 4, strides=[0]), "does not fill its bytes"),
    "many dimensions": (tensor([1] * 100_000, 4), "64 dimensions"),
    "many strides": (tensor([1], 4, strides=[1] * 100_000), "64 dimensions"),
    "an unknown dtype": (tensor([1], 4, LONG), "Unknown dtype"),
    "nothing": (Tensor(coalesced=True), "Unknown dtype"),
    "an index out of range": (
        sparse([0], tensor([1, 1], 8, "int64"), tensor([1], 4)),
        "sparse tensor is malformed",
    ),
    "entries with no bytes": (
        sparse([0], tensor([0, 1 << 27], 0, "int64"), tensor([1 << 27, 0])),
        "no indices for its entries",
    ),
}


@pytest.mark.parametrize("name", BAD_TENSORS)
def test_a_bad_tensor_is_refused_by_every_rpc_that_takes_one(caller, name):
    bad, words = BAD_TENSORS[name]
    called = op_call("aten::neg", Value(tensor=bad))
    assert_says(caller.refusal("Worker/RemoteCall", called), INVALID, words)
    spec = CollectiveSpec(group_size=2)
    reduced = pb.CollectiveReduceRequest(context=caller.open_context(), spec=spec, input=bad)
    assert_says(caller.refusal("Worker/CollectiveReduce", reduced), INVALID, words)
    negation = pb.Operation(name="aten::neg", args=called.args)
    for item in (pb.Item(put={"id": 5, "tensor": bad}), pb.Item(operation=negation)):
        item.lane = item.request = 1
        error = caller.replies(item)[1].error
        assert_says((error.code, error.message), INVALID, words)


def reduction(**spec):
    return pb.CollectiveReduceRequest(spec={"group_size": 2, **spec}, input=tensor([1], 4))


def register(**fields):
    # Port 0 is no address, so nothing could be dialled even if a check let this through.
    given = {"job": "w", "incarnation": 1, "process": 1, "address": "127.0.0.1:0", **fields}
    return cpb.RegisterRequest(**given)


def update(**server_def):
    return cpb.UpdateServerDefRequest(server_def=server_def)


def join(size=2, **fields):
    return gpb.JoinRequest(**{"spec": {"group_size": size}, "member": {"device": "d"}, **fields})


TOO_LONG = (INVALID, "1,024 characters")
BAD_REQUESTS = [
    ("Worker/Enqueue", b"", INVALID, "must hold a Hello"),
    ("Worker/Enqueue", pb.Frame(hello={"link": 1}), INVALID, "must not be 0"),
    ("Worker/Enqueue", pb.Frame(hello={"sender": {"task": LONG}}), *TOO_LONG),
    ("Worker/RemoteCall", op_call("aten::nothing"), NOT_FOUND, "has no op"),
    ("Worker/RemoteCall", op_call("::\0."), NOT_FOUND, "has no op"),
    ("Worker/RemoteCall", op_call("nothing"), NOT_FOUND, "Nothing is published"),
    ("Worker/RemoteCall", op_call("aten::neg"), INVALID, "aten::neg"),
    ("Worker/RemoteCall", op_call("aten::neg", context=9), NOT_FOUND, "no context 9"),
    ("Worker/RemoteCall", op_call("aten::neg", {"handle": {"id": 9}}), INVALID, "need a context"),
    ("Worker/RemoteCall", op_call("aten::neg", {"real_operand": 9}), INVALID, "has no place"),
    ("Worker/RemoteCall", op_call(LONG), *TOO_LONG),
    ("Worker/RemoteCall", op_call("aten::neg", device="/" * (1 << 20)), *TOO_LONG),
    *(
        ("Worker/RemoteCall", wrapped(b"aten::neg", 1) + wrapped(nested(depth), 3), INVALID, "nest")
        for depth in (9, 48, 49, 50, 51, 5000)
    ),
    (
        "Worker/RemoteCall",
        op_call(
            "aten::expand",
            {"tensor": tensor([1], 4)},
            {"list": {"values": [{"integer": 1 << 28}]}},
        ),
        EXHAUSTED,
        "256 MiB",
    ),
    ("Worker/CollectiveReduce", pb.CollectiveReduceRequest(context=9), NOT_FOUND, "no context 9"),
    ("Worker/CollectiveReduce", reduction(group_size=-1), INVALID, "at least 1"),
    ("Worker/CollectiveReduce", reduction(group_size=1 << 62), INVALID, "at most 1,048,576"),
    ("Worker/CollectiveReduce", reduction(kind=99), INVALID, "only all-reduces"),
    ("Worker/CollectiveReduce", reduction(op="nothing"), INVALID, "unknown op"),
    ("Worker/CollectiveReduce", reduction(timeout={"seconds": -1}), INVALID, "negative timeout"),
    ("Worker/CollectiveReduce", reduction(devices=[LONG]), *TOO_LONG),
    *(
        (method, kind(context=context), INVALID, words)
        for method, kind in (
            ("Worker/OpenContext", pb.OpenContextRequest),
            ("Coordinator/Attach", cpb.AttachRequest),
        )
        for context, words in (
            (Context(), "must not be 0"),
            (Context(id=9, lease=Duration(seconds=-1)), "must not be negative"),
            (Context(id=9, lease=Duration(seconds=1 << 62)), "s at most"),
            (Context(id=9, namespace=LONG), "1,024 characters"),
        )
    ),
    ("Coordinator/Register", register(incarnation=0), INVALID, "is 0"),
    ("Coordinator/Register", register(index=1 << 31), INVALID, "999999999 at most"),
    (
        "Coordinator/Register",
        register(devices=[{"type": "CPU", "count": 1 << 20}]),
        INVALID,
        "1024",
    ),
    ("Coordinator/Register", register(devices=[{"type": "CPU", "count": 1}] * 999), *TOO_LONG),
    ("Coordinator/Register", register(job=LONG), *TOO_LONG),
    ("Coordinator/Register", register(versions={"torch": LONG}), *TOO_LONG),
    ("Coordinator/UpdateServerDef", b"", INVALID, "no server_def"),
    ("Coordinator/UpdateServerDef", update(jobs={LONG: {}}), INVALID, "not a job name"),
    ("Coordinator/UpdateServerDef", update(jobs={"w": {"tasks": {0: LONG}}}), *TOO_LONG),
    ("Coordinator/UpdateServerDef", update(device_filters={"w": {"devices": [LONG]}}), *TOO_LONG),
    (
        "Coordinator/UpdateServerDef",
        update(jobs={"w": {"tasks": dict.fromkeys(range(limits.MAX_TASKS + 1), "")}}),
        INVALID,
        "65,536 tasks",
    ),
    ("Coordinator/Summon", cpb.SummonRequest(context=9, worker={"task": LONG}), *TOO_LONG),
    ("Groups/Join", join(0), INVALID, "at least 1"),
    ("Groups/Join", join(1 << 62), INVALID, "at most 1,048,576"),
    ("Groups/Join", join(formed={}), INVALID, "must have members"),
    ("Groups/Join", join(namespace=LONG), *TOO_LONG),
    ("Groups/Join", join(member={"device": LONG}), *TOO_LONG),
    ("Groups/Join", wrapped(b"\1" * (8 << 20), 4, 2), EXHAUSTED, "2,097,152 fields"),
    ("Groups/StoreSet", gpb.StoreSetRequest(value=bytes(2 << 20)), INVALID, "1,048,576 bytes"),
    ("Groups/StoreSet", gpb.StoreSetRequest(key={"name": LONG}), *TOO_LONG),
    ("Groups/StoreSet", gpb.StoreSetRequest(key={"namespace": LONG}), *TOO_LONG),
    ("Groups/StoreGet", gpb.StoreGetRequest(key={"name": LONG}), *TOO_LONG),
]


@pytest.mark.parametrize(
    ("method", "bad", "code", "words"), BAD_REQUESTS, ids=[f"{r[0]} {r[3]}" for r in BAD_REQUESTS]
)
def test_a_bad_request_is_refused(caller, method, bad, code, words):
    if isinstance(bad, pb.CollectiveReduceRequest) and not bad.context:
        bad.context = caller.open_context()
    assert_says(caller.refusal(method, bad), code, words)


@pytest.mark.parametrize("service", SERVICES)
def test_every_rpc_refuses_bytes_that_are_no_message(caller, service):
    for method in SERVICES[service].methods:
        refusal = caller.refusal(f"{service}/{method.name}", b"\x0a\xff\xff\xff\xff\x07")
        assert_says(refusal, INVALID, f"{method.input_type.name} is malformed")


def test_the_longest_lease_leaves_the_status_readable(caller):
    context = new_context(lease=Duration(seconds=limits.MAX_LEASE_SECONDS))
    attachment = caller.start("Coordinator/Attach", [cpb.AttachRequest(context=context)])
    next(attachment)
    attachment.cancel()
    [status] = map(cpb.GetStatusResponse.FromString, caller.call("Coordinator/GetStatus", b""))
    assert context.lease in [each.context.lease for each in status.contexts]
    assert [task.alive for task in status.tasks] == [True]


def test_a_huge_reason_for_leaving_is_cut_short(caller):
    error = {"code": Code.ABORTED.value[0], "message": LONG, "task": LONG, "python_class": LONG}
    caller.call("Groups/Leave", gpb.LeaveRequest(withdrawal={"ticket": 77, "error": error}))
    assert_says(caller.refusal("Groups/Join", join(ticket=77)), Code.ABORTED, "xxx")
