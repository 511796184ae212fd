"""A formed group, and the communicator that launches its instances in the leader's order."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import CollectiveAnswer, Group
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.collective_errors import member_lost
from opmesh_runtime.base.errors import AbortedError, OpmeshError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.collectives.control.backend import (
    Backend,
    CollectiveWork,
    FastPath,
    Gpu,
    TransportError,
    default_stream,
)
from opmesh_runtime.collectives.control.kinds import CollectiveOp, LaunchArgs, RankLayout
from opmesh_runtime.collectives.protocol.topology import Tree, head_of, lists_members
from opmesh_runtime.membership.view import CLIENT_CLOSED
from opmesh_runtime.tensors.raw import to_host

# How long the other processes get to finish with a communicator that is released, in seconds.
_RELEASE_TIMEOUT = 60.0
KEY_CLASSES = 4093


class FormedGroup:
    """A group that has formed, as one process sees it."""

    def __init__(self, group: Group, incarnation: int, keys_used_once: bool) -> None:
        self.group, self.id, tree = group, group.id, Tree(group)
        #: By incarnation, in rank order.
        self.processes = dict(zip(tree.index, tree.processes, strict=True))
        self.leader = group.members[0].endpoint
        self.leads = self.leader.incarnation == incarnation
        index, place = tree.index[incarnation], tree.place(incarnation)
        own = range(tree.starts[index], tree.starts[index + 1])
        #: Of this process's devices.
        self.ranks = {group.members[rank].device: rank for rank in own}
        self.layout = RankLayout(tree.counts, index, own.start)
        #: Whether its members have come down a tree, so that all above this process know it.
        self.has_tree = place is not None
        #: None unless announcements go up that tree. They do only if keys are used once, since
        #: others are paired by their order.
        self.place = place if keys_used_once else None
        # Any thread may set these three, and nothing clears them. Waiting members poll them.
        #: A task that was lost, and why.
        self.lost: tuple[str, str] | None = None
        #: Why the group broke, if this process heard of that before any loss.
        self.error: OpmeshError | None = None
        #: An instance has been agreed, so every member knows that the group has formed.
        self.confirmed = False
        #: The communicator that it last used, if each process has one member. The group goes by
        #: way of this to the fast path, so that it keeps no memory of one that has been closed.
        self.communicator: Communicator | None = None
        #: Keys of failed instances, modulo `KEY_CLASSES` so that they take bounded room. Only the
        #: leader knows how often each member has used them.
        self.failed_keys: set[int] = set()

    @property
    def reported(self) -> Group:
        """The group for `opmesh status`, which needs the members from only a few."""
        lists = lists_members(self.layout.process, len(self.processes))
        return self.group if lists else head_of(self.group)

    @property
    def has_vacancy(self) -> bool:
        """Whether a member's client has closed, which leaves its place to another client."""
        return self.lost is not None and self.lost[1] == CLIENT_CLOSED

    @property
    def forms_anew(self) -> bool:
        """Whether its next collective joins again, where another loss would need a reset."""
        return self.lost is not None and (self.group.private_keys or self.has_vacancy)

    def fault(self, name: str) -> OpmeshError:
        """The error for the collective called `name`, once `error` or `lost` is set."""
        if self.error is not None:
            return error_codec.fresh(self.error)
        assert self.lost is not None
        return member_lost(name, *self.lost)


class Contribution(NamedTuple):
    """What one member brings to an instance that has been agreed."""

    response: CollectiveAnswer
    rank: int
    layout: RankLayout
    op: CollectiveOp
    timeout: float
    #: Where its buffer is, unless that is on the host.
    gpu: Gpu | None


class _PendingLaunch(NamedTuple):
    contributions: dict[int, Contribution]
    launched: Promise[CollectiveWork]


class Communicator:
    """The queue of instances that one set of processes launches on one back end.

    It has no thread: whoever brings the last contribution to an instance launches it.
    """

    def __init__(
        self,
        identity: int,
        processes: frozenset[int],
        backend: Backend | None,
        hub: Gpu | None = None,
    ) -> None:
        self.id = identity
        #: Where this process's members are combined, unless that is on the host.
        self.hub = hub
        #: The incarnations that it joins.
        self.processes = processes
        #: What the back end said when it failed. Any thread may set it.
        self.transport_error: str | None = None
        self._lock = threading.Lock()  # Guards the fields below.
        #: That of its back end, while that is connected.
        self.fast_path: FastPath | None = None
        #: Why it was retired.
        self.error: OpmeshError | None = None
        #: The id of the group whose collective met that error, or 0.
        self.failed_group = 0
        self._backend = backend
        self._pending: dict[int, _PendingLaunch] = {}
        self._next_sequence = 0
        self._launcher: int | None = None
        self._last_sequence: int | None = None  # Set from its release until that is launched.
        if backend is not None:
            backend.ready.on_done(self._connected)

    def contribute(self, contribution: Contribution) -> Promise[CollectiveWork]:
        """The promise resolves when the instance is launched. Contributing again does no harm."""
        sequence = contribution.response.sequence
        with self._lock:
            this = self._pending.get(sequence) or _PendingLaunch({}, Promise())
            if self.error is None and sequence >= self._next_sequence:
                self._pending[sequence] = this
                this.contributions[contribution.rank] = contribution
        self._launch_in_order()
        return this.launched

    def retire(self, error: OpmeshError, group: int = 0) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.failed_group, self.error = group, error
        self._close()

    def release(self, instances: int) -> None:
        """Says how many instances it gets in all. It closes once they have ended everywhere."""
        with self._lock:
            self._last_sequence = instances - 1
        self._launch_in_order()

    def _close(self) -> None:
        with self._lock:
            backend, self._backend, self.fast_path = self._backend, None, None
            self._pending.clear()
        if backend is not None:
            backend.close()

    def _close_when_done(self, backend: Backend) -> None:
        """A process that closed as soon as its own part had ended could cut off another's.

        It sets no `error`, since a member may have yet to pick up its result.
        """
        try:
            with contextlib.suppress(TransportError):  # The first to leave may fail the others'.
                everyone = backend.barrier(_RELEASE_TIMEOUT)
                while self.error is None and everyone.wait(WAIT_SLICE) is None:
                    pass
        finally:
            self._close()

    def _connected(self, ready: Promise[None]) -> None:
        if ready.error is not None:
            self.transport_error = ready.error.message
            return
        with self._lock:
            self.fast_path = None if self._backend is None else self._backend.fast_path
        self._launch_in_order()

    def _launch_in_order(self) -> None:
        me = threading.get_ident()
        try:
            while (turn := self._take_turn(me)) is not None:
                backend, this = turn
                contributions = [this.contributions[rank] for rank in sorted(this.contributions)]
                first, buffers = contributions[0], [each.op.buffer for each in contributions]
                timeout = max(each.timeout for each in contributions)
                launch = LaunchArgs(backend, buffers, first.layout, first.response.source, timeout)
                if gpus := [each.gpu for each in contributions if each.gpu is not None]:
                    this.launched.resolve(self._launch_from(gpus, first.op, launch))
                else:
                    this.launched.resolve(first.op.launch(launch))
        except TransportError as error:
            self.transport_error = str(error)
        except BaseException as error:
            # Ctrl-C, or no memory. There is no telling whether the launch took its place in order.
            if self._launcher == me:
                self.retire(AbortedError(f"a member could not launch its part: {error!r}"))
            if not isinstance(error, Exception):
                raise

    def _launch_from(self, gpus: list[Gpu], op: CollectiveOp, launch: LaunchArgs) -> CollectiveWork:
        """Gathers the buffers in one place first."""
        with contextlib.ExitStack() as stack:
            for device in {gpu.device.torch_device for gpu in gpus}:
                stack.enter_context(default_stream(device))
            bring = to_host if self.hub is None else self.hub.bring
            return op.launch(launch._replace(buffers=list(map(bring, launch.buffers))))

    def _take_turn(self, me: int) -> tuple[Backend, _PendingLaunch] | None:
        with self._lock:
            if self._launcher not in (None, me):
                return None
            backend, this = self._backend, self._pending.get(self._next_sequence)
            if self._last_sequence is not None and self._next_sequence > self._last_sequence:
                self._last_sequence = None
                if backend is not None:
                    closing = functools.partial(self._close_when_done, backend)
                    threads.spawn(closing, "opmesh-release")
            if (
                backend is None
                or this is None
                or not backend.ready.done
                or backend.ready.error is not None
                or len(this.contributions) < next(iter(this.contributions.values())).layout.local
            ):
                self._launcher = None
                return None
            self._launcher = me
            del self._pending[self._next_sequence]
            self._next_sequence += 1
            return backend, this
