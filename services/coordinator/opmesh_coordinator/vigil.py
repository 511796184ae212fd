"""Looks in on the workers that have not come back to a recovering coordinator."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from opmesh_coordinator.cluster import Cluster
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.membership.identity import is_busy
from opmesh_runtime.membership.task_info import TaskInfo
from opmesh_runtime.rpc.credentials import Credentials

_SHORTEST_PAUSE = 0.1
_LONGEST_PROBE = 1.0
_MOST_AT_ONCE = 512


class RecoveryProber:
    """Registering takes the GIL, so a worker whose function holds that is given more time."""

    def __init__(self, cluster: Cluster, credentials: Credentials, recovery: float) -> None:
        self._cluster = cluster
        self._credentials = credentials
        # Most workers are back before the first round, and several rounds fit into a recovery.
        self._pause = max(recovery / 6, _SHORTEST_PAUSE)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opmesh-prober", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        with contextlib.suppress(UnavailableError):  # The coordinator is stopping.
            while not self._closed.wait(self._pause):
                with ThreadPoolExecutor(_MOST_AT_ONCE, "opmesh-prober") as pool:
                    list(pool.map(self._probe, self._cluster.awaited()))

    def _probe(self, task: TaskInfo) -> None:
        if is_busy(task.address, self._credentials, min(self._pause, _LONGEST_PROBE)):
            self._cluster.extend_deadline(task.process)
