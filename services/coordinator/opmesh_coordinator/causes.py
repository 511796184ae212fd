"""Why a task's process is gone: each cause as people are told it, and as a metric's label."""

from __future__ import annotations

from opmesh_runtime.transport.departure import TOLD_TO_STOP

DISCONNECTED = "its connection to the coordinator closed or went silent"
OVERDUE = "it did not come back after the coordinator had been away"
REPLACED = "another process took its address"
REMOVED = "the server_def was changed"
STOPPED = TOLD_TO_STOP

CAUSE_LABELS = {
    DISCONNECTED: "disconnected",
    OVERDUE: "overdue",
    REPLACED: "replaced",
    REMOVED: "removed",
    STOPPED: "stopped",
}
