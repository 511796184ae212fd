"""Runs ops in a lane, and decides which of them a failure skips."""

from __future__ import annotations

import time
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from opmesh_protos.v1 import tensor_pb2, worker_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine import spans
from opmesh_runtime.engine.failures import Failure, Skipped
from opmesh_runtime.engine.lane import LaneRunner
from opmesh_runtime.engine.program import CompiledOp
from opmesh_runtime.tensors import faults, values


def run_packed(
    lane: LaneRunner, compiled_ops: dict[int, CompiledOp], run: worker_pb2.OpRun
) -> None:
    """The hot path: every eager op passes through this loop, so it is written flat."""
    context = lane.context
    table, tainted, token = context.table, context.failures.tainted, lane.token
    tensors, device, stream = table.tensors, lane.device, lane.stream
    plain = device.plain
    find = tensors.__getitem__
    words, reals = list(run.words), list(run.reals)
    at = real_at = count = 0
    started = time.perf_counter()
    timed = context.recorder and spans.TimedOps(context.recorder, lane, compiled_ops)
    by_id, advance = timed or compiled_ops, (timed or lane).advance
    while at < len(words):
        if not words[at]:
            table.release(words[at + 1])
            at += 2
            continue
        compiled = by_id[words[at]]
        numbers_at = at + 1 + compiled.tensors
        ids = words[at + 1 : numbers_at]
        at = numbers_at + compiled.integers + 1
        first = words[at - 1]
        real_at += compiled.reals
        try:
            if lane.failures or tainted or token.error:
                _check(lane, compiled, ids)
            try:
                operands: list[Any] = [*map(find, ids)]
            except KeyError:
                operands = _read_all(lane, compiled, ids)
            if compiled.integers:
                operands += words[numbers_at : at - 1]
            if compiled.reals:
                operands += reals[real_at - compiled.reals : real_at]
            if compiled.proven and plain:
                tensors[first] = compiled.run(operands, device, stream)
            else:
                compiled.store(compiled.run(operands, device, stream), first, tensors, device)
            del operands
        except Exception as exception:
            _fail(lane, compiled, ids, range(first, first + compiled.outputs), exception)
        count += 1
        advance()
    if count:
        context.engine.metrics.ran_ops(count, started)
    if real_at > len(reals):
        raise IndexError("The run has too few reals.")


def run_single(lane: LaneRunner, compiled: CompiledOp, outputs: Sequence[int], answer: bool) -> Any:
    """Runs an `Operation`, and returns its reply."""
    context = lane.context
    started = time.perf_counter()
    try:
        _check(lane, compiled, compiled.handles)
        operands = _read_all(lane, compiled, compiled.handles)
        result = compiled.run(operands, lane.device, lane.stream)
        written = {compiled.handles[index]: operands[index] for index in compiled.written}
        made = [t for t in compiled.schema.outputs(result) if isinstance(t, torch.Tensor)]
        if answer and not outputs:
            first = random_id()
            outputs = range(first, first + len(made))
        if len(outputs) != len(made):
            raise InvalidArgumentError(f"it gave {len(made)} tensors for {len(outputs)} ids")
        kept = dict(zip(outputs, made, strict=True))
        for tensor in (*made, *written.values()):
            lane.device.hold(tensor)
        reply = _describe(lane.device, compiled, result, kept, written)
        for id, tensor in kept.items():
            # An op may return its own argument, but each handle must have a shape of its own.
            with lane.device.tracing():
                own = tensor if tensor.is_sparse else tensor.detach()
            lane.device.assume(own, lane.device.describe(tensor))
            lane.device.hold(own)
            context.table.tensors[id] = own
        return reply
    except Exception as exception:
        failure = _fail(lane, compiled, compiled.handles, outputs, exception)
        return worker_pb2.Reply(error=failure.error)
    finally:
        context.engine.metrics.ran_ops(1, started)


def failure_of(lane: LaneRunner, exception: Exception, what: str, id: int = 0) -> Failure:
    """Puts in force the failure that an item's exception stands for."""
    if isinstance(exception, Skipped):
        return lane.apply_failure(exception.failure)
    if not lane.device.plain:
        try:
            lane.issued.drain()
        except OpmeshError as cause:  # The hardware's fault, of which this one is only a sign.
            exception = cause
    ours = isinstance(exception, OpmeshError)
    text = "" if ours else "".join(traceback.format_exception(exception))
    error = exception if isinstance(exception, OpmeshError) and not what else None
    error = error or faults.classify(exception, f"{what or 'Work'} on {lane.device.name}")
    message = error_codec.to_proto(error, text)
    message.failure = id or lane.fault
    return lane.apply_failure(lane.context.failures.record(message, lane.id))


def _describe(
    device: Device,
    compiled: CompiledOp,
    result: Any,
    made: dict[int, torch.Tensor],
    written: dict[int, torch.Tensor],
) -> worker_pb2.Reply:
    def handle(id: int, tensor: torch.Tensor) -> tensor_pb2.Handle:
        return tensor_pb2.Handle(id=id, meta=device.describe(tensor).proto)

    ids = iter(made)

    def describe(tensor: Any) -> tensor_pb2.Value:
        if not isinstance(tensor, torch.Tensor):
            raise values.unsupported(tensor)
        return tensor_pb2.Value(handle=handle(next(ids), tensor))

    schema = compiled.schema
    returns = zip(schema.returns, schema.split(result), strict=True)
    parts = [None if alias else part for alias, part in returns]
    return worker_pb2.Reply(
        value=values.encode(parts[0] if len(parts) == 1 else parts, describe),
        written=[handle(id, tensor) for id, tensor in written.items()],
    )


def _read_all(lane: LaneRunner, compiled: CompiledOp, ids: Sequence[int]) -> list[Any]:
    # A view reads no data, so it may be taken of a tensor whose write was skipped.
    return [lane.context.read(id, lane, compiled.view) for id in ids]


def _check(lane: LaneRunner, compiled: CompiledOp, ids: Sequence[int]) -> None:
    lane.token.check()
    _read_all(lane, compiled, ids)
    if compiled.written and lane.failures:
        raise Skipped(next(iter(lane.failures.values())))


def _fail(
    lane: LaneRunner,
    compiled: CompiledOp,
    ids: Sequence[int],
    outputs: Sequence[int],
    exception: Exception,
) -> Failure:
    context = lane.context
    failure = failure_of(lane, exception, compiled.name)
    context.table.poison(outputs, failure)
    if lane.token.error is None:
        for index in compiled.written:
            if (target := context.table.tensors.get(ids[index])) is not None:
                context.failures.taint(target, failure)
    return failure
