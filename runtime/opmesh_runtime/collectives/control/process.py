"""What collectives need to know of the process and the context in which they run."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from opmesh_protos.v1 import collective_pb2, common_pb2, worker_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveControl, CollectiveSpec
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.device_spec import LOCAL_TASK
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control import backend
from opmesh_runtime.collectives.control.backend import (
    Backend,
    BackendFactory,
    ConnectRequest,
    Gpu,
    InProcessBackend,
)
from opmesh_runtime.collectives.control.rendezvous import GroupRegistry, GroupsClient
from opmesh_runtime.devices.device import Device
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.tracing.recorder import Recorder
from opmesh_runtime.transport.link import Link

# In a group with more tasks, a member follows only those of which it has heard a loss.
_FOLLOWED = 32
#: How long a link may be down. It also lets the coordinator be the first to say who was lost.
CUT_GRACE = 3.0


class LocalProcess:
    """This process, as its collectives see it."""

    def __init__(
        self,
        endpoint: common_pb2.Endpoint,
        directory: Directory | None,
        make_backend: BackendFactory,
        devices: Callable[[], Mapping[str, Device]],
    ) -> None:
        self.endpoint = endpoint
        self.incarnation = endpoint.incarnation
        self.rendezvous = GroupRegistry() if directory is None else GroupsClient(directory)
        self.tickets = itertools.count(random_id())
        #: Joins and responses that were withdrawn from and are not yet answered. It has no lock,
        #: since each access is atomic.
        self.withdrawing: set[Promise[Any]] = set()
        self.devices = devices
        self._directory, self._make_backend = directory, make_backend
        self._gpus: dict[str, Gpu | None] = {}  # It has no lock, since each access is atomic.

    def gpu(self, name: str) -> Gpu | None:
        """The GPU of one of this process's devices, if NCCL can use it."""
        if name not in self._gpus:
            device = self.devices().get(name)
            self._gpus[name] = None if device is None else backend.identify_gpu(device)
        return self._gpus[name]

    def is_lost(self, endpoint: common_pb2.Endpoint) -> bool:
        return self._directory is not None and self._directory.has_lost(endpoint)

    def meet(self, members: Collection[common_pb2.Endpoint]) -> None:
        """In a larger group, a loss that only some have heard of reaches the rest as a failure."""
        if self._directory is not None and len(members) <= _FOLLOWED:
            for member in members:
                self._directory.meet(member)

    def catch_up(self) -> None:
        """Hears of the losses that the coordinator knows, unless that is away."""
        if self._directory is not None:
            self._directory.refresh()

    def lost_member(self, spec: CollectiveSpec) -> str | None:
        """The task of a member that the spec names and whose process is lost, if there is one."""
        directory = self._directory
        if directory is None:
            return None

        names = [device.partition("/device:")[0] for device in spec.devices]
        for name, incarnation in zip(names, spec.incarnations, strict=False):
            if directory.is_lost(incarnation):
                return name
        # Or each member of a large group would follow every other.
        watched = set(names) - {LOCAL_TASK}
        directory.follow(
            watched if len(watched) <= _FOLLOWED else {*filter(directory.was_lost, watched)}
        )

        def missing() -> str | None:
            incarnations = itertools.chain(spec.incarnations, itertools.repeat(None))
            for name, incarnation in zip(names, incarnations, strict=False):
                known, task = directory.knows(name), directory.tasks.get(name)
                # The client may have heard of a crash before the coordinator has.
                there = task and task.alive and task.is_or_precedes(incarnation or task.incarnation)
                if known and not there and name != LOCAL_TASK:
                    return name
            return None

        # This process, or a coordinator that is recovering, may have yet to hear of the task.
        sure = missing() and directory.refresh() and not directory.view.recovering
        return missing() if sure else None

    def connect(
        self,
        namespace: str,
        communicator: int,
        processes: Sequence[common_pb2.Endpoint],
        ring: bool,
        hub: Gpu | None,
    ) -> Backend:
        """Makes this process's end of a communicator, on the data path that the leader chose."""
        if len(processes) == 1:
            return InProcessBackend()
        assert isinstance(self.rendezvous, GroupsClient)
        rank = [process.incarnation for process in processes].index(self.incarnation)
        return self._make_backend(
            ConnectRequest(namespace, communicator, processes, rank, ring, hub, self.rendezvous)
        )


class Caller(Protocol):
    """The context that issues a collective, as collectives see it."""

    id: int
    namespace: str
    eras: EraTracker
    recorder: Recorder | None

    def link_to(self, endpoint: common_pb2.Endpoint) -> Link:
        """Does not block."""

    def send_back(self, endpoint: common_pb2.Endpoint, item: worker_pb2.Item) -> None:
        """Sends it on a link that the other process has dialled, or on the next that it dials."""


def is_cut(link: Link) -> bool:
    down_since = link.down_since
    return bool(link.error or (down_since and time.monotonic() > down_since + CUT_GRACE))


def tell(caller: Caller, endpoint: common_pb2.Endpoint, control: CollectiveControl) -> None:
    """Sends what needs no answer. A process that cannot be dialled may have dialled this one."""
    with contextlib.suppress(OpmeshError):
        link, item = caller.link_to(endpoint), worker_pb2.Item(collective_control=control)
        # A withdrawal must stay behind its announcement, on the same link.
        if control.HasField("retirement") and (link.error or link.down_since):
            caller.send_back(endpoint, item)
        link.send(item, flush=True)


class EraTracker:
    """Which of a context's collectives have been aborted, and how often they have been reset.

    Each engine has its own. News may come in any order, and more than once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards changes of `state`, which is replaced whole.
        self.state = collective_pb2.Eras()

    def learn(self, news: collective_pb2.Eras) -> bool:
        """Says whether that changed anything. Of two aborts of one era, the first counts."""
        with self._lock:
            known = self.state
            if news.current <= known.current and news.aborted_below <= known.aborted_below:
                return False
            aborts = news if news.aborted_below > known.aborted_below else known
            self.state = collective_pb2.Eras(
                current=max(news.current, known.current),
                aborted_below=aborts.aborted_below,
                abort=aborts.abort,
            )
            return True

    def abort_of(self, era: int) -> OpmeshError | None:
        state = self.state
        return error_codec.from_proto(state.abort) if era < state.aborted_below else None
