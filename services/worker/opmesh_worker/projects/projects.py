"""The project of each context on this worker, and the `Prepare` RPC that brings it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from prometheus_client import CollectorRegistry

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.errors import FailedPreconditionError, UnimplementedError
from opmesh_runtime.base.promise import Promise


@dataclass(frozen=True)
class Project:
    """What a context's process starts with.

    Attributes:
        folder: Its current directory.
        env: Variables that it has as well as the worker's. They are secrets.
        python: The interpreter of its pip environment.
    """

    folder: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    python: str | None = None


class Projects:
    """Every context's project. It touches no disk until one comes."""

    def __init__(
        self, cache: Path, cache_bytes: int, registry: CollectorRegistry | None = None
    ) -> None:
        self._lock = threading.Lock()  # Guards the field below.
        self._ready: dict[int, Promise[Project]] = {}

    def prepare(
        self,
        requests: Iterator[bytes],
        rpc: grpc.ServicerContext,
        open_context: Callable[[common_pb2.Context, int], object],
    ) -> Iterator[bytes]:
        """The RPC.

        `open_context` gets the context and the incarnation that the caller means. It raises to
        refuse them, and otherwise sees to it that `release` is called in the end.
        """
        raise UnimplementedError("This worker takes no projects.")

    def ready(self, context: int) -> Promise[Project]:
        """May be asked before, during or after `prepare`. `release` must follow."""
        with self._lock:
            return self._ready.setdefault(context, Promise())

    def release(self, context: int) -> Path | None:
        """Frees the project of a context whose process is dead. Gives where its outputs are."""
        with self._lock:
            ready = self._ready.pop(context, None)
        if ready is not None:
            ready.fail(FailedPreconditionError("The context has ended."))
        return None

    def close(self) -> None:
        for context in list(self._ready):
            self.release(context)
