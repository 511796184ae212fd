"""Serves the items that come in on one link."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import (
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpmeshError,
    ResourceExhaustedError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.limits import MAX_CALLS_OUTSIDE_LANES, MAX_LANES, MAX_SIGNATURES
from opmesh_runtime.base.promise import Promise, after_all, resolved
from opmesh_runtime.engine import fan_out, moves, ops, tracing
from opmesh_runtime.engine.failures import Failure
from opmesh_runtime.engine.handles import Content, Holdings
from opmesh_runtime.engine.invocation import Invocation, ReceivedFunction
from opmesh_runtime.engine.lane import LaneRunner
from opmesh_runtime.engine.ops import CompiledOp
from opmesh_runtime.membership.view import HANDED_OVER, TOLD_TO_STOP, lost_error
from opmesh_runtime.tensors.codec import Payload
from opmesh_runtime.transport.link import Link

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context

# How many unread failures of closed lanes are kept, for the context to raise when it closes.
_MAX_ORPHANS = 256

_MOVES = {
    "put": moves.put,
    "fetch": moves.fetch,
    "send": moves.send,
    "receive": moves.receive,
    "collective": moves.collective,
}


class LinkHandler:
    """The server of one link's items. It runs on the link's reader, so it only decodes and queues.

    An OpmeshError that escapes `handle` is a breach of the protocol, and ends the link.
    """

    def __init__(self, context: Context, link: Link) -> None:
        self._context, self._link = context, link
        # No loss is announced for another client's process, whose references end with its link.
        self._foreign = context.links.is_foreign(link)
        self._holdings = (
            Holdings(context.table) if self._foreign else context.links.holdings_of(link.peer)
        )
        # The reader owns these two, until the link has ended.
        self._compiled_ops: dict[int, CompiledOp] = {}
        self._functions: dict[bytes, ReceivedFunction] = {}
        self._outside_lanes: set[Invocation] = set()  # No lock: each access is atomic.
        self._lock = threading.Lock()  # Guards changes to the four fields below.
        self._lanes: dict[int, LaneRunner] = {}
        self._calls: dict[int, Invocation] = {}
        self._orphans: list[Failure] = []
        self._end: OpmeshError | None = None
        link.handler = self.handle

    def lanes(self) -> list[LaneRunner]:
        return list(self._lanes.values())

    def calls(self) -> list[Invocation]:
        """The calls that have not ended."""
        return list(self._calls.values())

    def handle(self, item: worker_pb2.Item) -> None:
        kind = item.WhichOneof("kind")
        if kind in _BY_KIND:
            _BY_KIND[kind](self, item)
        elif kind in _MOVES:
            _MOVES[kind](self._lane(item), self._link, item)
        else:
            raise InvalidArgumentError("An item is empty, or of a kind from a newer opmesh.")

    def when_idle(self, callback: Callable[[], object]) -> None:
        """Calls back once all the work that has come so far is done."""
        waits = []
        for lane in self.lanes():
            waits.append(done := Promise[None]())
            finish = functools.partial(done.resolve, None)
            lane.put(functools.partial(lane.issued.when_drained, finish))
        after_all(waits, callback)

    def close(self, reason: OpmeshError) -> None:
        error = CancelledError(f"The caller has gone: {reason.message}")
        with self._lock:
            self._end = error
            lanes, calls = list(self._lanes), list(self._calls.values())
        for id in lanes:
            # A lane that gets no thread is cancelled all the same.
            with contextlib.suppress(ResourceExhaustedError):
                self._close_lane(id, error)
        for call in calls:
            call.cancel(error)
        self._functions, self._compiled_ops = {}, {}
        if self._foreign and self._holdings is not None:
            self._holdings.release_all()

    def _lane(self, item: worker_pb2.Item) -> LaneRunner:
        if (lane := self._lanes.get(item.lane)) is None:
            kind = item.WhichOneof("kind")
            raise InvalidArgumentError(f"A {kind} item needs an open lane, and {item.lane} is not.")
        return lane

    def _reached(self, place: worker_pb2.LanePosition) -> Promise[None]:
        if (lane := self._lanes.get(place.lane)) is not None:
            return lane.reached(place.position)
        return resolved(None)

    def _on_open_lane(self, item: worker_pb2.Item) -> None:
        if not item.lane or item.lane in self._lanes:
            raise InvalidArgumentError(f"Lane {item.lane} cannot be opened: pick a new id above 0.")
        if len(self._lanes) >= MAX_LANES:
            raise ResourceExhaustedError(
                f"A link may have {MAX_LANES:,} open lanes at most: each executor or thread has "
                "one on every device that it uses. Reuse executors, or close lanes."
            )
        context, engine = self._context, self._context.engine
        try:
            lane = LaneRunner(item.lane, context, engine.device(item.open_lane.device), self._link)
        except OpmeshError as unusable:
            lane = LaneRunner(item.lane, context, engine.device(""), self._link)
            lane.fault = random_id()
            lane.token.cancel(error_codec.fresh(unusable))
        lane.holdings = self._holdings
        with self._lock:
            self._lanes[item.lane] = lane
            end = self._end
        if end is not None:
            self._close_lane(item.lane, end)
        self._link.reply(item.request)

    def _on_close_lane(self, item: worker_pb2.Item) -> None:
        error = CancelledError("The call that queued this was cancelled.")
        with self._answered_once_effective(item):
            self._close_lane(item.lane, error if item.close_lane.cancel else None)

    def _close_lane(self, id: int, cancel: OpmeshError | None) -> None:
        if (lane := self._lanes.get(id)) is None:
            return
        if cancel is not None:
            lane.token.cancel(cancel)
            for call in list(self._calls.values()):
                if call.lane is lane:
                    call.cancel(cancel)

        def end() -> None:
            # Once it is gone, each of its positions counts as finished.
            with contextlib.suppress(OpmeshError):
                lane.issued.drain()
            failures = list(lane.failures.values())
            with self._lock:
                self._lanes.pop(id, None)
                if lane.token.error is None:
                    unread = [f for f in self._orphans + failures if f.pending_lanes is None]
                    self._orphans = unread[:_MAX_ORPHANS]
            if lane.token.error is not None:
                # Nobody is left to report its own, and their targets must become readable.
                self._context.report([f.id for f in failures if f.error.lane == id])
            lane.end()

        lane.put(end)

    def _on_signature(self, item: worker_pb2.Item) -> None:
        signature = item.signature
        if signature.reset:
            self._compiled_ops = {}
        if not 0 < signature.id <= MAX_SIGNATURES or signature.id in self._compiled_ops:
            raise InvalidArgumentError(f"Signature id {signature.id} is out of range, or in use.")
        self._compiled_ops[signature.id] = self._compile(signature)
        self._link.reply(item.request)

    def _compile(self, signature: worker_pb2.Signature) -> CompiledOp:
        link, task = self._link, self._context.engine.endpoint.task
        return CompiledOp(signature, link.transfers.claim, task, link.peer_versions)

    def _on_run(self, item: worker_pb2.Item) -> None:
        lane, compiled_ops = self._lane(item), self._compiled_ops

        def work() -> None:
            try:
                ops.run_packed(lane, compiled_ops, item.run)
            except LookupError:
                self._link.end(InvalidArgumentError("A run is cut short, or lacks a signature."))
            if item.request:
                lane.reply(self._link, item.request, None)

        lane.put(work)

    def _on_operation(self, item: worker_pb2.Item) -> None:
        lane = self._lane(item)
        compiled = self._compile(worker_pb2.Signature(operation=item.operation))

        def work() -> None:
            outputs, answer = item.operation.outputs, bool(item.request)
            reply = tracing.op(
                lane, compiled.name, lambda: ops.run_single(lane, compiled, outputs, answer)
            )
            lane.advance()
            lane.reply(self._link, item.request, reply)

        lane.put(work)

    def _on_function(self, item: worker_pb2.Item) -> None:
        for digest in item.function.forget:
            self._functions.pop(digest, None)
        payload = Payload.decode(item.function.parcel, self._link.transfers.claim)
        self._functions[item.function.digest] = ReceivedFunction(payload)
        self._link.reply(item.request)

    def _on_call(self, item: worker_pb2.Item) -> None:
        lane = self._lane(item) if item.lane else None
        try:
            function = self._functions.get(item.call.function)
            if function is None:
                raise NotFoundError(
                    f"The function {item.call.name!r:.200} was not sent on this link."
                )
            device = lane.device if lane else self._context.engine.device(item.call.device)
            call = Invocation(self._context, self._link, item, function, device, lane)
        except OpmeshError as error:
            self._link.confirm(item.request, error)
            if lane:
                lane.put(lane.advance)
            return
        if call.call.after:
            call.conditions += map(self._reached, call.call.after)
        call.holdings = self._holdings
        call.on_reply = functools.partial(self._calls.pop, item.request, None)
        with self._lock:
            self._calls[item.request] = call
            end = self._end or (lane.token.error if lane else None)
        if end is not None:
            call.cancel(end)
        if lane:
            lane.put(call.run)
        else:
            self._start(call)

    def _start(self, call: Invocation) -> None:
        def run() -> None:
            try:
                call.run()
            finally:
                self._outside_lanes.discard(call)

        try:
            if len(self._outside_lanes) >= MAX_CALLS_OUTSIDE_LANES:
                raise ResourceExhaustedError(
                    f"A link may have {MAX_CALLS_OUTSIDE_LANES:,} calls running outside its lanes "
                    "at most. Wait for some to finish."
                )
            self._outside_lanes.add(call)
            threads.spawn(run, "opmesh-call")
        except ResourceExhaustedError as error:
            self._outside_lanes.discard(call)
            call.cancel(error)

    def _on_bundle(self, item: worker_pb2.Item) -> None:
        fan_out.pass_on(self._context.links, self._link, item)

    def _on_cancel(self, item: worker_pb2.Item) -> None:
        with self._answered_once_effective(item):
            if (call := self._calls.get(item.cancel.request)) is not None:
                where = f"{call.call.name} on {call.device.name}"
                call.cancel(CancelledError(f"{where} was cancelled."))

    @contextlib.contextmanager
    def _answered_once_effective(self, item: worker_pb2.Item) -> Iterator[None]:
        """Replies to a cancellation once its nested calls and collectives have heard of it too."""
        context = self._context
        earlier = context.notices.copy()
        yield
        reply = functools.partial(self._link.reply, item.request)
        nested = list(context.notices.copy() - earlier)
        after_all(nested, lambda: context.engine.collectives.after_withdrawals(reply))

    def _on_sync(self, item: worker_pb2.Item) -> None:
        if item.lane:
            lane = self._lane(item)
            moves.queue(lane, self._link, item.request, functools.partial(_sync, lane))
            return

        def answer() -> None:
            with self._lock:
                met = [list(lane.failures.values()) for lane in self._lanes.values()]
                failures = [f for f in chain(self._orphans, *met) if f.pending_lanes is None]
            self._link.reply(item.request, _listing(failures))

        self.when_idle(answer)

    def _on_wait_for(self, item: worker_pb2.Item) -> None:
        reached = self._reached(item.wait_for)
        if item.lane:
            moves.queue(self._lane(item), self._link, item.request, reached.result)
        else:
            reached.on_done(lambda _: self._link.reply(item.request))

    def _on_release(self, item: worker_pb2.Item) -> None:
        def release() -> None:
            for id in item.release.ids:
                (self._holdings or self._context.table).release(id)
            self._link.reply(item.request)

        if item.lane:
            self._lane(item).put(release)
        else:
            after_all([self._reached(place) for place in item.release.after], release)

    def _on_replay(self, item: worker_pb2.Item) -> None:
        lane = self._lane(item)
        step = functools.partial(lane.stream.prepare, item.replay.ticket, item.replay.again)
        moves.queue(lane, self._link, item.request, step)

    def _on_retain(self, item: worker_pb2.Item) -> None:
        retain, holdings = item.retain, self._holdings
        if retain.HasField("holder"):
            holdings = self._context.links.holdings_of(retain.holder)
        for id in retain.ids:
            self._context.table.retain(id)
        if holdings is not None:
            holdings.add(retain.ids)
        self._link.reply(item.request)

    def _on_delivery(self, item: worker_pb2.Item) -> None:
        delivery = item.delivery
        kind = delivery.WhichOneof("kind")
        content: Content = delivery.error if kind == "error" else None
        if kind == "tensor":
            content = moves.decode(delivery.tensor, self._link)
        elif kind == "parcel":
            content = Payload.decode(delivery.parcel, self._link.transfers.claim)
        self._context.inbox.deliver(delivery.key, content, delivery.only_if_awaited)
        self._link.reply(item.request)

    def _on_reported(self, item: worker_pb2.Item) -> None:
        self._context.report(item.reported.failures)
        self._link.reply(item.request)

    def _on_leaving(self, item: worker_pb2.Item) -> None:
        self._link.drain.announced.fail(lost_error(self._link.peer.task, TOLD_TO_STOP))
        self._link.drain.after_holds(functools.partial(self._link.reply, item.request))

    def _on_recall(self, item: worker_pb2.Item) -> None:
        error = lost_error(self._link.peer.task, HANDED_OVER) if item.recall.binding else None
        objection = self._link.drain.recall(error)
        self._link.confirm(item.request, FailedPreconditionError(objection) if objection else None)

    def _on_seed(self, item: worker_pb2.Item) -> None:
        self._context.apply_seed(item.seed)
        self._link.reply(item.request)

    def _on_eras(self, item: worker_pb2.Item) -> None:
        self._context.learn_eras(item.eras, self._link)
        self._link.reply(item.request)

    def _on_pause(self, item: worker_pb2.Item) -> None:
        self._context.learn_pause(item.pause, self._link)
        self._link.reply(item.request)

    def _on_trace(self, item: worker_pb2.Item) -> None:
        reply = functools.partial(self._link.reply, item.request)
        self._context.tracing.handle(item.trace, lambda done: reply(worker_pb2.Reply(trace=done)))

    def _on_collective_control(self, item: worker_pb2.Item) -> None:
        answer = self._context.engine.collectives.handle(item.collective_control)
        answer.on_done(functools.partial(answer_control, self._link, item.request))


def answer_control(link: Link, request: int, answer: Promise[Any]) -> None:
    if answer.error is not None:
        link.confirm(request, answer.error)
    else:
        link.reply_at_once(request, worker_pb2.Reply(collective=answer.value))


def _sync(lane: LaneRunner) -> worker_pb2.Reply:
    lane.device.launch(wait=True)
    return _listing(lane.failures.values())


def _listing(failures: Iterable[Failure]) -> worker_pb2.Reply:
    return worker_pb2.Reply(failures=[failure.error for failure in failures])


# `_on_x` serves the items of kind x.
_BY_KIND = {
    name.removeprefix("_on_"): method
    for name, method in vars(LinkHandler).items()
    if name.startswith("_on_")
}
