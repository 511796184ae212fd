"""Carries a link to a worker over one stream after another, dialling again whenever one breaks.

A stream is a socket that the worker hands to the context's process. Where none can be had, as
through the coordinator's relay or a gRPC proxy, it is an `Enqueue` call.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

import grpc

from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import crash_reason
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.transport import direct, versions
from opmesh_runtime.transport.frame_socket import Finished, FrameSocket
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.reader import read_stream
from opmesh_runtime.transport.route import Route, StreamTarget

_log = logging.getLogger("opmesh")

_ENQUEUE = "/opmesh.v1.Worker/Enqueue"
# How long to try a worker that has never answered, in seconds.
_FIRST_CONTACT = 10.0
_RETRY_PAUSE = 0.05
# A worker that ends a stream shuts its socket down first. The reason follows within this time.
_REASON_SECONDS = 0.2
# After these, dialling again would not help.
_FINAL = (
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)


def dial(link: Link, hello: worker_pb2.Hello, directory: Directory, timeout: float) -> None:
    """Runs, as the link's reader, until the link ends or has been down for `timeout` seconds."""
    peer = link.peer
    hello.link, hello.incarnation = random_id(), peer.supervisor or peer.incarnation
    link.id = hello.link
    if peer.context:
        hello.target.CopyFrom(peer)
    try:
        with contextlib.ExitStack() as cleanup:
            route = Route(link.peer, link.ended, directory, not hello.sender.address, cleanup)
            backoff = Backoff(_RETRY_PAUSE, stop=link.ended)
            deadline = time.monotonic() + _FIRST_CONTACT
            while link.error is None:
                with route.target() as target:
                    stream = _Stream(link, target, hello, directory)
                    reason = stream.run()
                    superseded = target.superseded.done
                link.down_since = link.down_since or time.monotonic()
                if stream.reached:
                    deadline = time.monotonic() + timeout
                # A worker that was slow for long answers both ways at once, so it is in reach.
                elif time.monotonic() > deadline and not superseded:
                    link.end(_unreachable(link, hello, route.explain(reason), timeout))
                backoff.wait()
    finally:
        message = f"The link to {peer.task} at {peer.address} has failed."
        link.end(UnavailableError(message, peer.task))


def kill_peer(link: Link, directory: Directory, timeout: float) -> None:
    """Has a worker kill the process at the other end. If it can, the link ends as in a crash."""
    request = worker_pb2.KillProcessRequest(process=link.peer)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(grpc.RpcError):
        target = cleanup.enter_context(
            Route(link.peer, link.ended, directory, True, cleanup).target()
        )
        stub = worker_pb2_grpc.WorkerStub(target.channel)
        stub.KillProcess(request, metadata=target.metadata, timeout=timeout)
        link.ended.wait(timeout)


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


class _Stream:
    """One attempt to carry the link. The link's reader owns it."""

    def __init__(
        self, link: Link, target: StreamTarget, hello: worker_pb2.Hello, directory: Directory
    ) -> None:
        self._link, self._target, self._hello, self._directory = link, target, hello, directory
        #: Whether the context's process has answered.
        self.reached = False

    def run(self) -> str:
        """Returns why the stream ended."""
        link = self._link
        try:
            if self._target.relayed or not self._over_socket():
                self._over_enqueue()
            return "it closed the stream"
        except grpc.RpcError as failure:
            refusal = error_codec.sent_by_peer(failure)
            if refusal is None and failure.code() in _FINAL:
                refusal = error_codec.from_rpc(failure, link.peer.task, link.peer.task)
            if refusal is not None and (crash := crash_reason(refusal)):
                # First, so that whoever hears of the crash and tries again finds the next process.
                self._directory.note_crash(link.peer, crash)
            if refusal is not None:
                link.end(refusal)
            return failure.details() or failure.code().name

    def _over_socket(self) -> bool:
        """False if the worker's gRPC answers, but no socket can be had."""
        link, request = self._link, worker_pb2.OpenLinkRequest(hello=self._hello)
        stub = worker_pb2_grpc.WorkerStub(self._target.channel)
        call = stub.OpenLink(request, metadata=self._target.metadata)
        with self._cancelling(call), contextlib.ExitStack() as cleanup:
            offer = next(call)
            try:
                plain = direct.connect(address := Address.parse(link.peer.address), offer)
                connection = cleanup.enter_context(FrameSocket(plain))
                call.add_done_callback(connection.shutdown)
                # From here on, a silence only means that the process holds the GIL.
                link.down_since = None
                secure = self._directory.credentials.dialling(address.host)
                if secure is not None and not direct.is_local(plain):
                    connection.start_tls(*secure)
            except OSError as problem:
                _log.debug("No socket leads to %s (%s)", short_task(link.peer.task), problem)
                return False
            connection.send(offer.secret)
            ticket, frames = link.outbox.attach(self._hello, connection)
            cleanup.callback(link.outbox.detach, ticket)
            threads.spawn(lambda: connection.send_each(frames), "opmesh-link")
            try:
                self._greet(connection.receive())
                read_stream(link, connection)
            except Finished as end:
                if end.error is not None:
                    link.end(end.error)
            except OSError:
                over: Promise[object] = Promise()
                call.add_done_callback(over.resolve)
                if over.wait(_REASON_SECONDS):
                    next(call, None)  # It raises the worker's reason.
            return True

    def _over_enqueue(self) -> None:
        outbox = self._link.outbox
        ticket, frames = outbox.attach(self._hello)
        try:
            enqueue: Any = self._target.channel.stream_stream(_ENQUEUE)
            call = enqueue(frames, metadata=self._target.metadata)
            with self._cancelling(call), contextlib.suppress(StopIteration):
                self._greet(next(call))
                while True:
                    self._link.receive(next(call))
        finally:
            outbox.detach(ticket)

    def _greet(self, first: bytes) -> None:
        link = self._link
        self.reached, self._hello.resume, link.down_since = True, True, None
        link.peer_versions = worker_pb2.Frame.FromString(first).hello.versions
        own = self._hello.sender.task
        if error := versions.mismatch_error(own, link.peer.task, link.peer_versions):
            link.end(error)
        link.receive(first)

    @contextlib.contextmanager
    def _cancelling(self, call: Any) -> Iterator[None]:
        """Ends the call with the block, with the link, or once a better way has opened."""

        def cancel(_: object) -> None:
            call.cancel()

        self._link.ended.on_done(cancel)
        self._target.superseded.on_done(cancel)
        try:
            yield
        finally:
            self._link.ended.discard(cancel)
            self._target.superseded.discard(cancel)
            call.cancel()
