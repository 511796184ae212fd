"""What the cluster tells Prometheus."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from opmesh_coordinator import causes

_PREFIX = "opmesh_coordinator_"


class ClusterMetrics(Collector):
    """A scrape takes all its values at one moment."""

    def __init__(self, counts: Callable[[], dict[str, int]]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        counts = self._counts()
        for name, text, key in (
            ("server_def_version", "The version of the server_def.", "version"),
            ("contexts", "Clients' contexts that are live.", "contexts"),
            ("watchers", "Open Watch streams.", "watchers"),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, counts[key])
        members = GaugeMetricFamily(
            f"{_PREFIX}members", "Tasks of the server_def, and spares.", labels=["state"]
        )
        for state in ("alive", "lost", "spare"):
            members.add_metric([state], counts[state])
        yield members
        losses = CounterMetricFamily(
            f"{_PREFIX}member_losses", "Tasks whose process has gone.", labels=["cause"]
        )
        for reason, cause in causes.CAUSE_LABELS.items():
            losses.add_metric([cause], counts.get(reason, 0))
        yield losses
