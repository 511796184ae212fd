"""Opens gRPC channels."""

from __future__ import annotations

import functools
import ipaddress
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import grpc

from opmesh_runtime.base import threads
from opmesh_runtime.rpc import forking, tls
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.options import channel_options

_REOPEN_SECONDS = 1.0


def open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    """Makes a channel that connects when first used. Raises ValueError for a malformed address.

    gRPC attaches no credentials to a channel in plain text, so each call must pass
    `credentials.metadata` itself.
    """
    target = Address.parse(address)
    forking.dialled_ports.add(target.port)
    # The scheme keeps a host that is called "unix" or "dns" from being read as one.
    open_one = functools.partial(_open, f"dns:///{target}", credentials.certificates)
    try:
        ipaddress.ip_address(target.host)
    except ValueError:
        return cast(grpc.Channel, ReopeningChannel(open_one))
    return open_one()


def _open(target: str, certificates: tls.TLS | None) -> grpc.Channel:
    options: list[tuple[str, int | str]] = [*channel_options()]
    if certificates is None:
        return grpc.insecure_channel(target, options)
    if (name := tls.server_name(certificates)) is not None:
        options.append(("grpc.ssl_target_name_override", name))
    return grpc.secure_channel(target, tls.for_dialling(certificates), options)


class ReopeningChannel:
    """A stand-in for a `grpc.Channel` to a host name, which is reopened while it cannot connect.

    After a failed look-up, gRPC waits ever longer for the next, up to two minutes, and no option
    changes that. A container's name resolves only while it runs, so a coordinator that came back
    would give its workers up before they looked for it again.
    """

    def __init__(self, open_one: Callable[[], grpc.Channel]) -> None:
        self._open_one = open_one
        self._lock = threading.Lock()  # Guards the fields below.
        self._channel = open_one()
        self._opened = time.monotonic()
        self._calls = 0  # In progress.
        self._failing = False
        self._closed = False

    def __getattr__(self, shape: str) -> Callable[..., _Method]:
        if shape not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            raise AttributeError(shape)

        def method(*args: Any, **kwargs: Any) -> _Method:
            return _Method(self, shape, lambda channel: getattr(channel, shape)(*args, **kwargs))

        return method

    def __enter__(self) -> ReopeningChannel:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._channel.close()

    def start(self, begin: Callable[[grpc.Channel], Any]) -> Any:
        """Makes one call, which `begin` must only start."""
        with self._lock:
            due = self._failing and time.monotonic() - self._opened > _REOPEN_SECONDS
            if due and not self._calls and not self._closed:
                # Closing waits for gRPC's thread, which this may be.
                threads.spawn(self._channel.close, "opmesh-channel")
                self._channel = self._open_one()
                self._opened, self._failing = time.monotonic(), False
            self._calls += 1
            channel = self._channel
        try:
            call = begin(channel)
        except BaseException:
            self._ended(None)
            raise
        call.add_done_callback(self._ended)
        return call

    def _ended(self, call: grpc.Call | None) -> None:
        failing = call is not None and call.code() == grpc.StatusCode.UNAVAILABLE
        with self._lock:
            self._calls -= 1
            self._failing = failing


class _Method:
    def __init__(self, owner: ReopeningChannel, shape: str, bind: Callable[[Any], Any]) -> None:
        self._owner = owner
        self._streams = shape.endswith("_stream")
        self._bind = bind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._streams:
            return self._owner.start(lambda channel: self._bind(channel)(*args, **kwargs))
        return self.future(*args, **kwargs).result()

    def future(self, *args: Any, **kwargs: Any) -> Any:
        return self._owner.start(lambda channel: self._bind(channel).future(*args, **kwargs))
