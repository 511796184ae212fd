"""Tells a local cluster's services to stop, with real signals."""

import os
import signal
from pathlib import Path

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


def on_a_worker():
    return Path("/proc/self/comm").read_text() == "opmesh-client\n"


def worker_pid():
    """For a function's body: what `cluster.pid` gives for its task. In the client, its own id."""
    if not on_a_worker():
        return os.getpid()
    template = Path(f"/proc/{os.getppid()}/stat").read_text()
    return int(template.rpartition(")")[2].split()[1])


def kill_own_worker():
    """For a function's body. The whole task is lost, and no fresh process takes its place."""
    assert on_a_worker()
    os.kill(worker_pid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def terminate_own_worker():
    """For a function's body. It returns once the worker has told its client."""
    assert on_a_worker()
    os.kill(worker_pid(), signal.SIGTERM)
    eventually(lambda: ambient.current_body.get().link.drain.declared)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
