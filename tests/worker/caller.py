"""Calls real services that run under a memory cap, with whatever bytes a test gives it."""

import re
import resource
import secrets
from pathlib import Path

import grpc
import pytest

from opmesh_protos.v1 import worker_pb2 as pb
from opmesh_protos.v1.common_pb2 import Context
from opmesh_protos.v1.tensor_pb2 import Tensor, TensorMeta, Value
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.transport.outbox import field_header
from tests.coordinator.harness import CREDENTIALS, PATIENCE

Code = grpc.StatusCode
INVALID, EXHAUSTED, NOT_FOUND = Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED, Code.NOT_FOUND
# The cap is on what is reserved, which includes 8 MiB of stack for each thread.
RESERVED, RESIDENT = 4 << 30, 256 << 20
LONG = "x" * (1 << 20)


def memory(service, kind):
    text = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(rf"{kind}:\s*(\d+) kB", text)[1]) << 10


class Caller:
    def __init__(self, stage, cap=True):
        coordinator = stage.service("coordinator", "--listen=127.0.0.1:0").wait_ready()
        worker = stage.service("worker", f"--coordinator={coordinator.address}").wait_ready()
        self.worker, self._resident, self._channels = worker, {}, {}
        for service, names in ((coordinator, ("Coordinator", "Groups")), (worker, ("Worker",))):
            if cap:
                most = memory(service, "VmData") + RESERVED
                resource.prlimit(service.process.pid, resource.RLIMIT_DATA, (most, most))
            self._resident[service] = memory(service, "VmHWM")
            channel = stage.enter_context(open_channel(service.address, CREDENTIALS))
            self._channels.update(dict.fromkeys(names, channel))

    def start(self, method, requests):
        """On the wire, a call of any shape is a stream. A request may be given as bytes."""
        call = self._channels[method.partition("/")[0]].stream_stream(f"/opmesh.v1.{method}")
        wire = (r if isinstance(r, bytes) else r.SerializeToString() for r in requests)
        return call(wire, metadata=CREDENTIALS.metadata, timeout=PATIENCE)

    def call(self, method, *requests):
        return list(self.start(method, requests))

    def refusal(self, method, *requests):
        with pytest.raises(grpc.RpcError) as raised:
            self.call(method, *requests)
        return raised.value.code(), raised.value.details()

    def replies(self, *items):
        frames = map(pb.Frame.FromString, self.call("Worker/Enqueue", *opening(), frame(*items)))
        return {item.request: item.reply for each in frames for item in each.items}

    def open_context(self):
        context = new_context()
        self.call("Worker/OpenContext", pb.OpenContextRequest(context=context))
        return context.id

    def assert_well(self):
        """Each test has its own allowance, since what earlier ones freed may not be reused."""
        assert self.call("Worker/RemoteCall", op_call("aten::neg", Value(tensor=tensor([1], 4))))
        assert self.call("Coordinator/GetRevision", b"")
        for service, resident in self._resident.items():
            self._resident[service] = memory(service, "VmHWM")
            assert self._resident[service] - resident < RESIDENT
            assert "Traceback" not in service.log, service.log


def new_context(**fields):
    return Context(id=secrets.randbits(62) + 1, **fields)


def frame(*items):
    return pb.Frame(items=items)


def opening():
    return pb.Frame(hello={"context": new_context()}), frame(pb.Item(lane=1, open_lane={}))


def tensor(shape, size=0, dtype="float32", **meta):
    return Tensor(meta=TensorMeta(dtype=dtype, shape=shape, **meta), data=bytes(size))


def op_call(name, *args, **fields):
    return pb.RemoteCallRequest(function=name, args=args, **fields)


def wrapped(data, *numbers):
    """The bytes as the innermost of nested fields, whose numbers go from the outside in."""
    for number in reversed(numbers):
        data = field_header(number, len(data)) + data
    return data


def nested(depth):
    return wrapped(b"", *(Value.LIST_FIELD_NUMBER, 1) * depth)


def assert_says(found, code, words):
    assert found[0] in (code, code.value[0]), found
    assert re.search(words, found[1]), found
    assert len(found[1]) < 4096
