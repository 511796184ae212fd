"""The worker's RPCs, driven with the generated stubs alone: no opmesh client, and no torch."""

import secrets
import struct

import grpc
import pytest

from opmesh_protos.v1 import collective_pb2, common_pb2, coordinator_pb2, coordinator_pb2_grpc
from opmesh_protos.v1 import worker_pb2 as pb
from opmesh_protos.v1 import worker_pb2_grpc as rpc
from opmesh_protos.v1.tensor_pb2 import Handle, Tensor, TensorMeta, Value

Code = grpc.StatusCode


@pytest.fixture
def auth(services):
    return {"metadata": [("authorization", f"Bearer {services.token}")], "timeout": 60}


@pytest.fixture
def workers(services, auth):
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(services.address, options) as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        view = next(stub.Watch(coordinator_pb2.WatchRequest(), **auth))
    channels = [grpc.insecure_channel(task.endpoint.address, options) for task in view.tasks]
    yield [rpc.WorkerStub(channel) for channel in channels]
    for channel in channels:
        channel.close()


@pytest.fixture
def context(workers, auth):
    context = common_pb2.Context(id=secrets.randbits(62) + 1)
    for worker in workers:
        worker.OpenContext(pb.OpenContextRequest(context=context), **auth)
    yield context
    for worker in workers:
        worker.CloseContext(pb.CloseContextRequest(context=context.id), **auth)


def floats(*values, shape=None):
    meta = TensorMeta(dtype="float32", shape=shape or [len(values)])
    return Tensor(meta=meta, data=struct.pack(f"<{len(values)}f", *values))


def read(tensor):
    return [value for (value,) in struct.iter_unpack("<f", tensor.data)]


def handle(id):
    return Value(handle=Handle(id=id))


def enqueue(worker, context, auth, *items):
    """Sends the items in lane 1, and returns the replies by request number."""
    opening = pb.Item(lane=1, open_lane=pb.OpenLane(device="CPU:0"))
    frames = [pb.Frame(hello=pb.Hello(context=context)), pb.Frame(items=[opening, *items])]
    answers = list(worker.Enqueue(iter(frames), **auth))
    return {item.request: item.reply for frame in answers for item in frame.items}


def test_enqueue_runs_ops_in_order_and_keeps_handles_for_the_context(workers, context, auth):
    product = pb.Operation(name="aten::mm", args=[handle(10), handle(10)], outputs=[11])
    increment = pb.Operation(name="aten::add_.Scalar", args=[handle(11), Value(integer=1)])
    replies = enqueue(
        workers[0],
        context,
        auth,
        pb.Item(lane=1, put=pb.Put(id=10, tensor=floats(1, 2, 3, 4, shape=[2, 2]))),
        pb.Item(lane=1, operation=product),
        pb.Item(lane=1, operation=increment),
        pb.Item(lane=1, release=pb.Release(ids=[10])),
        pb.Item(lane=1, request=1, fetch=pb.Fetch(id=11)),
        pb.Item(lane=1, request=2, fetch=pb.Fetch(id=10)),
    )
    assert read(replies[1].value.tensor) == [8, 11, 16, 23]
    assert replies[2].error.code == Code.NOT_FOUND.value[0]
    request = pb.RemoteCallRequest(function="aten::sum", args=[handle(11)], context=context.id)
    assert read(workers[0].RemoteCall(request, **auth).result.tensor) == [58]


def test_enqueue_runs_packed_ops_by_signature(workers, context, auth):
    operands = [Value(tensor_operand=0), Value(real_operand=0)]
    signature = pb.Signature(
        id=1,
        operation=pb.Operation(name="aten::mul.Scalar", args=operands),
        tensors=1,
        reals=1,
        outputs=[TensorMeta(dtype="float32", shape=[2])],
    )
    replies = enqueue(
        workers[0],
        context,
        auth,
        pb.Item(signature=signature),
        pb.Item(lane=1, put=pb.Put(id=10, tensor=floats(1, 2))),
        pb.Item(lane=1, run=pb.OpRun(words=[1, 10, 11, 1, 11, 12, 0, 11], reals=[3, 0.5])),
        pb.Item(lane=1, request=1, fetch=pb.Fetch(id=12)),
    )
    assert read(replies[1].value.tensor) == [1.5, 3]


def test_a_failed_op_poisons_its_output_and_leaves_the_stream_open(workers, context, auth):
    replies = enqueue(
        workers[0],
        context,
        auth,
        pb.Item(lane=1, put=pb.Put(id=10, tensor=floats(1, 2, shape=[3]))),
        pb.Item(lane=1, operation=pb.Operation(name="aten::neg", args=[handle(10)], outputs=[11])),
        pb.Item(lane=1, request=1, fetch=pb.Fetch(id=11)),
        pb.Item(lane=1, put=pb.Put(id=12, tensor=floats(5))),
        pb.Item(lane=1, request=2, fetch=pb.Fetch(id=12)),
    )
    assert "needs 12 bytes" in replies[1].error.message
    assert read(replies[2].value.tensor) == [5]


@pytest.mark.parametrize(
    "item",
    [
        pb.Item(),
        pb.Item(lane=9, fetch=pb.Fetch(id=1)),
        pb.Item(lane=1, run=pb.OpRun(words=[5, 1])),
        pb.Item(chunk=pb.Chunk(transfer=1, size=1, data=b"too much")),
    ],
)
def test_a_breach_of_the_protocol_ends_the_stream_with_a_status(workers, context, auth, item):
    with pytest.raises(grpc.RpcError) as raised:
        enqueue(workers[0], context, auth, item)
    assert raised.value.code() == Code.INVALID_ARGUMENT


def test_remote_call_runs_an_op_on_inline_values(workers, auth):
    request = pb.RemoteCallRequest(
        function="aten::add.Tensor",
        args=[Value(tensor=floats(1, 2)), Value(tensor=floats(10, 20))],
        kwargs={"alpha": Value(integer=2)},
    )
    assert read(workers[0].RemoteCall(request, **auth).result.tensor) == [21, 42]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"function": "aten::no_such_op"}, Code.NOT_FOUND),
        ({"function": "unpublished"}, Code.NOT_FOUND),
        ({"function": "aten::neg", "context": 5}, Code.NOT_FOUND),
        ({"function": "aten::neg", "device": "GPU:3"}, Code.INVALID_ARGUMENT),
        ({"function": "aten::neg", "args": [Value(text="x")]}, Code.INVALID_ARGUMENT),
        (
            {"function": "aten::neg", "args": [Value(tensor=floats(1, shape=[1 << 40]))]},
            Code.INVALID_ARGUMENT,
        ),
    ],
)
def test_remote_call_refuses_with_a_status(workers, auth, fields, code):
    with pytest.raises(grpc.RpcError) as raised:
        workers[0].RemoteCall(pb.RemoteCallRequest(**fields), **auth)
    assert raised.value.code() == code


def test_collective_reduce_sums_over_workers(workers, context, auth):
    spec = collective_pb2.CollectiveSpec(group_size=2, group_key=1, instance_key=1)
    calls = [
        worker.CollectiveReduce.future(
            pb.CollectiveReduceRequest(context=context.id, spec=spec, input=floats(x, 10 * x)),
            **auth,
        )
        for worker, x in zip(workers, (1, 2), strict=False)
    ]
    assert [read(call.result().result) for call in calls] == [[3, 30]] * 2
