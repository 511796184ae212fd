"""The services of one process in a job whose processes all run one script."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from opmesh._cluster import connection
from opmesh._cluster.processes import ReapedProcesses, ServiceProcess, environment
from opmesh._cluster.resolver import ProcessRole, device_choice
from opmesh._session import config, process, user_code
from opmesh_runtime.base.collective_errors import listing
from opmesh_runtime.base.device_spec import DeviceSpec, short_task
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import TaskInfo
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.service.flags import FlagValues
from opmesh_runtime.service.settings import credentials_for

_log = logging.getLogger("opmesh")

NAMESPACE = "multi-worker"
#: How long a process waits for the chief to come, and then for the others, in seconds.
JOIN_SECONDS = 600.0
# When it says whom it is waiting for, and how long the chief's coordinator may be silent.
_NOTICE_SECONDS = 60.0
_SILENCE_SECONDS = 15.0
# The key in torchrun's store under which the chief announces its coordinator's port.
_KEY = "opmesh/coordinator_port"
_STORE_TIMEOUT = timedelta(seconds=60)
_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 2.0

#: `process.lock` guards it.
_current: MultiWorkerProcess | None = None


class MultiWorkerProcess:
    """This process's services in a multi-worker job. The thread that makes strategies owns it.

    The services last until this process exits, and the chief's until the others have left.
    """

    def __init__(self, role: ProcessRole) -> None:
        self.role = role
        #: Numbers the strategies, alike in every process.
        self.ordinals = itertools.count()
        self._credentials = credentials_for(token := _token(), FlagValues({}, os.environ))
        gpus = len(config.list_physical_devices("GPU"))
        devices, visible = device_choice(gpus, role.local_rank)
        self._environ = environment(token, role.neighbours) | visible
        self._owner = os.getpid()
        self._coordinator: ServiceProcess | None = None
        self._group = ReapedProcesses()
        with contextlib.ExitStack() as undo:
            undo.callback(self._group.close)
            self._address = self._host() if role.process == 0 else self._find()
            undo.enter_context(self._connect())
            own = DeviceSpec.from_string(role.tasks[role.process])
            binding = role.binding(role.address)
            self._worker = self._start(
                "worker",
                f"--coordinator={self._address}",
                f"--listen={binding.listen}",
                f"--advertise={binding.advertise}",
                f"--devices={devices}",
                f"--job={own.job}",
                f"--task={own.task}",
            )
            #: The tasks that train, the chief first.
            self.tasks = self._await_peers()
            undo.pop_all()
        user_code.identify_by_name()
        atexit.register(self._end)

    def reconnect(self) -> None:
        """Connects again if the script has reset, and puts the exit handlers in their order."""
        self._connect()
        directory = process.client().engine.directory
        assert directory is not None
        # A new client has other processes on the same workers.
        self.tasks = [directory.tasks.get(task.name, task) for task in self.tasks]
        process.close_first_at_exit()
        atexit.unregister(self._kill_if_crashed)
        atexit.register(self._kill_if_crashed)

    def _start(self, role: str, *arguments: str) -> ServiceProcess:
        service = ServiceProcess(self._group, role, arguments, self._environ)
        service.wait_ready()
        return service

    def _host(self) -> Address:
        """Starts the coordinator, and returns its address."""
        known = self.role.coordinator
        listen = self.role.binding(known).listen
        if not self.role.through_store:
            self._coordinator = self._start("coordinator", f"--listen={listen}")
            return known
        # Any port that is worked out from MASTER_PORT may be another job's. So the coordinator
        # takes a free one, and the other processes read it from torchrun's store.
        self._coordinator = self._start("coordinator", f"--listen={Address(listen.host, 0)}")
        port = Address.parse(self._coordinator.ready.address).port
        _store(known).set(_KEY, str(port))
        return Address(known.host, port)

    def _find(self) -> Address:
        if not self.role.through_store:
            return self.role.coordinator
        with self._needing_the_chief():
            return _find_coordinator(self.role.coordinator, self._credentials)

    def _connect(self) -> connection.Connection:
        address, client = self._address, process.client()
        directory = client.engine.directory
        if directory is not None and client.context.description.namespace != NAMESPACE:
            raise connection.already_connected(directory.address)
        with self._needing_the_chief():
            return connection.connect_with(
                str(address), self._credentials, timeout=JOIN_SECONDS, namespace=NAMESPACE
            )

    @contextlib.contextmanager
    def _needing_the_chief(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            chief = self.role.tasks[0]
            raise UnavailableError(
                f"The chief, {short_task(chief)}, has not come. Its script starts the coordinator, "
                f"when it makes its strategy. {error.message}",
                chief,
            ) from None

    def _await_peers(self) -> list[TaskInfo]:
        directory, names = process.client().engine.directory, self.role.tasks
        assert directory is not None
        started, told = time.monotonic(), False

        def decided(tasks: Mapping[str, TaskInfo]) -> bool:
            lost = any(name in tasks and not tasks[name].alive for name in names)
            return lost or all(name in tasks for name in names)

        while True:
            if not directory.refresh_with_retry(_SILENCE_SECONDS):
                raise _lost(names[0], "its coordinator does not answer")
            tasks = directory.tasks
            for name in names:
                if name in tasks and not tasks[name].alive:
                    raise _lost(name, tasks[name].reason)
            connection.check_versions(tasks.values())
            absent = [short_task(name) for name in names if name not in tasks]
            if not absent:
                return [tasks[name] for name in names]
            waited = time.monotonic() - started
            if waited > JOIN_SECONDS:
                raise UnavailableError(
                    f"{listing(absent)} did not come in {JOIN_SECONDS:g} s. Start the script for "
                    "every task, with the same cluster and the same OPMESH_TOKEN.",
                    absent[0],
                )
            if waited > _NOTICE_SECONDS and not told:
                _log.warning("Waiting up to %g s for %s to start.", JOIN_SECONDS, listing(absent))
                told = True
            directory.wait_for(decided, 1.0)  # Or each join would bring a call from every process.

    def _kill_if_crashed(self) -> None:
        """Runs before the context closes, which the others would take for a cancellation."""
        if os.getpid() == self._owner and process.crashed():
            self._group.close()
            self._owner = 0

    def _end(self) -> None:
        if os.getpid() != self._owner:
            return
        try:
            self._worker.kill()  # This tells the processes that still train with it.
            if self._coordinator is not None:
                with contextlib.suppress(OpmeshError, KeyboardInterrupt):
                    self._outlive_peers(self._coordinator)
        finally:
            self._group.close()

    def _outlive_peers(self, coordinator: ServiceProcess) -> None:
        def gone(tasks: Mapping[str, TaskInfo]) -> bool:
            others = (tasks[name] for name in self.role.tasks[1:] if name in tasks)
            return bool(tasks) and not any(task.alive for task in others)

        with contextlib.closing(Directory(str(self._address), self._credentials)) as directory:
            directory.start()
            while coordinator.how_it_ended() is None:
                if directory.wait_for(gone, 1.0):
                    return


def join(role: ProcessRole) -> MultiWorkerProcess:
    """Returns once every process has come. Later calls give the same object."""
    global _current
    with process.lock:
        if _current is None:
            if (directory := process.client().engine.directory) is not None:
                raise connection.already_connected(directory.address)
            _current = MultiWorkerProcess(role)
        elif _current.role != role:
            raise FailedPreconditionError(
                "This process already has its place in a multi-worker job, and cannot take "
                "another. Give each of its strategies the same cluster and task."
            )
        _current.reconnect()
        return _current


def _token() -> str:
    if token := os.environ.get("OPMESH_TOKEN", "").strip():
        return token
    raise InvalidArgumentError(
        "OPMESH_TOKEN must be set, since a worker runs the code of whoever has it. Make a secret, "
        "as with `export OPMESH_TOKEN=$(openssl rand -hex 32)`, and give it to every process."
    )


def _lost(task: str, reason: str) -> UnavailableError:
    return UnavailableError(
        f"{short_task(task)} was lost before all processes had come ({reason}). Its output may say "
        "why. Start every process again.",
        task,
    )


def _find_coordinator(master: Address, credentials: Credentials) -> Address:
    """Waits for a port that answers, since the store outlives torchrun's restarts of the job."""
    store = _store(master)
    for _ in Backoff(_POLL_SECONDS, timeout=JOIN_SECONDS):
        if store.check([_KEY]):
            address = Address(master.host, int(store.get(_KEY)))
            with contextlib.closing(Directory(str(address), credentials)) as directory:
                if directory.try_connect(_CONNECT_SECONDS):
                    return address
    raise UnavailableError(f"No coordinator was announced at {master} in {JOIN_SECONDS:g} s.")


def _store(master: Address) -> TCPStore:
    return TCPStore(master.host, master.port, is_master=False, timeout=_STORE_TIMEOUT)
