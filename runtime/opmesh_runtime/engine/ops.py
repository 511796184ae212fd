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
from opmesh_runtime.engine.lane import Lane
from opmesh_runtime.engine.program import Program
from opmesh_runtime.tensors import faults, values


def run_packed(lane: Lane, programs: dict[int, Program], run: worker_pb2.OpRun) -> None:
    """The hot path: every eager op passes through this loop, so it is written flat."""
    context = lane.context
    table, tainted, token = context.table, context.ledger.tainted, lane.token
    tensors, device, stream = table.tensors, lane.device, lane.stream
    plain = device.plain
    find = tensors.__getitem__
    words, reals = list(run.words), list(run.reals)
    at = real_at = count = 0
    started = time.perf_counter()
    timed = context.recorder and spans.TimedOps(context.recorder, lane, programs)
    by_id, advance = timed or programs, (timed or lane).advance
    while at < len(words):
        if not words[at]:
            table.release(words[at + 1])
            at += 2
            continue
        program = by_id[words[at]]
        numbers_at = at + 1 + program.tensors
        ids = words[at + 1 : numbers_at]
        at = numbers_at + program.integers + 1
        first = words[at - 1]
        real_at += program.reals
        try:
            if lane.failures or tainted or token.error:
                _check(lane, program, ids)
            try:
                operands: list[Any] = [*map(find, ids)]
            except KeyError:
                operands = _read_all(lane, program, ids)
            if program.integers:
                operands += words[numbers_at : at - 1]
            if program.reals:
                operands += reals[real_at - program.reals : real_at]
            if program.proven and plain:
                tensors[first] = program.run(operands, device, stream)
            else:
                program.store(program.run(operands, device, stream), first, tensors, device)
            del operands
        except Exception as exception:
            _fail(lane, program, ids, range(first, first + program.outputs), exception)
        count += 1
        advance()
    if count:
        context.engine.metrics.ran_ops(count, started)
    if real_at > len(reals):
        raise IndexError("The run has too few reals.")


def run_single(lane: Lane, program: Program, outputs: Sequence[int], answer: bool) -> Any:
    """Runs an `Operation`, and returns its reply."""
    context = lane.context
    started = time.perf_counter()
    try:
        _check(lane, program, program.handles)
        operands = _read_all(lane, program, program.handles)
        result = program.run(operands, lane.device, lane.stream)
        written = {program.handles[index]: operands[index] for index in program.written}
        made = [t for t in program.schema.outputs(result) if isinstance(t, torch.Tensor)]
        if answer and not outputs:
            first = random_id()
            outputs = range(first, first + len(made))
        if len(outputs) != len(made):
            raise InvalidArgumentError(f"it gave {len(made)} tensors for {len(outputs)} ids")
        kept = dict(zip(outputs, made, strict=True))
        for tensor in (*made, *written.values()):
            lane.device.hold(tensor)
        reply = _describe(lane.device, program, result, kept, written)
        for id, tensor in kept.items():
            # An op may return its own argument, but each handle must have a shape of its own.
            with lane.device.tracing():
                own = tensor if tensor.is_sparse else tensor.detach()
            lane.device.assume(own, lane.device.describe(tensor))
            lane.device.hold(own)
            context.table.tensors[id] = own
        return reply
    except Exception as exception:
        failure = _fail(lane, program, program.handles, outputs, exception)
        return worker_pb2.Reply(error=failure.error)
    finally:
        context.engine.metrics.ran_ops(1, started)


def failure_of(lane: Lane, exception: Exception, what: str, id: int = 0) -> Failure:
    """Puts in force the failure that an item's exception stands for."""
    if isinstance(exception, Skipped):
        return lane.meet(exception.failure)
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
    return lane.meet(lane.context.ledger.record(message, lane.id))


def _describe(
    device: Device,
    program: Program,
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

    schema = program.schema
    returns = zip(schema.returns, schema.split(result), strict=True)
    parts = [None if alias else part for alias, part in returns]
    return worker_pb2.Reply(
        value=values.encode(parts[0] if len(parts) == 1 else parts, describe),
        written=[handle(id, tensor) for id, tensor in written.items()],
    )


def _read_all(lane: Lane, program: Program, ids: Sequence[int]) -> list[Any]:
    # A view reads no data, so it may be taken of a tensor whose write was skipped.
    return [lane.context.read(id, lane, program.view) for id in ids]


def _check(lane: Lane, program: Program, ids: Sequence[int]) -> None:
    lane.token.check()
    _read_all(lane, program, ids)
    if program.written and lane.failures:
        raise Skipped(next(iter(lane.failures.values())))


def _fail(
    lane: Lane, program: Program, ids: Sequence[int], outputs: Sequence[int], exception: Exception
) -> Failure:
    context = lane.context
    failure = failure_of(lane, exception, program.name)
    context.table.poison(outputs, failure)
    if lane.token.error is None:
        for index in program.written:
            if (target := context.table.tensors.get(ids[index])) is not None:
                context.ledger.taint(target, failure)
    return failure
