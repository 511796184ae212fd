"""One member's call of one collective: its place in the order, and all that can end its waits."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveAnswer, CollectiveSpec, Withdrawal
from opmesh_protos.v1.report_pb2 import WaitReport
from opmesh_runtime.base import clock, error_codec
from opmesh_runtime.base.collective_errors import (
    REISSUE_ADVICE,
    cut_off,
    member_lost,
    spec_name,
    timed_out,
)
from opmesh_runtime.base.errors import CancelledError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE, Promise, check_cancelled, current_token
from opmesh_runtime.collectives.control.backend import Gpu
from opmesh_runtime.collectives.control.communicator import Communicator, FormedGroup
from opmesh_runtime.collectives.control.namespace import Namespace
from opmesh_runtime.collectives.control.process import is_cut
from opmesh_runtime.collectives.control.spec import timeout_of
from opmesh_runtime.collectives.protocol import topology
from opmesh_runtime.rpc.address import Address, is_loopback
from opmesh_runtime.transport.link import Link

#: How long the leader or the coordinator has to answer a timeout, in seconds. Data that has begun
#: to move gets at least as long, since giving up on it costs the communicator.
ANSWER_GRACE = 2.0
#: How long a member that gives up waits to hear that its withdrawal has taken effect.
WITHDRAWAL_GRACE = 0.5
#: How far this process's view of the cluster may lag behind the caller's.
DIRECTORY_LAG = 1.0
#: After this long, a member makes sure that those it waits for can still be reached.
LINK_CHECK_DELAY = 2.0


class MemberCall:
    """One member's call of one collective, which belongs to the thread that runs it.

    Every wait is in slices, with `check` in between.
    """

    def __init__(self, namespace: Namespace, device: str, spec: CollectiveSpec) -> None:
        self.namespace = namespace
        self.process = namespace.process
        self.caller = namespace.caller
        self.device = device
        self.spec = spec
        self.timeout = timeout_of(spec)
        self.started = time.monotonic()
        #: On `clock`, as are all its deadlines.
        self.deadline = clock.now() + self.timeout
        #: These two are set as the group has formed, and as the instance has been agreed.
        self.formed: FormedGroup | None = None
        self.communicator = 0
        #: Where its buffer is, unless that is on the host.
        self.gpu: Gpu | None = None
        #: Called once, if the wait has lasted for LINK_CHECK_DELAY.
        self.when_slow: Callable[[], None] | None = None
        #: The processes that it is known to be waiting for.
        self.absent: Sequence[common_pb2.Endpoint] = ()
        self._links: dict[int, Link] = {}

    @property
    def name(self) -> str:
        return spec_name(self.spec)

    @property
    def abort(self) -> OpmeshError | None:
        return self.caller.eras.abort_of(self.spec.era)

    @property
    def may_be_awaited(self) -> bool:
        """Whether others could still wait for it, after it has given up."""
        return self.namespace.closed is None and clock.now() < self.deadline

    def check(self) -> None:
        """Raises if the call must end: on a cancellation, an abort, a loss or a cut link."""
        check_cancelled()
        if self.namespace.closed is not None:
            raise CancelledError(f"{self.name} on {self.device} ended, as its context was closed.")
        if (abort := self.abort) is not None:
            raise abort
        formed, waited = self.formed, time.monotonic() - self.started
        if formed is not None:
            # An instance that has been agreed may still finish, though a later one broke its group.
            if formed.lost or (formed.error and not self.communicator):
                raise formed.fault(self.name)
            if waited > LINK_CHECK_DELAY:
                when_slow, self.when_slow = self.when_slow, None
                if when_slow is not None:
                    when_slow()
                self._check_links(formed)
        elif self.spec.devices and waited > DIRECTORY_LAG:
            task = self.namespace.lost_member(self.spec)
            if task is not None:
                raise member_lost(self.name, task)

    def starts_over(self) -> bool:
        """After an UnavailableError: whether to join again, and wait for another client's member.

        That is when a member's client has closed before this instance was agreed.
        """
        formed = self.formed
        if formed is None or self.communicator or formed.group.private_keys:
            return False
        if formed.lost is None and any(
            e.context != self.caller.id for e in formed.processes.values()
        ):
            self.process.catch_up()  # The leader may have heard first.
        if formed.has_vacancy:
            self.formed, self._links = None, {}
        return formed.has_vacancy

    def connect(self, response: CollectiveAnswer, formed: FormedGroup) -> Communicator:
        """Takes up the communicator that the leader has named."""
        self.communicator = response.communicator
        return self.namespace.communicator(response, formed)

    def wait_until(self, promise: Promise[Any], deadline: float) -> bool:
        while not promise.wait(min(WAIT_SLICE, deadline - clock.now())):
            self.check()
            if clock.now() >= deadline:
                return False
        return True

    def wait_or_withdraw(
        self,
        promise: Promise[Any],
        ticket: int,
        withdraw: Callable[[Withdrawal], None],
        linger: bool = True,
    ) -> bool:
        """Waits for a join or a response. False if even the timeout got no answer."""

        def give_up(error: BaseException) -> None:
            if promise.done:
                return
            withdraw(Withdrawal(ticket=ticket, error=self.error_for_peers(error)))
            if linger:
                self.process.withdrawing.add(promise)
                promise.on_done(self.process.withdrawing.discard)

        # The canceller withdraws at once, because it may go on to use the same keys again well
        # before this thread's next slice.
        token = current_token.get()
        try:
            if token is not None:
                token.add(give_up)
            if self.wait_until(promise, self.deadline):
                return True
            withdrawal = Withdrawal(ticket=ticket)
            withdrawal.waited.FromNanoseconds(round(self.timeout * 1e9))
            withdraw(withdrawal)
            return self.wait_until(promise, clock.now() + ANSWER_GRACE)
        except BaseException as error:
            give_up(error)
            if linger:
                uncancelled = current_token.set(None)
                try:
                    promise.wait(WITHDRAWAL_GRACE)
                finally:
                    current_token.reset(uncancelled)
            raise
        finally:
            if token is not None:
                token.remove(give_up)

    def error_for_peers(self, reason: BaseException) -> common_pb2.Error:
        """What the other members hear when this one gives up."""
        if (abort := self.abort) is not None:
            return error_codec.to_proto(abort)
        if isinstance(reason, UnavailableError):
            return error_codec.to_proto(reason)
        cancelled = CancelledError(
            f"{self.name} was cancelled on {self.device} before any data moved. {REISSUE_ADVICE}"
        )
        return error_codec.to_proto(cancelled)

    def report_fault(self, error: OpmeshError, breaks: bool) -> None:
        """Retires its communicator, if it has one. With `breaks`, a user's group breaks too."""
        assert self.formed is not None
        breaks = breaks and not self.spec.private_keys
        self.namespace.report_fault(self.formed, error, self.communicator, breaks)

    def timeout_error(self, awaited: str, breaks: bool = False) -> OpmeshError:
        """The error to raise at the deadline. With `breaks`, it is first reported as a fault."""
        error = timed_out(self.name, self.timeout, awaited)
        if breaks:
            self.report_fault(error, breaks=True)
        return error

    def report(self) -> WaitReport:
        """Describes the wait for `opmesh status`. Any thread may call it."""
        report = WaitReport(
            incarnation=self.process.incarnation,
            namespace=self.namespace.name,
            context=self.caller.id,
            device=self.device,
            spec=self.spec,
        )
        report.waited.FromNanoseconds(round((time.monotonic() - self.started) * 1e9))
        devices = list(self.spec.devices)
        index = devices.index(self.device) if self.device in devices else 0
        if devices and not topology.lists_members(index, len(devices)):
            del report.spec.devices[:], report.spec.incarnations[:]
        if (formed := self.formed) is not None:
            report.group.CopyFrom(formed.reported)
            report.stage = WaitReport.STAGE_MOVING if self.communicator else report.STAGE_AGREEING
        return report

    def _check_links(self, formed: FormedGroup) -> None:
        """Two workers can be cut off from each other while the coordinator sees both alive.

        A bare socket would wait in silence, but a link has keepalive. A client's has its lease.
        """
        own = self.process.endpoint
        for peer in self._awaited(formed):
            if not own.address or not peer.address or peer.incarnation == own.incarnation:
                continue
            if peer.incarnation not in self._links:
                self._links[peer.incarnation] = self.caller.link_to(peer)
            if is_cut(self._links[peer.incarnation]):
                error = cut_off(self.name, own.task, peer.task, _on_loopback(peer, own))
                self.report_fault(error, breaks=True)
                raise error

    def _awaited(self, formed: FormedGroup) -> list[common_pb2.Endpoint]:
        """The processes from which it may be waiting to hear directly."""
        if not self.communicator:
            if formed.place is not None:
                return [*formed.place.ancestors[:1], *formed.place.children]
            return [*formed.processes.values()] if formed.leads else [formed.leader, *self.absent]
        processes, layout = list(formed.processes.values()), formed.layout
        if len(processes) <= topology.FEW or self.spec.kind == CollectiveSpec.KIND_ALL_TO_ALL:
            return processes
        rank, shift, size = formed.ranks[self.device], self.spec.shift, self.spec.group_size
        shifted = (layout.process_of((rank + by) % size) for by in (shift, -shift))
        return [
            processes[i] for i in {*topology.neighbours(layout.process, len(processes)), *shifted}
        ]


def _on_loopback(peer: common_pb2.Endpoint, own: common_pb2.Endpoint) -> bool:
    """Whether the peer alone has such an address."""
    return [is_loopback(Address.parse(each.address).host) for each in (peer, own)] == [True, False]


class OrderingTurn:
    """One collective's position in one queue."""

    def __init__(self, queues: OrderingQueues, key: Hashable) -> None:
        self._queues = queues
        self.key = key
        #: Resolves once all the turns before it have ended.
        self.up: Promise[None] = Promise()
        self.ended = False

    def end(self) -> None:
        """May be called before it is up, and again."""
        self._queues.end(self)


class OrderingSlot(NamedTuple):
    """A collective's two turns. Neither lasts until an earlier one has *finished*, so members may
    issue different instances in different orders.
    """

    #: Among all that share the token. It ends once the member has asked to join, or announced.
    start: OrderingTurn
    #: Among those that have its keys too, since the order of their announcements pairs them.
    announcement: OrderingTurn

    def leave(self) -> None:
        self.start.end()
        self.announcement.end()


class OrderingQueues:
    """The queues that start collectives with one ordering token in the order of their arrival."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards `_queues`, and each turn's `ended`.
        self._queues: dict[Hashable, deque[OrderingTurn]] = {}

    def reserve(self, device: str, spec: CollectiveSpec) -> OrderingSlot | None:
        if not spec.ordering_token:
            return None
        line = (device, spec.ordering_token)
        slot = OrderingSlot(
            OrderingTurn(self, line), OrderingTurn(self, (line, spec.group_key, spec.instance_key))
        )
        with self._lock:
            for turn in slot:
                waiting = self._queues.setdefault(turn.key, deque())
                waiting.append(turn)
                if len(waiting) == 1:
                    turn.up.resolve(None)
        return slot

    def end(self, turn: OrderingTurn) -> None:
        with self._lock:
            if turn.ended:
                return
            turn.ended = True
            waiting = self._queues[turn.key]
            while waiting and waiting[0].ended:
                waiting.popleft()
            if waiting:
                waiting[0].up.resolve(None)
            else:
                del self._queues[turn.key]
