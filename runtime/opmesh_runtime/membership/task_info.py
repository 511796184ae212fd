"""What the coordinator knows of one task."""

from __future__ import annotations

from dataclasses import dataclass, field

from opmesh_protos.v1 import common_pb2, coordinator_pb2


@dataclass(frozen=True)
class TaskInfo:
    """A task of the server_def, and the last process that held it."""

    name: str
    address: str
    incarnation: int
    #: Full names.
    devices: tuple[str, ...]
    alive: bool
    versions: common_pb2.Versions = field(default_factory=common_pb2.Versions, hash=False)
    #: If it is not alive, why: a clause such as "its connection to the coordinator closed".
    reason: str = ""
    #: The id that the process has for its whole life, under any name and incarnation.
    process: int = 0
    #: What the process advertises. An update may have made `address` another name for that.
    own_address: str = ""

    @property
    def endpoint(self) -> common_pb2.Endpoint:
        return common_pb2.Endpoint(
            task=self.name, address=self.address, incarnation=self.incarnation
        )

    def to_proto(self) -> coordinator_pb2.Task:
        return coordinator_pb2.Task(
            endpoint=self.endpoint,
            devices=self.devices,
            versions=self.versions,
            alive=self.alive,
            reason=self.reason,
            process=self.process,
            own_address=self.own_address,
        )

    @staticmethod
    def from_proto(task: coordinator_pb2.Task) -> TaskInfo:
        versions = common_pb2.Versions()
        versions.CopyFrom(task.versions)  # A part of a message keeps all of it in memory.
        return TaskInfo(
            name=task.endpoint.task,
            address=task.endpoint.address,
            incarnation=task.endpoint.incarnation,
            devices=tuple(task.devices),
            alive=task.alive,
            versions=versions,
            reason=task.reason,
            process=task.process,
            own_address=task.own_address,
        )
