"""The processes of a chaos run: a coordinator, and the others that its scenario asks for.

With root, each has a network namespace of its own. Without it they share the loopback, and no link
can be cut.
"""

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
from tests.bundles import use_a_chain
from tests.chaos.program import Program
from tests.chaos.usage import tidy
from tests.coordinator.harness import environment, until
from tests.deploy import s3_server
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

    def client_processes(self):
        """The processes that it has started for clients."""
        return []

    def check_running(self):
        code = self._process.poll()
        assert code is None, f"{self.name} ended by itself, with code {code}"

    def _serve(self, role, port, *flags, **variables):
        listen = self.host.address(port) if self.host else f"127.0.0.1:{port}"
        flags = (f"--listen={listen}", *flags)
        service = ServiceProcess(self, role, flags, self._site.environment(**variables))
        service.wait_ready()
        self.pid, self.address = service.pid, service.ready.address


class Coordinator(Node):
    address = ":0"

    def launch(self):
        flags = (f"--state={self._site.state}", f"--liveness-timeout={LIVENESS}")
        self._serve("coordinator", int(self.address.rpartition(":")[2]), *flags)


class Worker(Node):
    def __init__(self, site, name, *flags, shared_memory=True):
        super().__init__(site, name)
        self._flags = ("--devices=cpu:1", f"--cache-dir={site.group.folder / name}", *flags)
        paths = (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))
        self._variables = {
            "OPMESH_SHARED_MEMORY": str(int(shared_memory)),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }

    def launch(self):
        # On a host of its own it comes back at the same address, as a pod may.
        flags = (f"--coordinator={self._site.coordinator.address}", *self._flags)
        self._serve("worker", 7471 if self.host else 0, *flags, **self._variables)

    def client_processes(self):
        """Of its template's children, a spare is the one that has no TCP connection."""
        return [each for each in self._family("opmesh-client") if _has_connection(each.pid)]

    def scripts(self):
        """Those of jobs, which are their keepers' children."""
        found = []
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                if any(word.endswith("keeper.py") for word in process.cmdline()):
                    found += process.children()
        return found

    def _family(self, name=None):
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.pid).children(recursive=True) if self.pid else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    family += [process] if name in (None, process.name()) else []
        return family


class Store(Node):
    """An S3 server. Its clients wait until it is ready."""

    def __init__(self, site, name):
        super().__init__(site, name)
        (folder := site.group.folder / name).mkdir()
        ip = self.host.ip if self.host else "127.0.0.1"
        self._command, self._variables, port = s3_server.prepare(folder, ip)
        site.variables |= s3_server.variables_for(ip, port)

    def launch(self):
        with open(os.devnull) as unused:
            self.pid = self.start(self._command, os.environ | self._variables, unused.fileno()).pid


class Client(Node):
    def __init__(self, site, name, makers):
        super().__init__(site, name)
        self._makers = makers
        self._lock = threading.Lock()  # One request at a time.

    def launch(self):
        if self.pid is None:
            # As a worker does for itself. Freed memory in many arenas would pass for a leak.
            self._other = OtherClient(self._site.environment(MALLOC_ARENA_MAX="4"), self.start)
            self._site.callback(self._other.close)
            self.pid = self._process.pid
            self._run(lambda kept: os.nice(8))  # Like its processes on the workers.
            if self._site.seed % 2:
                self._run(lambda kept: use_a_chain())
        address, makers = self._site.coordinator.address, self._makers
        self._run(lambda kept: setattr(kept, "program", Program(address, makers)))

    def ask(self, method, *args):
        """Calls a method of its `Program`."""
        return self._run(lambda kept: getattr(kept.program, method)(*args))

    def finish(self):
        counts = self._run(lambda kept: vars(kept).pop("program").finish())
        self._run(lambda kept: tidy())
        return counts

    def _run(self, function):
        with self._lock:
            return self._other.run(function)


class Site(contextlib.ExitStack):
    def __init__(self, scenario, seed, folder):
        super().__init__()
        self.scenario, self.seed, self.folder = scenario, seed, folder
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
        #: What its processes have in their environment.
        self.variables = dict(_ENVIRONMENT)
        self.coordinator = Coordinator(self, "coordinator")
        self.stores = [Store(self, "store")] if scenario.has_store else []
        # Collectives go over sockets while the last is a member, and else through shared memory.
        *sharing, last = (f"worker-{letter}" for letter in "abcd"[: scenario.workers])
        self.workers = [Worker(self, name) for name in sharing]
        self.workers.append(Worker(self, last, shared_memory=False))
        self.servers = [
            Worker(self, f"server-{index}", "--job=ps", f"--task={index}")
            for index in range(scenario.servers)
        ]
        self.clients = []

    @property
    def nodes(self):
        """Those that run opmesh."""
        return [self.coordinator, *self.workers, *self.servers, *self.clients]

    def open(self):
        """Starts what the others must know of, and makes the clients."""
        for node in (*self.stores, self.coordinator):
            node.launch()
        for number, makers in enumerate(self.scenario.clients(self), 1):
            self.clients.append(Client(self, f"client-{number}", makers))

    def environment(self, **variables):
        return environment(**self.variables, **variables)

    def command(self, *arguments):
        """What the `opmesh` command prints."""
        done = subprocess.run(
            self.coordinator.command([sys.executable, "-m", "opmesh", *arguments]),
            env=environment(OPMESH_ADDRESS=self.coordinator.address),
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr

    def dump_stacks(self):
        """Ends every process, and has it write its threads' stacks to its log."""
        running = [node for node in self.nodes if node.pid]
        (self.folder / "stacks.log").write_text(self.command("stack"))
        for node in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(node.pid, signal.SIGABRT)
                os.kill(node.pid, signal.SIGCONT)
        until(lambda: all(node._process.poll() is not None for node in running))


def _has_connection(pid):
    with contextlib.suppress(OSError):
        tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
        rows = [row for t in tables if t.exists() for row in t.read_text().splitlines()]
        sockets = {f"socket:[{row.split()[9]}]" for row in rows}
        return any(os.readlink(fd) in sockets for fd in Path(f"/proc/{pid}/fd").iterdir())
    return False
