"""The issuing side of one context: finds devices, keeps their peers, and raises their failures."""

from __future__ import annotations

import contextlib
import linecache
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from opmesh._deferred import recording  # noqa: F401 - It must see meta models made.
from opmesh._session import user_code
from opmesh._session.call_context import current_body
from opmesh._session.executor import PendingWork
from opmesh._session.generators import CapturedGenerators
from opmesh._session.lane import Lane
from opmesh._session.peer import OBJECT, Handle, Peer, PeerDevice, Storage
from opmesh._session.settings import settings
from opmesh._session.user_code import BaseUnpickler
from opmesh_protos.v1 import common_pb2, tensor_pb2, worker_pb2
from opmesh_runtime.base import clock, error_codec, threads
from opmesh_runtime.base.device_spec import LOCAL_TASK, DeviceSpec, matches, short_task
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.engine.context import Context
from opmesh_runtime.engine.handles import StoredObject
from opmesh_runtime.membership.view import (
    ClusterView,
    FilteredView,
    TaskInfo,
    is_worker,
    job_and_index,
    lost_error,
)
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.transport.link import Link

# How soon a handle that is dropped while nothing else happens is released, in seconds. The pause
# grows to the second figure while none is dropped.
_SWEEP_SECONDS, _IDLE_SWEEP_SECONDS = 0.05, 0.25
# How long later work waits for an engine that is slow to confirm a notice.
_NOTICE_SECONDS = 2.0
_NO_VIEW = ClusterView()
_DEVICES_LISTED = 32


class ProjectUploads(Protocol):
    """What sends a client's `working_dir`, `env` and `pip` to its workers."""

    #: Grows whenever a worker has been prepared.
    revision: int

    def is_prepared(self, task: str) -> bool: ...

    def close(self) -> None: ...


class Client:
    """The issuer of one context's work.

    The user's process has one. So does each of its processes on workers, for its functions.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.engine = context.engine
        self._own = DeviceSpec.from_string(self.engine.endpoint.task)
        self._lock = threading.Lock()  # Guards additions to `_peers`. Each access is atomic.
        self._peers: dict[Link, Peer] = {}
        # Each is valid for one view. Any thread may replace either pair, or add to the first.
        self._resolved: tuple[object, dict[DeviceSpec, PeerDevice]] = (None, {})
        self._seen = (_NO_VIEW, FilteredView(self.engine.endpoint.task, _NO_VIEW))
        self._closing: Promise[None] = Promise()
        self._sweeping = False
        #: Lanes that were lost with submitted calls in them, and the position of the last.
        self.lost_calls: dict[Lane, int] = {}
        #: The queues of its own that have work pending or a failure to report.
        self.pending_work: set[PendingWork] = set()
        #: What needs the workers one last time, however it closes: a trace, or a save.
        self.before_close: list[Callable[[], None]] = []
        #: If it has a project. Set under `process.lock`, as it connects.
        self.project: ProjectUploads | None = None
        #: The generators that its functions have captured.
        self.generators = CapturedGenerators()
        #: The last copy of each function that compiles, by device and name. A call takes it out.
        self.compiled: dict[tuple[str, str], Any] = {}
        context.token.add(self._closing.fail)
        user_code.send_code_by_value()

    @property
    def closed(self) -> bool:
        return self._closing.done

    def peers(self) -> list[Peer]:
        return [peer for peer in self._peers.copy().values() if peer.link.error is None]

    def peer(self, endpoint: common_pb2.Endpoint) -> Peer:
        link = self.context.link_to(endpoint)
        if (peer := self._peers.get(link)) is not None:
            return peer
        with self._lock:
            if (peer := self._peers.get(link)) is None:
                peer = Peer(self, link)
                if self.context.seed is not None and not self.context.links.is_foreign(link):
                    link.send(worker_pb2.Item(seed=self.context.seed))
                for id, serial, left in clock.pauses():
                    pause = worker_pb2.Pause(client=id, serial=serial, seconds=round(left))
                    pause.namespace = self.context.namespace
                    link.send(worker_pb2.Item(pause=pause))
                self._peers[link] = peer
                link.ended.on_done(lambda _: self._peers.pop(link))
            self._forget_heard_losses()
            start, self._sweeping = not self._sweeping, True
        if start:
            threads.spawn(self._sweep, "opmesh-releases")
        return peer

    def tasks(self) -> Mapping[str, TaskInfo]:
        """The tasks and devices that this task's filter lets it see."""
        if self.engine.directory is not None:
            self.engine.directory.look_up(None)
        return self._filtered_view().tasks

    def task(self, name: str) -> TaskInfo | None:
        """One of `tasks`. It does not make a worker follow all the others."""
        if self.engine.directory is not None:
            self.engine.directory.look_up([name])
        return self._filtered_view().tasks.get(name)

    def note_view(self, call: worker_pb2.Call) -> None:
        """Has the call's body see a cluster that is no older than this process does."""
        if (directory := self.engine.directory) is not None:
            call.server_def_version, call.latest_crash = directory.version, directory.latest_crash
            call.device_filters = bool(directory.view.device_filters)

    def catch_up(self, call: worker_pb2.Call) -> None:
        if (directory := self.engine.directory) is not None:
            directory.catch_up(call.server_def_version, call.device_filters, call.latest_crash)

    def resolve(self, spec: DeviceSpec) -> PeerDevice:
        """The first device that the name matches. With no job, it is one of this task's."""
        now = self.engine.directory.view if self.engine.directory else _NO_VIEW
        view, devices = self._resolved
        if view is not now:
            devices = {}
            self._resolved = (now, devices)
        device = devices.get(spec)
        if device is None or device.peer.link.error is not None:
            device, exact = self._find(spec)
            if exact:
                devices[spec] = device
        return device

    def handle(self, message: tensor_pb2.Handle, storage: Storage | None = None) -> Handle:
        """Takes over one reference to a handle that has no work queued on it."""
        if not self._filtered_view().sees(message.device):
            raise self._unknown(DeviceSpec.from_string(message.device))
        device = self.peer(message.owner).device(message.device)
        meta = Meta.from_proto(message.meta) if message.HasField("meta") else OBJECT
        storage = storage or Storage(message.storage)
        storage.shared = storage.shared or message.shared
        return Handle(device, message.id, meta, storage)

    def keep(self, value: object, device_name: str, replaceable: bool = False) -> Handle:
        """Gives an object to one of this process's own devices, without copying it."""
        device = self.peer(self.engine.endpoint).device(device_name)
        id = device.peer.new_id()
        self.context.table.objects[id] = StoredObject(value, replaceable)
        handle = Handle(device, id, OBJECT, Storage(id))
        handle.storage.shared = True
        return handle

    def report(self, errors: Sequence[common_pb2.Error], only: Peer | None = None) -> BaseException:
        """Tells every engine that the user has these failures, and returns what to raise.

        A function is not the user. A failure that it only inherited goes on with its exception.
        `only` is as for `dismiss`.
        """
        body = current_body.get()
        failures = [error for error in errors if error.failure]
        self.dismiss([e.failure for e in failures if body is None or body.owns(e.lane)], only)
        exception = exception_for(errors)
        if body is not None and errors[0].failure and not body.owns(errors[0].lane):
            vars(exception)[INHERITED] = (errors[0].failure, errors[0].lane)
        return exception

    def dismiss(self, failures: Sequence[int], only: Peer | None = None) -> None:
        """`only` is the one engine that can know of them, if there is such a one."""
        if failures:
            for peer in [only] if only else self.peers():
                self.notify(peer, worker_pb2.Item(reported=worker_pb2.Reported(failures=failures)))

    def notify(self, peer: Peer, item: worker_pb2.Item) -> None:
        """Sends a cancellation or a report, which later work on other links must not overtake."""
        request = peer.link.request(item)
        self.context.notices.add(request)
        request.on_done(self.context.notices.discard)
        peer.unwanted.update(numbers := (request.id, item.cancel.request))
        request.on_done(lambda _: peer.unwanted.difference_update(numbers))

    def wait_for_notices(self) -> None:
        """Call it before work that reaches engines by other links: functions and collectives."""
        deadline = time.monotonic() + _NOTICE_SECONDS
        for request in self.context.notices.copy():
            request.wait(deadline - time.monotonic())
            self.context.notices.discard(request)

    def _forget_heard_losses(self) -> None:
        """Without this, a client would keep the peer of every worker that it has ever lost."""
        for lane in list(self.lost_calls):
            if not lane.unheard:
                del self.lost_calls[lane]

    def _filtered_view(self) -> FilteredView:
        now = self.engine.directory.view if self.engine.directory else _NO_VIEW
        view, filtered = self._seen
        if view.tasks is not now.tasks or view.device_filters is not now.device_filters:
            filtered = FilteredView(self.engine.endpoint.task, now)
            self._seen = (now, filtered)
        return filtered

    def _find(self, spec: DeviceSpec) -> tuple[PeerDevice, bool]:
        home = self._own if spec.job is None else DeviceSpec(spec.job, 0, 0)
        task = str(home.merge(DeviceSpec(None, spec.replica, spec.task)))
        task = self.task_named(task)
        wanted = DeviceSpec(device_type=spec.device_type, device_index=spec.device_index)
        names: Sequence[str] = ()
        if task == self.engine.endpoint.task:
            endpoint, names = self.engine.endpoint, list(self.engine.devices)
        elif task == LOCAL_TASK:
            # Only the client knows its devices, so it is left to refuse an unknown one.
            endpoint = common_pb2.Endpoint(task=task, incarnation=self.context.id)
            names = [f"{task}/device:{spec.device_type or 'CPU'}:{spec.device_index or 0}"]
        elif (info := self._live_task(task)) is not None:
            endpoint, names = info.endpoint, info.devices
        for name in names:
            if matches(wanted, DeviceSpec.from_string(name)):
                return self.peer(endpoint).device(name), True
        if names and settings.soft_placement and task == self.engine.endpoint.task:
            return self.peer(endpoint).device(names[0]), False
        raise self._unknown(spec)

    def task_named(self, task: str) -> str:
        """A job of n workers may also call them task:0 to task:n-1, whichever it has been given."""
        if not (self.context.description.job.id and is_worker(task)) or self.task(task):
            return task
        if self.engine.directory is not None:
            self.engine.directory.refresh()
        own = {job_and_index(name)[1]: name for name in self.tasks() if is_worker(name)}
        absent = (index for index in range(len(own)) if index not in own)
        stand_ins = (name for index, name in own.items() if index >= len(own))
        return dict(zip(absent, stand_ins, strict=True)).get(job_and_index(task)[1], task)

    def _live_task(self, task: str) -> TaskInfo | None:
        info = self.task(task)
        if (info is None or not info.alive) and self.engine.directory is not None:
            self.engine.directory.refresh()
            info = self.task(task)
        if info is not None and not info.alive:
            raise lost_error(task, "it is not running")
        return info

    def _unknown(self, spec: DeviceSpec) -> InvalidArgumentError:
        own = list(self.engine.devices)
        names = own + [n for info in self.tasks().values() for n in info.devices if n not in own]
        listed = ", ".join(names[:_DEVICES_LISTED])
        more = f" and {len(names) - _DEVICES_LISTED} more" if names[_DEVICES_LISTED:] else ""
        hint = "" if self.engine.directory else " For workers, call om.connect() first."
        if self.context.description.job.id:
            hint = " A submitted job sees only its own workers: see `opmesh submit --workers`."
        if (parts := self._filtered_view().filter) is not None:
            task = short_task(self.engine.endpoint.task)
            hint = f" The server_def gives {task} the device filter {list(parts)}."
        return InvalidArgumentError(f"{spec} is an unknown device. There are {listed}{more}.{hint}")

    def _sweep(self) -> None:
        pause = _SWEEP_SECONDS
        while not self._closing.wait(pause):
            pause = min(2 * pause, _IDLE_SWEEP_SECONDS)
            for peer in self.peers():
                if peer.dropped or peer.dropped_lanes:
                    peer.sweep()
                    pause = _SWEEP_SECONDS


#: The attribute under which an exception in a function keeps the failure that it stands for.
INHERITED = "_opmesh_failure"

_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


def exception_for(errors: Sequence[common_pb2.Error]) -> BaseException:
    """The first error, with a note for each other one that says something else."""
    first = errors[0]
    exception: BaseException = error_codec.from_proto(first)
    if first.traceback:
        exception.__cause__ = error_codec.RemoteTraceback(
            f"\n{_BARE_FRAME.sub(_quote, first.traceback)}"
        )
    if first.pickled_exception:
        # If its class does not exist here, the message names it.
        with contextlib.suppress(Exception):
            cause = exception.__cause__
            exception = BaseUnpickler(first.pickled_exception).load()
            exception.__cause__ = cause
    for message in dict.fromkeys(error.message for error in errors):
        if message != first.message:
            exception.add_note(f"Also: {message}")
    return exception


def _quote(frame: re.Match[str]) -> str:
    """Adds the source line, which a worker lacks for a notebook's cell or another host's file."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
