"""Carries a link over `Enqueue` streams, dialling again whenever one breaks.

A stream goes straight to the worker or, for a client that cannot reach it, through the coordinator.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import WAIT_SLICE, Promise, resolved
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.options import RELAY_HEADER, health_name
from opmesh_runtime.transport import versions
from opmesh_runtime.transport.link import Link

_METHOD = "/opmesh.v1.Worker/Enqueue"
# How long to try a worker that has never answered, in seconds.
_FIRST_CONTACT = 10.0
_RETRY_PAUSE = 0.05

# After these, dialling again would not help.
_FINAL = (
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)

_log = logging.getLogger("opmesh")

# How long the direct way has to answer before the relay is used meanwhile, in seconds.
_HEAD_START = 0.5
# While the relay is in use, the pause between tries of the direct way doubles within these bounds.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


def dial(link: Link, hello: worker_pb2.Hello, directory: Directory, timeout: float) -> None:
    """Runs, as the link's reader, until the link ends or has been down for `timeout` seconds."""
    hello.link, hello.incarnation = random_id(), link.peer.incarnation
    task, address = link.peer.task, link.peer.address
    try:
        with contextlib.ExitStack() as cleanup:
            route = Route(link, directory, not hello.sender.address, cleanup)
            backoff = Backoff(_RETRY_PAUSE, stop=link.ended)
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
                backoff.wait()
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
        for data in stream:
            if not answered:
                answered, link.down_since = True, None
                link.peer_versions = worker_pb2.Frame.FromString(data).hello.versions
                own, peer = hello.sender.task, link.peer.task
                if error := versions.mismatch_error(own, peer, link.peer_versions):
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


class StreamTarget(NamedTuple):
    channel: grpc.Channel
    metadata: tuple[tuple[str, str], ...]
    #: Resolves when a better way has opened, and otherwise once this one has been left.
    superseded: Promise[None]


class Route:
    """The choice of where each of a link's streams goes. The link's reader owns it.

    Between workers, streams always go direct. A client may be outside the workers' network, where
    their addresses lead elsewhere. So it shows its token only to an address at which the health
    service names the right process, and otherwise uses the coordinator's relay.
    """

    def __init__(
        self, link: Link, directory: Directory, may_relay: bool, cleanup: contextlib.ExitStack
    ) -> None:
        self._link, self._directory, self._cleanup = link, directory, cleanup
        self._may_relay = may_relay
        self._direct = self._open(link.peer.address)
        self._relay: grpc.Channel | None = None
        self._probe: Promise[str] | None = None  # A probe that has not been acted on.
        self._direct_error = ""  # Why the latest stream was not direct.

    @contextlib.contextmanager
    def target(self) -> Iterator[StreamTarget]:
        """The target of one stream, which must end inside the block."""
        metadata, begun = self._directory.credentials.metadata, time.monotonic()
        probe = self._probe = self._probe or self._probe_direct()
        self._wait(probe, lambda: time.monotonic() > begun + _HEAD_START)
        self._direct_error = "no answer"
        if probe.done:
            self._direct_error, self._probe = probe.value or "", None
        if not self._direct_error:
            yield StreamTarget(self._direct, metadata, Promise())
            return
        task = self._link.peer.task
        _log.debug(
            "Relaying to %s, which is out of reach (%s)", short_task(task), self._direct_error
        )
        self._relay = self._relay or self._open(self._directory.address)
        superseded = Promise[None]()
        threads.spawn(lambda: self._retry_direct(probe, superseded), "opmesh-link")
        try:
            yield StreamTarget(self._relay, (*metadata, (RELAY_HEADER, task)), superseded)
        finally:
            if not superseded.resolve(None):  # The direct way has answered, so it is next.
                self._probe = resolved("")

    def explain(self, reason: str) -> str:
        """Why the worker cannot be reached, given why the last stream ended."""
        if not self._direct_error:
            return reason
        return f"directly: {self._direct_error}; through the coordinator: {reason}"

    def _open(self, address: str) -> grpc.Channel:
        return self._cleanup.enter_context(open_channel(address, self._directory.credentials))

    def _retry_direct(self, probe: Promise[str], superseded: Promise[None]) -> None:
        backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE, stop=superseded)
        while self._wait(probe, lambda: superseded.done):
            if not probe.value:
                superseded.resolve(None)
            if not backoff.wait():
                return
            probe = self._probe_direct()

    def _wait(self, probe: Promise[str], over: Callable[[], bool]) -> bool:
        while not probe.wait(WAIT_SLICE):
            if over() or self._link.error is not None:
                return False
        return True

    def _probe_direct(self) -> Promise[str]:
        """Gives why the direct way fails, or "" if it works. It waits for a worker that is busy."""
        if not self._may_relay:
            return resolved("")
        if (process := self._process()) is None:
            return resolved("the coordinator does not list it")
        probe = Promise[str]()

        def answered(call: Any) -> None:
            if call.code() == grpc.StatusCode.OK:
                probe.resolve("")
            elif call.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
                probe.resolve("some other process has that address")
            else:
                probe.resolve(call.details() or call.code().name)

        try:
            check = health_pb2_grpc.HealthStub(self._direct).Check
            request = health_pb2.HealthCheckRequest(service=health_name(process))
            check.future(request).add_done_callback(answered)
        except ValueError:
            probe.resolve("the link has ended")
        return probe

    def _process(self) -> int | None:
        peer, directory = self._link.peer, self._directory
        for last in (False, True):  # A handle may name a worker of which no news has come yet.
            info = directory.tasks.get(peer.task)
            if info is not None and info.incarnation == peer.incarnation:
                return info.process
            if last or not directory.refresh():
                break
        return None
