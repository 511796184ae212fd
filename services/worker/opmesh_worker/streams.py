"""Carries a link over the serving end of one `Enqueue` stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError
from opmesh_runtime.compat.grpc_streams import writable_stream_handler
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.engine.links import fenced
from opmesh_runtime.rpc import validation
from opmesh_runtime.transport import versions
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.outbox import Write


class EnqueueStream:
    """One `Enqueue` RPC. Its thread writes the link's frames, while another reads."""

    def __init__(self, engine_for: Callable[[int], Engine]) -> None:
        self._engine_for = engine_for  # Takes an incarnation.
        self._link: Link | None = None

    def handler(self) -> Any:
        def serve(requests: Iterator[bytes], rpc: grpc.ServicerContext, write: Any) -> None:
            with error_codec.from_errors(rpc):
                self._serve(requests, rpc, write)
            write(None)

        return writable_stream_handler(serve, self._deserialize)

    def _deserialize(self, data: bytes) -> bytes:
        return data if self._link is None else self._link.receive_if_brief(data)

    def _serve(self, requests: Iterator[bytes], rpc: grpc.ServicerContext, write: Write) -> None:
        first = next(requests, b"")
        hello = _hello(first)
        engine = self._engine_for(hello.incarnation)
        mismatch = versions.mismatch_error(engine.endpoint.task, hello.sender.task, hello.versions)
        if (refusal := mismatch or fenced(engine.directory, hello.sender)) is not None:
            raise refusal
        context = engine.open(hello.context)
        link = self._link = context.links.serve(hello)
        answer = worker_pb2.Hello(sender=engine.endpoint, versions=versions.own_versions())
        ticket, frames = context.links.stream_began(link, answer, write)

        def ended() -> None:
            context.links.stream_ended(link, ticket)

        if not rpc.add_callback(ended):
            ended()
        incoming = itertools.chain([first], requests)
        threads.spawn(lambda: _read(context, link, incoming), "opmesh-link")
        for frame in frames:
            write(frame)
            del frame
        if link.error is not None:
            raise error_codec.fresh(link.error)


class EnqueueHandler(grpc.GenericRpcHandler):
    """Gives each `Enqueue` its own handler, since a deserializer is told nothing of its RPC."""

    def __init__(self, engine_for: Callable[[int], Engine], method: str) -> None:
        self._engine_for, self._method = engine_for, method

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        wanted = handler_call_details.method == self._method
        return EnqueueStream(self._engine_for).handler() if wanted else None


def _hello(data: bytes) -> worker_pb2.Hello:
    frame = validation.parse(data, worker_pb2.Frame)
    if not frame.HasField("hello"):
        raise InvalidArgumentError("The first frame of a stream must hold a Hello.")
    validation.check_names(frame.hello)
    return frame.hello


def _read(context: Context, link: Link, frames: Iterator[bytes]) -> None:
    try:
        for frame in frames:
            if frame:
                validation.check_fields(frame, worker_pb2.Frame)
                link.receive(frame)
            del frame
    except OpmeshError as error:
        link.end(error)
        return
    except grpc.RpcError:
        return
    # A link with an id half-closes only as its stream breaks, and may yet be resumed.
    if not link.outbox.numbered and (handler := context.links.handler_of(link)) is not None:
        handler.when_idle(link.outbox.finish)
