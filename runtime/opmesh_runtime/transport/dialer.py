"""Carries a link over `Enqueue` streams, dialling again whenever one breaks."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec, threads, versions
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.route import ClientRoute, DirectRoute, StreamTarget

_METHOD = "/opmesh.v1.Worker/Enqueue"
# How long to try a worker that has never answered, in seconds. After that, `timeout` decides.
_FIRST_CONTACT = 10.0
_RETRY_PAUSE = 0.05


def dial(link: Link, hello: worker_pb2.Hello, directory: Directory, timeout: float) -> None:
    """Runs, as the link's reader, until the link ends or has been down for `timeout` seconds."""
    hello.link, hello.incarnation = random_id(), link.peer.incarnation
    task, address = link.peer.task, link.peer.address
    try:
        with contextlib.ExitStack() as cleanup:
            route = (DirectRoute if hello.sender.address else ClientRoute)(link, directory, cleanup)
            deadline = time.monotonic() + _FIRST_CONTACT
            while link.error is None:
                with route.target() as target:
                    answered, reason = _carry(link, target, hello)
                    superseded = target.superseded.done
                link.down_since = link.down_since or time.monotonic()
                if answered:
                    hello.resume = True
                    deadline = time.monotonic() + timeout
                # A worker that was busy for long answers both ways at once, so it is in reach.
                elif time.monotonic() > deadline and not superseded:
                    link.end(_unreachable(link, hello, route.explain(reason), timeout))
                link.ended.wait(_RETRY_PAUSE)
    finally:
        link.end(UnavailableError(f"The link to {task} at {address} has failed.", task))


def _unreachable(link: Link, hello: worker_pb2.Hello, reason: str, timeout: float) -> OpmeshError:
    task, here = short_task(link.peer.task), short_task(hello.sender.task)
    message = f"Cannot reach {task} at {link.peer.address} from {here} ({reason}). "
    if hello.resume and hello.sender.address:
        message += (
            f"The link between them has been down for over {timeout:g} s, and its work is lost. "
            "Check the network, and try again."
        )
    elif hello.resume:
        message += (
            f"The link has been down for longer than the lease of {timeout:g} s, and its work and "
            "values are lost. Check the network, or give om.connect a longer `lease`."
        )
    else:
        message += "Check that it is running, and that the address it advertises can be reached."
    return UnavailableError(message, task)


def _carry(link: Link, target: StreamTarget, hello: worker_pb2.Hello) -> tuple[bool, str]:
    """Runs one stream. Says whether the worker answered, and why it ended."""
    answered = False

    def deserialize(data: bytes) -> bytes:
        return link.receive_if_brief(data) if answered else data

    def cancel(_: object) -> None:
        if threading.main_thread().is_alive():
            # `deserialize` runs under the stream's lock, and may want one that this thread holds.
            threads.spawn(stream.cancel, "opmesh-link")
        else:  # Python 3.12 refuses new threads at exit.
            stream.cancel()

    ticket, frames = link.outbox.attach(hello)
    enqueue: Any = target.channel.stream_stream(_METHOD, response_deserializer=deserialize)
    stream = enqueue(frames, metadata=target.metadata)
    link.ended.on_done(cancel)
    target.superseded.on_done(cancel)
    try:
        responses: Iterator[bytes] = stream
        for data in responses:
            if not answered:
                answered, link.down_since = True, None
                link.peer_versions = worker_pb2.Frame.FromString(data).hello.versions
                if error := versions.mismatch_error(
                    hello.sender.task, link.peer.task, link.peer_versions
                ):
                    link.end(error)
            if data:
                link.receive(data)
            del data
        return answered, "it closed the stream"
    except grpc.RpcError as failure:
        refusal = error_codec.sent_by_peer(failure)
        if refusal is None and failure.code() in _FINAL:
            refusal = error_codec.from_rpc(failure, link.peer.task, link.peer.task)
        if refusal is not None:
            link.end(refusal)
        return answered, failure.details() or failure.code().name
    finally:
        link.ended.discard(cancel)
        target.superseded.discard(cancel)
        link.outbox.detach(ticket)
        stream.cancel()


_FINAL = (
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)
