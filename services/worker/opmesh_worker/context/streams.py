"""Carries a link over a socket that the supervisor has handed over."""

from __future__ import annotations

import contextlib
import hmac
import socket
import ssl
from collections.abc import Iterator

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.engine.links import LinkRegistry
from opmesh_runtime.membership.directory import fenced
from opmesh_runtime.rpc import validation
from opmesh_runtime.transport import direct, versions
from opmesh_runtime.transport.frame_socket import TICKET_BYTES, Finished, FrameSocket
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.outbox import Outgoing
from opmesh_runtime.transport.reader import read_stream


def serve(
    engine: Engine,
    worker: common_pb2.Endpoint,
    tls: ssl.SSLContext | None,
    plain: socket.socket,
    secret: bytes | None,
) -> None:
    """Reads the socket until it ends, while another thread writes the link's frames."""
    with FrameSocket(plain) as connection, contextlib.suppress(OSError, Finished):
        if secret is not None:
            direct.tune(plain)
            if tls is not None and not direct.is_local(plain):
                connection.start_tls(tls, None)
            if not hmac.compare_digest(connection.receive(TICKET_BYTES), secret):
                return
        try:
            _carry(engine, worker, connection, bare=secret is not None)
        except OpmeshError as refusal:
            connection.finish(refusal)
        # Closing with frames unread would reset the connection, and lose the last that was sent.
        while True:
            connection.receive()


def _carry(
    engine: Engine, worker: common_pb2.Endpoint, connection: FrameSocket, bare: bool
) -> None:
    """With `bare`, the caller is at the other end, and can take bytes beside frames."""
    first, links = connection.receive(), engine.context.links
    hello = validation.parse_hello(first)
    mismatch = versions.mismatch_error(worker.task, hello.sender.task, hello.versions)
    if (refusal := mismatch or fenced(engine.directory, hello.sender)) is not None:
        raise refusal
    link = links.serve(hello)
    del hello  # It would keep all of its frame in memory.
    answer = worker_pb2.Hello(sender=worker, versions=versions.own_versions())
    ticket, frames = links.stream_began(link, answer, connection, bare)
    try:
        threads.spawn(lambda: _write(link, frames, connection), "opmesh-link")
        link.receive(first)
        del first
        _read(links, link, connection)
    finally:
        links.stream_ended(link, ticket)


def _write(link: Link, frames: Iterator[Outgoing], connection: FrameSocket) -> None:
    connection.send_each(frames)
    connection.finish(link.error)


def _read(links: LinkRegistry, link: Link, connection: FrameSocket) -> None:
    """Raises OSError in the end."""
    while True:
        try:
            read_stream(link, connection)
        except Finished:
            # A link with an id half-closes only as its stream breaks, and may yet be resumed.
            if not link.outbox.numbered and (handler := links.handler_of(link)) is not None:
                handler.when_idle(link.outbox.finish)
