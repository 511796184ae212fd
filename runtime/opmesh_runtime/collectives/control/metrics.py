"""Counts and times collectives. Every label has a small, fixed set of values."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Histogram

from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.naming import kind_name
from opmesh_runtime.service.metrics import BUCKETS

_CODES = (OpmeshError.code, *(error.code for error in OpmeshError.__subclasses__()))


class CollectiveMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        seconds = Histogram(
            "opmesh_collective_duration_seconds",
            "A member's time in a collective that succeeded, including the wait for the others.",
            ["kind"],
            buckets=BUCKETS,
            registry=registry,
        )
        sizes = Counter(
            "opmesh_collective_input_bytes",
            "The inputs of members whose collective succeeded.",
            ["kind"],
            registry=registry,
        )
        self._failures = Counter(
            "opmesh_collective_failures",
            "Members whose collective failed, by status code.",
            ["kind", "code"],
            registry=registry,
        )
        # `increase` would miss the first failure of a series that began with it.
        for kind in CollectiveSpec.Kind.values():
            for code in _CODES:
                self._failures.labels(kind_name(kind), code.name)
        # Looking a label up costs more than counting.
        self._by_kind = {
            kind: (seconds.labels(kind_name(kind)), sizes.labels(kind_name(kind)))
            for kind in CollectiveSpec.Kind.values()
        }

    def succeeded(self, spec: CollectiveSpec, seconds: float, size: int) -> None:
        duration, sizes = self._by_kind[spec.kind]
        duration.observe(seconds)
        sizes.inc(size)

    def failed(self, spec: CollectiveSpec, error: OpmeshError) -> None:
        self._failures.labels(kind_name(spec.kind), error.code.name).inc()
