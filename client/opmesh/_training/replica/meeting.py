"""The functions through which the processes of a multi-worker script meet, on their workers."""

from __future__ import annotations

from opmesh._session.ambient import current_body, current_client
from opmesh._training.protocol.messages import RankAssignment
from opmesh._training.replica.replica_group import ReplicaGroup
from opmesh_protos.v1.report_pb2 import EngineReport, WaitReport
from opmesh_runtime.base.promise import Promise

_POLL_SECONDS = 0.01


def exchange(assignment: RankAssignment, number: int, data: bytes) -> list[bytes]:
    body = current_body.get()
    assert body is not None
    group = ReplicaGroup(assignment, body)
    group.begin(number, body.era)
    return group.gather_bytes(data)


def finish_moving() -> None:
    """Waits for the collectives whose data is on its way to this worker now."""
    awaited = _moving()
    while awaited := awaited & _moving():
        Promise[None]().wait(_POLL_SECONDS)


def _moving() -> set[tuple[int, int]]:
    report = EngineReport()
    current_client().engine.collectives.report(report)
    moving = (wait.spec for wait in report.waits if wait.stage == WaitReport.STAGE_MOVING)
    return {(spec.group_key, spec.instance_key) for spec in moving}
