"""The calls that need no link: values in, values out."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from opmesh._functions import published
from opmesh_protos.v1 import common_pb2, tensor_pb2, worker_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.base.promise import current_token, on_cancel
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.engine.failures import Skipped
from opmesh_runtime.engine.ops import CompiledOp
from opmesh_runtime.engine.randomness import RandomStream
from opmesh_runtime.tensors import codec, faults, values


def call(
    engine: Engine, request: worker_pb2.RemoteCallRequest | worker_pb2.CollectiveReduceRequest
) -> worker_pb2.RemoteCallResponse | worker_pb2.CollectiveReduceResponse:
    """The current token is the RPC's. The context's end cancels it too."""
    token = current_token.get()
    assert token is not None
    with on_cancel(engine.context.token, token.cancel):
        if isinstance(request, worker_pb2.RemoteCallRequest):
            return _remote_call(engine, request)
        return _collective_reduce(engine, request)


def _remote_call(
    engine: Engine, request: worker_pb2.RemoteCallRequest
) -> worker_pb2.RemoteCallResponse:
    device = engine.device(request.device)
    context = engine.context if request.context else None
    with _visit(device, request.function):
        run = _run_op if "::" in request.function else _run_published
        result = run(engine, context, device, request)
    encoder = codec.Encoder(for_grpc=True)

    def inline(value: Any) -> tensor_pb2.Value:
        if not isinstance(value, torch.Tensor):
            raise values.unsupported(value)
        return tensor_pb2.Value(tensor=encoder.tensor(value))

    return worker_pb2.RemoteCallResponse(result=values.encode(result, inline))


def _collective_reduce(
    engine: Engine, request: worker_pb2.CollectiveReduceRequest
) -> worker_pb2.CollectiveReduceResponse:
    device = engine.device(request.device)
    tensor = codec.decode(request.input)
    with _visit(device, "CollectiveReduce"):
        result = engine.collectives.run(device.name, request.spec, device.adopt(tensor))
    return worker_pb2.CollectiveReduceResponse(result=codec.Encoder().tensor(result))


def _run_op(
    engine: Engine, context: Context | None, device: Device, request: worker_pb2.RemoteCallRequest
) -> Any:
    operation = worker_pb2.Operation(
        name=request.function, args=request.args, kwargs=request.kwargs
    )
    signature = worker_pb2.Signature(operation=operation)
    compiled = CompiledOp(signature, None, engine.endpoint.task, common_pb2.Versions())
    operands = [_read(context, id) for id in compiled.handles]
    stream = context.random_stream(device) if context else RandomStream(device, False)
    started = time.perf_counter()
    try:
        return compiled.run(operands, device, stream)
    except Exception as exception:
        raise faults.classify(exception, f"{compiled.name} on {device.name}") from None
    finally:
        engine.metrics.ran_ops(1, started)


def _run_published(
    engine: Engine, context: Context | None, device: Device, request: worker_pb2.RemoteCallRequest
) -> Any:
    function = published.find(engine, device.name, request.function)

    def argument(kind: str, value: tensor_pb2.Value) -> Any:
        if kind == "tensor":
            return device.adopt(codec.decode(value.tensor))
        if kind == "handle":
            return device.adopt(_read(context, value.handle.id))
        if kind == "own_device":
            return device.torch_device
        raise InvalidArgumentError(f"An argument is a {kind}, which has no place there.")

    args = [values.decode(value, argument) for value in request.args]
    kwargs = {name: values.decode(value, argument) for name, value in request.kwargs.items()}
    thread = threading.get_ident()
    engine.running[thread] = request.function, device.name, 0, thread, time.perf_counter()
    try:
        with engine.metrics.call_seconds.time():
            return function(*args, **kwargs)
    except (OpmeshError, torch.OutOfMemoryError):
        raise
    except Exception as exception:
        summary = "".join(traceback.format_exception_only(exception)).strip()
        raise OpmeshError(f"{request.function} on {device.name} raised {summary}") from None
    finally:
        del engine.running[thread]


def _read(context: Context | None, id: int) -> torch.Tensor:
    if context is None:
        raise InvalidArgumentError("Arguments that hold handles need a context.")
    try:
        return context.read(id, None)
    except Skipped as skipped:
        raise error_codec.from_proto(skipped.failure.error) from None


@contextlib.contextmanager
def _visit(device: Device, what: str) -> Iterator[None]:
    try:
        with device.visit(None):
            yield
    except torch.OutOfMemoryError as exception:
        raise faults.classify(exception, f"{what} on {device.name}") from None
