"""Chooses where a link's streams go: straight to the worker, or through the coordinator."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import threads
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.promise import WAIT_SLICE, Promise, resolved
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import ends_with
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.options import RELAY_HEADER, health_name

_log = logging.getLogger("opmesh")

# How long the direct way has to answer before the relay is used meanwhile, in seconds.
_HEAD_START = 0.5
# While the relay is in use, the pause between tries of the direct way doubles within these bounds.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class StreamTarget(NamedTuple):
    channel: grpc.Channel
    metadata: tuple[tuple[str, str], ...]
    #: Resolves when a better way has opened, and otherwise once this one has been left.
    superseded: Promise[None]
    relayed: bool = False


class Route:
    """The choice of where each of a link's streams goes. The link's reader owns it.

    Between workers, streams always go direct. A client may be outside the workers' network, where
    their addresses lead elsewhere. So it shows its token only to an address at which the health
    service names the right process, and otherwise uses the coordinator's relay.
    """

    def __init__(
        self,
        peer: common_pb2.Endpoint,
        ended: Promise[None],
        directory: Directory,
        may_relay: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._peer, self._ended, self._directory = peer, ended, directory
        self._may_relay = may_relay
        self._direct = cleanup.enter_context(open_channel(peer.address, directory.credentials))
        self._relay: grpc.Channel | None = None
        cleanup.callback(self._close_relay)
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
            self._close_relay()
            yield StreamTarget(self._direct, metadata, Promise())
            return
        task = self._peer.task
        _log.debug(
            "Relaying to %s, which is out of reach (%s)", short_task(task), self._direct_error
        )
        if self._relay is None:
            self._relay = open_channel(self._directory.address, self._directory.credentials)
        superseded = Promise[None]()
        threads.spawn(lambda: self._retry_direct(probe, superseded), "opmesh-link")
        try:
            yield StreamTarget(self._relay, (*metadata, (RELAY_HEADER, task)), superseded, True)
        finally:
            if not superseded.resolve(None):  # The direct way has answered, so it is next.
                self._probe = resolved("")

    def explain(self, reason: str) -> str:
        """Why the worker cannot be reached, given why the last stream ended."""
        if not self._direct_error:
            return reason
        return f"directly: {self._direct_error}; through the coordinator: {reason}"

    def _close_relay(self) -> None:
        relay, self._relay = self._relay, None
        if relay is not None:
            relay.close()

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
            if over() or self._ended.done:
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
        peer, directory = self._peer, self._directory
        for last in (False, True):  # A handle may name a worker of which no news has come yet.
            info = directory.tasks.get(peer.task)
            if info is not None and ends_with(peer, info.supervisor or info.incarnation):
                return info.process
            if last or not directory.refresh():
                break
        return None
