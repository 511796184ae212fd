"""Connections to the coordinator for simulated processes.

gRPC's blocking calls take a thread each, and thousands of those would do nothing but contend.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import grpc

from benchmarks.scale.metering import Cost, Loop
from opmesh_runtime.rpc.options import channel_options


class Network:
    """Makes every call on one thread, and counts its messages at both ends."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._io = loop, asyncio.new_event_loop()
        self._channels: list[grpc.aio.Channel] = []
        self._thread = threading.Thread(target=self._io.run_forever, daemon=True)
        self._thread.start()

    def open_channel(self, address: str, credentials: object) -> Any:
        """A connection of the current process's own."""

        async def connect() -> grpc.aio.Channel:
            options = [*channel_options(), ("grpc.use_local_subchannel_pool", 1)]
            return grpc.aio.insecure_channel(address, options)

        self._channels.append(channel := self._submit(connect()).result())
        method = functools.partial(self._method, channel, self._loop.current)
        return types.SimpleNamespace(unary_unary=method, unary_stream=method)

    def stream(
        self,
        name: str,
        peer: str,
        open_call: Callable[[], Any],
        take: Callable[[Any], None],
        _: Any,
    ) -> Any:
        """Stands in for a `ReconnectingStream` that never breaks."""
        owner, calls = self._loop.current, list[concurrent.futures.Future[None]]()

        async def follow() -> None:
            async for response in open_call():
                self._loop.post(owner, functools.partial(take, response), first=True)

        def start() -> None:
            if not calls:
                calls.append(self._submit(follow()))

        return types.SimpleNamespace(start=start, reopen=bool, close=lambda: calls[0].cancel())

    def close(self) -> None:
        for channel in self._channels:
            self._submit(channel.close()).result()
        self._io.call_soon_threadsafe(self._io.stop)
        self._thread.join()
        self._io.close()

    def _submit(self, work: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._io)

    def _method(self, channel: grpc.aio.Channel, owner: Cost, path: str, **given: Any) -> Any:
        def counted(data: bytes) -> bytes:
            owner.count(len(data))
            self._loop.coordinator.count(len(data))
            return data

        def write(request: Any) -> bytes:
            return counted(given["request_serializer"](request))

        def read(data: bytes) -> Any:
            return given["response_deserializer"](counted(data))

        async def call(request: Any, **options: Any) -> Any:
            return await channel.unary_unary(path, write, read)(request, **options)

        def stream(request: Any, **options: Any) -> Any:
            return channel.unary_stream(path, write, read)(request, **options)

        vars(stream)["future"] = lambda *args, **options: self._submit(call(*args, **options))
        return stream
