"""Calls whose errors are answers like any other, and which Ctrl-C does not cancel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opmesh._functions.calls import Call
from opmesh._functions.serialized import SerializedFunction
from opmesh_protos.v1 import common_pb2


class ReplicaCall(Call):
    """Whoever makes it keeps it before it is submitted, so Ctrl-C cannot lose its answer."""

    concurrent = True
    cancelled_if_interrupted = False  # That could tear an optimizer's step.


@functools.cache
def shipment_of(entry: Callable[..., Any]) -> SerializedFunction:
    return SerializedFunction(entry, f"a strategy's {entry.__name__}")


def answer_of(call: Call | common_pb2.Error) -> Any:
    """Waits for the call's result, or else returns its `Error`, which then counts as reported."""
    if isinstance(call, common_pb2.Error):
        return call
    call.settled.wait()
    return call.read() if call.settled.error is None else call.take_error()


def abandon(call: Call | common_pb2.Error) -> None:
    """Nobody will read it, so its failure is not to be reported."""
    if isinstance(call, Call):
        call.settled.on_done(lambda settled: call.take_error() if settled.error else None)
