"""The processes of a chaos run: a coordinator, up to four workers and two clients.

With root, each has a network namespace of its own. Without it they share the loopback, and no link
can be cut.
"""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from opmesh._cluster.processes import ReapedProcesses, ServiceProcess
from tests.chaos.program import Program
from tests.chaos.usage import tidy
from tests.coordinator.harness import environment, until
from tests.other_client import OtherClient
from tests.slow.network import Network, require_namespaces

LIVENESS = 4

_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1", "OPMESH_LOG_LEVEL": "info"}


class Node:
    """A place for one process at a time. Only one fault acts on it in a round."""

    def __init__(self, site, name):
        self.name, self.log = name, site.folder / f"{name}.log"
        self.host = site.network and site.network.host(name)
        #: None while it is meant to be dead.
        self.pid = None
        self._site = site

    def command(self, command):
        return self.host.namespace.inside(command) if self.host else command

    def start(self, command, environ, pass_fd):
        """Lets a node stand in for a process group."""
        logged = ["sh", "-c", 'ulimit -c 0; exec "$@" >>"$0" 2>&1', self.log]
        with self._site.starting:
            self._process = self._site.group.start(
                [*logged, *self.command(command)], environ, pass_fd
            )
        return self._process

    def end(self, number=signal.SIGKILL):
        """Returns the exit code."""
        self.check_running()
        self.pid = None
        self._process.send_signal(number)
        return self._process.wait()

    def check_running(self):
        code = self._process.poll()
        assert code is None, f"{self.name} ended by itself, with code {code}"

    def _serve(self, role, port, *flags, **variables):
        listen = self.host.address(port) if self.host else f"127.0.0.1:{port}"
        flags = (f"--listen={listen}", *flags)
        service = ServiceProcess(self, role, flags, environment(**_ENVIRONMENT, **variables))
        service.wait_ready()
        self.pid, self.address = service.pid, service.ready.address


class Coordinator(Node):
    address = ":0"

    def launch(self):
        flags = (f"--state={self._site.state}", f"--liveness-timeout={LIVENESS}")
        self._serve("coordinator", int(self.address.rpartition(":")[2]), *flags)


class Worker(Node):
    def __init__(self, site, name, shared_memory):
        super().__init__(site, name)
        self._variables = {"OPMESH_SHARED_MEMORY": str(int(shared_memory))}

    def launch(self):
        # On a host of its own it comes back at the same address, as a pod may.
        flags = (f"--coordinator={self._site.coordinator.address}", "--devices=cpu:1")
        self._serve("worker", 7471 if self.host else 0, *flags, **self._variables)


class Client(Node):
    def __init__(self, site, name, **training):
        super().__init__(site, name)
        self._training = training
        self._lock = threading.Lock()  # One request at a time.
        self._lives = 0

    def launch(self):
        if self.pid is None:
            # As a worker does for itself. Freed memory in many arenas would pass for a leak.
            self._other = OtherClient(environment(**_ENVIRONMENT, MALLOC_ARENA_MAX="4"), self.start)
            self._site.callback(self._other.close)
            self.pid = self._process.pid
        self._lives += 1
        address, training = self._site.coordinator.address, self._training
        seed = f"{self._site.seed} {self.name} {self._lives}"
        self._run(lambda kept: setattr(kept, "program", Program(address, seed, **training)))

    def ask(self, method, *args):
        """Calls a method of its `Program`."""
        return self._run(lambda kept: getattr(kept.program, method)(*args))

    def finish(self):
        counts = self._run(lambda kept: vars(kept).pop("program").finish())
        self._run(lambda kept: tidy())
        return collections.Counter(counts)

    def _run(self, function):
        with self._lock:
            return self._other.run(function)


class Site(contextlib.ExitStack):
    def __init__(self, seed, folder):
        super().__init__()
        self.seed, self.folder = seed, folder
        self.starting = threading.Lock()  # Guards `group`.
        self.group = ReapedProcesses()
        self.callback(self.group.close)
        self.state = self.group.folder / "state.db"
        #: Why no link can be cut, if none can.
        self.lack = self.network = None
        try:
            require_namespaces()
            self.network = self.enter_context(Network())
        except pytest.skip.Exception as lack:
            self.lack = lack.msg
        self.coordinator = Coordinator(self, "coordinator")
        # Collectives go over sockets while the last is a member, and else through shared memory.
        self.workers = [Worker(self, f"worker-{x}", shared_memory=x != "d") for x in "abcd"]
        # Only the small model is cheap enough to be copied before each run.
        self.clients = [
            Client(self, "client-1", width=20_000, accumulate=3),
            Client(self, "client-2", width=8, accumulate=1),
        ]
        self.nodes = [self.coordinator, *self.workers, *self.clients]

    def command(self, *arguments):
        """What the `opmesh` command prints."""
        done = subprocess.run(
            self.coordinator.command([sys.executable, "-m", "opmesh", *arguments]),
            env=environment(OPMESH_ADDRESS=self.coordinator.address),
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr

    def client_processes(self):
        """The ids of the clients' processes, by worker."""
        return {worker: _serving(worker.pid) for worker in self.workers if worker.pid}

    def dump_stacks(self):
        """Ends every process, and has it write its threads' stacks to its log."""
        running = [node for node in self.nodes if node.pid]
        (self.folder / "stacks.log").write_text(self.command("stack"))
        for node in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(node.pid, signal.SIGABRT)
                os.kill(node.pid, signal.SIGCONT)
        until(lambda: all(node._process.poll() is not None for node in running))


def _serving(supervisor):
    """Of its template's children, a spare is the one that has no TCP connection."""
    pids = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(supervisor).children(recursive=True):
            with contextlib.suppress(OSError):
                tables = (Path(f"/proc/{child.pid}/net/{name}") for name in ("tcp", "tcp6"))
                rows = [row for t in tables if t.exists() for row in t.read_text().splitlines()]
                sockets = {f"socket:[{row.split()[9]}]" for row in rows}
                folder = Path(f"/proc/{child.pid}/fd")
                if any(os.readlink(fd) in sockets for fd in folder.iterdir()):
                    pids.append(child.pid)
    return pids
