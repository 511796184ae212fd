"""Tells whether the script of `opmesh run` has used a worker.

A Python client says so itself, whichever cluster it uses, by making a file. A program that has only
the stubs cannot, so the cluster's own counters are asked too.
"""

from __future__ import annotations

import http.client
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from opmesh._cluster.launcher import COORDINATOR, ClusterLauncher

_COUNTERS = {
    "opmesh_ops_total",
    "opmesh_call_duration_seconds_count",
    "opmesh_collective_duration_seconds_count",
    "opmesh_collective_failures_total",
}
_SCRAPE_SECONDS = 2.0


def was_used(cluster: ClusterLauncher, marker: Path) -> bool:
    workers = (each.ready for each in cluster.started() if each.ready.task != COORDINATOR)
    return marker.exists() or any(_may_have_worked(str(each.metrics_url)) for each in workers)


def _may_have_worked(metrics_url: str) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(metrics_url, timeout=_SCRAPE_SECONDS) as response:
            page = response.read().decode()
    except (OSError, http.client.HTTPException):
        return True  # Its counts are gone, and what it ran may be why.
    families = text_string_to_metric_families(page)
    return any(s.value for family in families for s in family.samples if s.name in _COUNTERS)
