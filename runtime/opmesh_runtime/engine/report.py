"""What an engine says about itself, for `opmesh status`."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import TYPE_CHECKING

from opmesh_protos.v1 import report_pb2
from opmesh_runtime.engine.running import long_calls

if TYPE_CHECKING:
    from opmesh_runtime.engine.engine import Engine

LONG_CALL_SECONDS = 5.0
_MAX_CALLS = 32


def engine_report(engine: Engine) -> report_pb2.EngineReport:
    """Waits for no lane, since the report matters most when they are stuck."""
    report = report_pb2.EngineReport(endpoint=engine.endpoint, process_bytes=_resident_bytes())
    for context in engine.contexts():
        report.contexts.add(
            context=context.description,
            handles=len(context.table),
            bytes=context.table.nbytes(),
            queued=sum(lane.depth() for lane in context.lanes()),
        )
    for call in long_calls(engine, LONG_CALL_SECONDS, _MAX_CALLS):
        entry = report.calls.add(
            name=call.name, device=call.device, context=call.context, stack=call.stack
        )
        entry.running.FromNanoseconds(int(call.seconds * 1e9))
    engine.collectives.report(report)
    return report


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
