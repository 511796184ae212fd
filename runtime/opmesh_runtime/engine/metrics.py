"""What an engine tells Prometheus."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from opmesh_runtime.collectives.control.service import CollectiveMetrics
from opmesh_runtime.service.metrics import BUCKETS

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context

#: A worker was lost, a worker left in order, or a run failed with every worker still there.
RecoveryCause = Literal["loss", "departure", "failure"]


class EngineMetrics:
    """One engine's counters. A worker adds up those of all its processes."""

    def __init__(self, registry: CollectorRegistry | None) -> None:
        #: Set by the engine. Gauges are worked out when they are scraped.
        self.context: Context | None = None
        self._ops = Counter("opmesh_ops", "Eager ops run or skipped.", registry=registry)
        histogram = functools.partial(Histogram, buckets=BUCKETS, registry=registry)
        self._batch_seconds = histogram(
            "opmesh_op_batch_duration_seconds", "Time that batches of eager ops ran for."
        )
        self.call_seconds = histogram(
            "opmesh_call_duration_seconds", "Time that function calls ran for."
        )
        self.sent_bytes = Counter("opmesh_sent_bytes", "Bytes sent on links.", registry=registry)
        self.received_bytes = Counter(
            "opmesh_received_bytes", "Bytes received on links.", registry=registry
        )
        recoveries = Counter(
            "opmesh_recoveries",
            "Regroupings of replicas, and scheduled functions that were run again.",
            ["cause"],
            registry=registry,
        )
        self.recoveries = {cause: recoveries.labels(cause) for cause in get_args(RecoveryCause)}
        self.collectives = None if registry is None else CollectiveMetrics(registry)
        gauges: dict[str, tuple[str, Callable[[Context], int]]] = {
            "opmesh_handles": ("Live handles.", lambda context: len(context.table)),
            "opmesh_handle_bytes": ("Memory of live handles.", lambda c: c.table.nbytes()),
            "opmesh_queued_items": (
                "Items waiting in lanes. A run of ops is one item.",
                lambda context: sum(lane.depth() for lane in context.lanes()),
            ),
        }
        for name, (text, measure) in gauges.items():
            Gauge(name, text, registry=registry).set_function(self._gauge(measure))

    def ran_ops(self, count: int, started: float) -> None:
        """For a whole batch, since timing an op would cost about as much as a small one does."""
        self._batch_seconds.observe(time.perf_counter() - started)
        self._ops.inc(count)

    def _gauge(self, measure: Callable[[Context], int]) -> Callable[[], float]:
        return lambda: 0 if self.context is None else measure(self.context)
