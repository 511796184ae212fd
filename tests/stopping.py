"""Tells a local cluster's services to stop, with real signals."""

import os
import signal

from opmesh._session import ambient
from tests.support import eventually


def terminate(cluster, task):
    pid = cluster.pid(task)
    os.kill(pid, signal.SIGTERM)
    return pid


def ending(cluster, pid):
    """Waits for that process to end, and says how it did."""
    (service,) = (each for each in cluster._launcher.started() if each.pid == pid)
    return eventually(service.how_it_ended)


def terminate_own_worker():
    """For a function's body. It returns once the worker has told its client."""
    os.kill(os.getpid(), signal.SIGTERM)
    eventually(lambda: ambient.current_body.get().link.drain.declared)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
