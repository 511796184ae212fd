"""What collectives need from the engine."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Protocol

from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveControl
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.eras import EraTracker

if TYPE_CHECKING:
    from opmesh_runtime.transport.link import DecodedReply


class Link(Protocol):
    """Delivers items in order and exactly once. Neither method blocks."""

    error: OpmeshError | None
    down_since: float | None

    def request(self, item: worker_pb2.Item) -> Promise[DecodedReply]: ...

    def send(self, item: worker_pb2.Item, flush: bool = ...) -> None: ...


class Caller(Protocol):
    """One context's state in this process."""

    @property
    def id(self) -> int: ...

    @property
    def namespace(self) -> str: ...

    @property
    def eras(self) -> EraTracker: ...

    def link_to(self, endpoint: common_pb2.Endpoint) -> Link:
        """Does not block."""


def tell(caller: Caller, endpoint: common_pb2.Endpoint, control: CollectiveControl) -> None:
    """Sends what needs no answer. A process that cannot be reached has no use for it."""
    with contextlib.suppress(OpmeshError):
        caller.link_to(endpoint).send(worker_pb2.Item(collective_control=control), flush=True)
