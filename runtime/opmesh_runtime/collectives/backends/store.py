"""The coordinator's key-value store, through which shared memory and NCCL find their peers."""

from __future__ import annotations

from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from opmesh_protos.v1.groups_pb2 import StoreKey
from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.control.rendezvous import GroupsClient
from opmesh_runtime.transport.peer_sockets import CONNECT_SECONDS

T = TypeVar("T")

CONNECT_TIMEOUT = timedelta(seconds=CONNECT_SECONDS)


class CommunicatorStore(dist.Store):  # type: ignore[name-defined, misc]
    """One communicator's keys. Only the thread that connects uses it, but any may `abandon` it."""

    def __init__(
        self, coordinator: GroupsClient, namespace: str, communicator: int, prefix: str = ""
    ) -> None:
        super().__init__()
        self._prefix = prefix
        self._coordinator = coordinator
        self._namespace = namespace
        self._communicator = communicator
        self._known: dict[str, bytes] = {}  # Each key is set once.
        self._abandoned = False

    def abandon(self) -> None:
        self._abandoned = True

    def set(self, key: str, value: str | bytes) -> None:
        data = self._known[key] = value.encode() if isinstance(value, str) else value
        self._await(self._coordinator.store_set(self._key(key), data))

    def get(self, key: str) -> bytes:
        if key not in self._known:
            seconds = CONNECT_TIMEOUT.total_seconds()
            read = self._coordinator.store_get(self._key(key), seconds, self._set_again)
            self._known[key] = self._await(read)
        return self._known[key]

    def wait(self, keys: list[str], timeout: timedelta = CONNECT_TIMEOUT) -> None:
        for key in keys:
            self.get(key)

    def _set_again(self) -> None:
        for key, data in list(self._known.items()):
            self._coordinator.store_set(self._key(key), data)

    def _key(self, name: str) -> StoreKey:
        name = self._prefix + name
        return StoreKey(namespace=self._namespace, communicator=self._communicator, name=name)

    def _await(self, call: Promise[T]) -> T:
        while not call.wait(WAIT_SLICE):
            if self._abandoned or exit_guard.exiting:
                call.fail(CancelledError("the communicator was closed while it was connecting"))
        return call.result()
