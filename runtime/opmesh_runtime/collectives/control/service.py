"""What an engine calls to take part in collectives."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping

import torch
from prometheus_client import CollectorRegistry, Counter, Histogram
from torch import Tensor

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import (
    Announcement,
    CollectiveAnswer,
    CollectiveControl,
    CollectiveSpec,
)
from opmesh_protos.v1.report_pb2 import EngineReport
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import kind_name
from opmesh_runtime.base.errors import (
    AbortedError,
    CancelledError,
    InvalidArgumentError,
    OpmeshError,
)
from opmesh_runtime.base.promise import Promise, after_all, failed, resolved, run_blocking
from opmesh_runtime.collectives.control import member
from opmesh_runtime.collectives.control.backend import BackendFactory
from opmesh_runtime.collectives.control.member_call import MemberCall, OrderingQueues, OrderingSlot
from opmesh_runtime.collectives.control.namespace import Namespace
from opmesh_runtime.collectives.control.process import Caller, LocalProcess
from opmesh_runtime.collectives.control.spec import validate
from opmesh_runtime.devices.device import Device
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import TaskInfo
from opmesh_runtime.service.metrics import BUCKETS
from opmesh_runtime.tracing.recorder import short_device, tensor_bytes

_LATEST_KEPT = 64
_GROUPS_REPORTED = 256

_CODES = (OpmeshError.code, *(error.code for error in OpmeshError.__subclasses__()))


class Collectives:
    """One engine's entry to collectives. With no directory, groups form within this process."""

    def __init__(
        self,
        caller: Caller,
        endpoint: common_pb2.Endpoint,
        directory: Directory | None,
        make_backend: BackendFactory,
        metrics: CollectiveMetrics | None,
        devices: Callable[[], Mapping[str, Device]] = dict,
    ) -> None:
        self._process = LocalProcess(endpoint, directory, make_backend, devices)
        self._caller, self._namespace = caller, Namespace(caller, self._process)
        #: Where its groups form.
        self.rendezvous = self._process.rendezvous
        self._metrics = metrics
        self._queues = OrderingQueues()
        self._calls: set[MemberCall] = set()  # It has no lock, since each access is atomic.
        #: The keys of the latest instances that have ended here, of those that are used once.
        self.latest: deque[tuple[int, int]] = deque(maxlen=_LATEST_KEPT)
        self._unsubscribe = None if directory is None else directory.subscribe(self._task_lost)

    def reserve(self, device: str, spec: CollectiveSpec) -> OrderingSlot | None:
        """Takes a slot behind the collectives that share its ordering token, if it has one.

        Give the slot to `run`, or else `leave` it.
        """
        return self._queues.reserve(device, spec)

    def run(
        self,
        device: str,
        spec: CollectiveSpec,
        input: Tensor | OpmeshError,
        slot: OrderingSlot | None = None,
    ) -> Tensor:
        """Takes one member's part, and returns a new row-major tensor, where the input is.

        Blocks until the collective ends, the current cancel token is cancelled, or Ctrl-C. If
        `input` is an error, the instance fails on every member, and here with that very error.
        """
        if (recorder := self._caller.recorder) is None:
            return self._run(device, spec, input, slot)
        with recorder.span(
            recorder.track or f"{short_device(device)} collectives",
            "collective",
            kind_name(spec.kind) if spec.kind in CollectiveSpec.Kind.values() else "unknown",
            # As text, since a reader that keeps numbers as doubles would round them.
            group_key=str(spec.group_key),
            instance_key=str(spec.instance_key),
            group_size=spec.group_size,
            bytes=tensor_bytes(input),
        ):
            return self._run(device, spec, input, slot)

    def _run(
        self,
        device: str,
        spec: CollectiveSpec,
        input: Tensor | OpmeshError,
        slot: OrderingSlot | None,
    ) -> Tensor:
        started = time.perf_counter()
        call = None
        try:
            slot = slot or self.reserve(device, spec)
            validate(spec, device)
            call = MemberCall(self._open_namespace(), device, spec)
            self._calls.add(call)
            if isinstance(input, OpmeshError):
                member.fail(call, slot, input)
            if torch.is_inference_mode_enabled():
                # Other threads work on the buffers, which they could not do to inference tensors.
                with torch.inference_mode(False):
                    result = run_blocking(member.run, call, slot, input)
            else:
                result = run_blocking(member.run, call, slot, input)
        except OpmeshError as error:
            if self._metrics is not None:
                self._metrics.failed(spec, error)
            raise
        finally:
            self._calls.discard(call)
            if slot is not None:
                slot.leave()
        if spec.keys_used_once:
            self.latest.append((spec.group_key, spec.instance_key))
        if self._metrics is not None:
            self._metrics.succeeded(spec, time.perf_counter() - started, input.nbytes)
        return result

    def fail_in_advance(self, device: str, spec: CollectiveSpec, error: OpmeshError) -> None:
        """Has an instance that this member will not issue fail for any other that does.

        Nothing has failed yet, so nothing is counted. All members must be past the instances with
        lower keys that this one has failed in advance. Never blocks.
        """
        member.fail_in_advance(MemberCall(self._open_namespace(), device, spec), error)

    def forget(self, group_key: int) -> None:
        """Drops the record of a group with private keys, which this process will not use again.

        It takes no lock, so a finalizer may call it.
        """
        self._namespace.forget(group_key)

    def handle(self, control: CollectiveControl) -> Promise[CollectiveAnswer]:
        """Takes a `collective_control` item from another process. Never blocks."""
        try:
            namespace = self._open_namespace()
            match control.WhichOneof("kind"):
                case "announcement":
                    return self._announce(control.announcement)
                case "members_of":
                    if (formed := namespace.by_id.get(control.members_of)) is not None:
                        return resolved(CollectiveAnswer(group=formed.group))
                    group = namespace.member_lists.get(control.members_of)
                    answer = Promise[CollectiveAnswer]()
                    return answer.follow(group, lambda whole: CollectiveAnswer(group=whole))
                case "withdrawal":
                    namespace.withdraw(control.withdrawal)
                case "retirement":
                    namespace.retire(control.retirement, control.onward)
                case _:
                    raise InvalidArgumentError("A `collective_control` item is of no known kind.")
        except OpmeshError as error:
            return failed(error)
        return resolved(CollectiveAnswer())

    def partners(self) -> list[common_pb2.Endpoint]:
        """The live processes of its groups, this one included."""
        return self._namespace.endpoints()

    def is_in_any(self, keys: Collection[tuple[int, int]]) -> bool:
        """Whether a member is in any of those instances, by its group's key and its own."""
        specs = (call.spec for call in self._calls.copy())
        return any((spec.group_key, spec.instance_key) in keys for spec in specs)

    def report(self, report: EngineReport) -> None:
        """Fills in `groups` and `waits`."""
        report.waits.extend(call.report() for call in self._calls.copy())
        groups = self._namespace.report()
        groups.sort(key=lambda group: group.HasField("error"))
        report.groups.extend(reversed(groups[-_GROUPS_REPORTED:]))

    def after_withdrawals(self, callback: Callable[[], object]) -> None:
        """Calls back once leaders have heard of this process's cancellations so far.

        Until then, another member's next use of the same keys could still meet a cancelled one.
        The callback must not block.
        """
        after_all(list(self._process.withdrawing), callback)

    def close(self) -> None:
        """Ends the collectives that are under way, and refuses later ones."""
        if self._namespace.closed is not None:
            return
        task = self._process.endpoint.task
        error = CancelledError(f"The collective ended, because its context on {task} was closed.")
        self._namespace.close(error)
        if self._unsubscribe is not None:
            self._unsubscribe()
        self._process.rendezvous.close(error)

    def _open_namespace(self) -> Namespace:
        if (error := self._namespace.closed) is not None:
            raise error_codec.fresh(error)
        return self._namespace

    def _announce(self, announcement: Announcement) -> Promise[CollectiveAnswer]:
        named, own = announcement.group, self._process.endpoint
        formed = self._namespace.by_id.get(named.id)
        if formed is None and not named.members:
            raise AbortedError(f"The collective's group has ended on {own.task}.")
        group = named if formed is None else formed.group
        if group.members[0].endpoint.incarnation == own.incarnation:
            return self._namespace.leader.announce(announcement, group)
        if formed is not None and formed.place is not None:
            return self._namespace.relay.announce(announcement, formed.place)
        raise InvalidArgumentError(
            f"{own.task} was sent an announcement for a group that it does not lead. "
            "A group can hold the devices of workers and of one client."
        )

    def _task_lost(self, task: TaskInfo, reason: str) -> None:
        self._namespace.task_lost(task.name, task.incarnation, reason)


class CollectiveMetrics:
    """The counts and times of collectives. Every label has a small, fixed set of values."""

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
