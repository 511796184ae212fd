"""What the collectives of all namespaces in one process share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.device_spec import LOCAL_TASK
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.choosing import AutoBackend
from opmesh_runtime.collectives.backends.gloo import GlooBackend
from opmesh_runtime.collectives.backends.hosts import reachable_ip
from opmesh_runtime.collectives.backends.in_process import InProcessBackend
from opmesh_runtime.collectives.backends.nccl import NcclBackend
from opmesh_runtime.collectives.backends.store import CommunicatorStore
from opmesh_runtime.collectives.backends.supervised import SupervisedBackend
from opmesh_runtime.collectives.control import gpus
from opmesh_runtime.collectives.control.backend import Backend
from opmesh_runtime.collectives.control.coordinator import GroupsClient
from opmesh_runtime.collectives.control.gpus import Gpu
from opmesh_runtime.collectives.protocol.former import GroupRegistry
from opmesh_runtime.devices.device import Device

if TYPE_CHECKING:
    from opmesh_runtime.membership.directory import Directory


class LocalProcess:
    def __init__(
        self,
        endpoint: common_pb2.Endpoint,
        directory: Directory | None,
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
        self._directory = directory
        self._gpus: dict[str, Gpu | None] = {}  # It has no lock, since each access is atomic.

    def gpu(self, name: str) -> Gpu | None:
        """That of one of its devices."""
        if name not in self._gpus:
            device = self.devices().get(name)
            self._gpus[name] = None if device is None else gpus.identify_gpu(device)
        return self._gpus[name]

    def is_lost(self, incarnation: int) -> bool:
        return self._directory is not None and self._directory.is_lost(incarnation)

    def lost_member(self, spec: CollectiveSpec) -> str | None:
        """That of a member which the spec names, and whose process is lost, if there is any."""
        directory = self._directory
        if directory is None:
            return None

        def missing() -> str | None:
            incarnations = itertools.chain(spec.incarnations, itertools.repeat(None))
            for device, incarnation in zip(spec.devices, incarnations, strict=False):
                name = device.partition("/device:")[0]
                task = directory.tasks.get(name)
                there = task and task.alive and incarnation in (None, task.incarnation)
                if not there and name != LOCAL_TASK:
                    return name
            return None

        # Otherwise this process may just be the last to hear that the task has started.
        sure = any(map(directory.is_lost, spec.incarnations))
        return missing() if sure or (missing() and directory.refresh()) else None

    def connect(
        self,
        namespace: str,
        communicator: int,
        processes: Sequence[common_pb2.Endpoint],
        ring: bool,
        hub: Gpu | None,
    ) -> Backend:
        """Makes this process's end of the route that the leader has chosen."""
        if len(processes) == 1:
            return InProcessBackend()
        coordinator = self.rendezvous
        assert isinstance(coordinator, GroupsClient)
        peers, size = [process.address for process in processes], len(processes)
        rank = [process.incarnation for process in processes].index(self.incarnation)
        store = functools.partial(CommunicatorStore, coordinator, namespace, communicator)
        find_ip = functools.partial(reachable_ip, self.endpoint.address, coordinator.address, peers)
        hosts = (GlooBackend if ring else AutoBackend)(store(), rank, size, find_ip)
        if hub is None:
            return hosts
        nccl = NcclBackend(store("nccl/"), rank, size)
        return SupervisedBackend(nccl, hosts, hub.device.torch_device)
