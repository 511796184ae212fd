"""Issues one call, and follows it to its reply."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from opmesh._execution import output
from opmesh._execution.body import current_body
from opmesh._functions import results
from opmesh._functions.serialized import CallArguments, SerializedFunction
from opmesh._session.ambient import current_executor
from opmesh._session.call_context import end_any_trial
from opmesh._session.executor import Executor
from opmesh._session.lane import Lane
from opmesh._session.peer import Handle, Peer, PeerDevice, Use
from opmesh._session.settings import log_placement, settings
from opmesh._tensor import remote
from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_runtime.base import clock, error_codec, threads
from opmesh_runtime.base.errors import CancelledError, DeadlineExceededError, OpmeshError
from opmesh_runtime.base.promise import CancelToken, Promise, check_cancelled, current_token
from opmesh_runtime.compat.dispatch import may_be_recomputed
from opmesh_runtime.engine import tracing
from opmesh_runtime.engine.randomness import draw_ticket
from opmesh_runtime.tensors import codec
from opmesh_runtime.transport.link import DecodedReply, PendingReply

#: The tokens of the cancellation managers that cover the calls made from here.
managers: ContextVar[tuple[CancelToken, ...]] = ContextVar("opmesh_managers", default=())

_SHOW = functools.partial(output.show, None)


class Call:
    """One call of a function on a device.

    Its caller's thread builds it. After that it changes only by `settled` settling.
    """

    #: Whether it runs beside its executor's calls on other devices, even if they share a tensor.
    concurrent = False
    #: Whether no op follows it in its lane, and no call takes it as a future. Then its own failure
    #: cannot spread, and n calls that fail need not each be reported to n engines.
    contained = False
    #: Whether a concurrent call is left in its outbox, for its submitter to send with the others.
    bundled = False
    #: Whether an exception that keeps `submit` from returning cancels it, since nobody has it.
    cancelled_if_interrupted = True
    # If it was submitted: the remote tensors whose `.grad` it may set, and its result, once read.
    _gradient_leaves: Sequence[torch.Tensor] = ()
    _unpacked: Sequence[Any] = ()

    def __init__(
        self,
        serialized: SerializedFunction,
        args: Any,
        kwargs: dict[str, Any],
        device: PeerDevice | None = None,
    ) -> None:
        end_any_trial()
        self.name = serialized.name
        own = current_token.get()
        self._tokens = managers.get() if own is None else (*managers.get(), own)
        # This keeps the call's handles alive, and is dropped at the reply.
        self._arguments: CallArguments | None = CallArguments(serialized, args, kwargs, device)
        self.device = self._arguments.device
        self.differentiable = self._arguments.differentiable
        self._graph = results.CallersGraph(self._arguments, self.name)
        if settings.log_placement:
            log_placement(f"function {self.name}", self.device.name)
        self.settled: Promise[results.CallResult] = Promise()
        self._settling = threading.RLock()  # A cancellation and the reply race for this.
        #: Takes a result that came only after a cancellation, on a thread of its own.
        self.on_unread: Callable[[Any], object] | None = None
        self._key = object()
        self._request = PendingReply()
        body = current_body.get()
        self._request.on_output = _SHOW if body is None else functools.partial(output.show, body)
        self._lane: Lane | None = None
        self._position = 0
        self._executor: Executor | None = None  # Set if it was submitted.
        # This settles before `settled`, so that calls which take the result are ordered first.
        self._arrived: Promise[results.CallResult] = Promise()

    @property
    def queued(self) -> bool:
        """Whether it has a place in a lane, even if Ctrl-C came before `submit` had returned."""
        return self._position > 0

    @property
    def request(self) -> int:
        """Its number on its link, once it has one."""
        return self._request.id

    def repeatable(self) -> Call:
        """In `torch.utils.checkpoint`, has the body draw the same numbers when it is run again."""
        if may_be_recomputed():
            assert self._arguments is not None
            self._arguments.seed = draw_ticket()
        return self

    def submit(self) -> None:
        self._executor = current_executor()
        self._graph.queue()
        try:
            self._in_lane(self._executor, queued=True)
            if self.concurrent and not self.bundled:
                self.device.peer.outbox.write_now()
        except BaseException:
            self.device.peer.outbox.flush()
            raise
        if self._graph.leaves and not self.concurrent:
            self._claim_gradients()
        assert self._lane is not None
        self._lane.make_room()

    def run(self) -> Any:
        if (recorder := self.device.peer.client.context.recorder) is None:
            return self._run()
        with tracing.wait(recorder, f"wait for {self.name}", device=self.device.name):
            return self._run()

    def _run(self) -> Any:
        self._in_lane(current_executor(), queued=False)
        return self._wait(math.inf, math.inf)

    def run_outside_lanes(self, timeout: float) -> Any:
        deadline = clock.now() + timeout
        self._check_tokens()
        self.device.peer.check()
        executor, arguments = current_executor(), self._arguments
        assert arguments is not None
        marks = arguments.bind(executor)
        if executor._wait_limit is not None:
            marks = [(lane, executor._wait_limit.clamp(lane, at)) for lane, at in marks]
        ready = [lane.reached(at) for lane, at in marks if at > lane.done]
        if all(clock.wait(request, deadline - clock.now()) for request in ready):
            link = self.device.peer.link
            self._send(arguments, lambda item: link.request(item, self._request, flush=None))
        return self._wait(deadline - clock.now(), timeout)

    def read(self) -> Any:
        """The result of a call that has settled. An error is raised, and so reported."""
        self._note_reported()
        if self.settled.value is not None:
            return self._value(self.settled.value)
        if (refusal := self._refusal()) is not None:
            raise self.device.peer.client.report([refusal], self._sole_witness(refusal.failure))
        return self.settled.result()

    def _value(self, result: results.CallResult) -> Any:
        if not self._gradient_leaves:
            return result.unpack(self._graph)
        with self._unpacking:
            if not self._unpacked:
                self._unpacked = [result.unpack(self._graph)]
                self._release_gradients()
            return self._unpacked[0]

    def apply_gradients(self) -> None:
        """Waits, and sets the gradients that the body has given its caller's tensors."""
        self.settled.wait()
        if self.settled.value is not None and self.settled.value.sets_gradients:
            self._value(self.settled.value)

    def await_other_gradients(self) -> bool:
        """Waits for other functions' gradients. If it has waited, the call must be made again.

        The gradients of one function add up instead, since calls that share a variable may have to
        meet.
        """
        leaves = (t for t in self._graph.leaves if type(t) is remote.RemoteTensor)
        writers = [
            c for leaf in leaves for c in list(leaf._gradient_writers) if c.name != self.name
        ]
        for call in writers:
            call.apply_gradients()
            call._release_gradients()
        return bool(writers)

    def _claim_gradients(self) -> None:
        self._gradient_leaves = [
            t for t in self._graph.leaves if isinstance(t, remote.RemoteTensor) and t.is_leaf
        ]
        self._unpacking = threading.RLock()
        for leaf in self._gradient_leaves:
            vars(leaf).setdefault("_gradient_writers", {})[self] = None
        self.settled.on_done(
            lambda done: (
                None if done.value and done.value.sets_gradients else self._release_gradients()
            )
        )

    def _release_gradients(self) -> None:
        for leaf in self._gradient_leaves:
            vars(leaf).get("_gradient_writers", {}).pop(self, None)

    def take_error(self) -> common_pb2.Error:
        """Takes a failed call's error in place of `read`. The error then counts as reported."""
        self._note_reported()
        if (refusal := self._refusal()) is None:
            assert self.settled.error is not None
            return error_codec.to_proto(self.settled.error)
        if refusal.failure:
            self.device.peer.client.dismiss([refusal.failure], self._sole_witness(refusal.failure))
        return refusal

    def _sole_witness(self, failure: int) -> Peer | None:
        return self.device.peer if self.contained and failure == self._request.id else None

    def _refusal(self) -> common_pb2.Error | None:
        return self._request.refusal if self.settled.error is self._request.error else None

    def _note_reported(self) -> None:
        if self._executor is not None:
            self._executor._drop_cancellation(self._key)
        lost = self.device.peer.link.error is not None
        if self._lane is not None and lost and self.settled.error and not self._refusal():
            self._lane.heard = self._lane.position

    def cancel(self, error: OpmeshError) -> bool:
        peer = self.device.peer
        with self._settling:
            if self.settled.done:
                return False
            if self._request.id:
                cancel = worker_pb2.Cancel(request=self._request.id)
                peer.client.notify(peer, worker_pb2.Item(cancel=cancel))
                if self._executor is not None:  # It may have failed meanwhile.
                    peer.client.dismiss([self.request], self._sole_witness(self.request))
            self._arrived.fail(error)
            return self.settled.fail(error)

    def _cancel_from_outside(self, error: OpmeshError) -> None:
        """Cancels the call for a token. Its submitter has not asked for that, and is told."""
        executor = self._executor
        if executor is None:
            self.cancel(error)
            return
        with self._settling:
            if not self.settled.done:
                executor._defer_cancellation(self._key, self.device, error)
                self.cancel(error)

    def _check_tokens(self) -> None:
        check_cancelled()
        for token in self._tokens:
            token.check()
        if self.device.peer.client.context.notices:
            self.device.peer.client.wait_for_notices()

    def _in_lane(self, executor: Executor, queued: bool) -> None:
        lane = self._lane = executor._lane(self.device)
        if queued and (error := next(filter(None, (t.error for t in self._tokens)), None)):
            self._cancel_from_outside(error)
            return
        self._check_tokens()
        arguments = self._arguments
        assert arguments is not None
        marks = arguments.bind(executor)
        if marks and self.concurrent:
            marks = [(other, at) for other, at in marks if other.owner != lane.owner]
        conditions = lane.hold_back(marks) if marks else None
        # A caller that waits cannot use the handles meanwhile, and other threads need not wait.
        uses = arguments.uses if queued else ()

        def add(item: worker_pb2.Item) -> None:
            item.call.queued = queued
            if conditions is not None:
                item.call.MergeFrom(conditions)
            here = uses and [(handle, use) for handle, use in uses if use is Use.WRITE]
            # Calls that are submitted in a row share frames. This thread writes any other itself.
            flush = True if queued and not self.concurrent else None
            before = lane.position
            try:
                lane.add(item, here, self._request, arguments.nbytes(), flush)
            finally:  # The peer's lock is held, so the lane has moved on only if it took the item.
                self._position = lane.position if lane.position > before else 0

        self._send(arguments, add)
        for handle, use in uses:
            if use is Use.LEND:
                _lend(handle, lane, self._position)

    def _send(self, arguments: CallArguments, add: Callable[[worker_pb2.Item], object]) -> None:
        self._request.on_done(self._on_reply)
        try:
            arguments.send(add)
            for key, source in arguments.awaited.items():
                source._arrived.on_done(functools.partial(self._forward, key, source))
        except BaseException:
            # One that takes futures would wait for ever for those that were not forwarded.
            if self.cancelled_if_interrupted or (self.queued and arguments.awaited):
                self.cancel(CancelledError(f"{self.name} was interrupted."))
            raise
        if self._tokens:
            for token in self._tokens:
                token.add(self._cancel_from_outside)
            self.settled.on_done(self._unwatch)

    def _unwatch(self, settled: object) -> None:
        for token in self._tokens:
            token.remove(self._cancel_from_outside)

    def _wait(self, left: float, timeout: float) -> Any:
        link = self.device.peer.link
        try:
            if self.on_unread is None and self._request.id:
                link.hurry(self._request)
            else:  # Its result must not be lost to Ctrl-C.
                link.outbox.write_now()
            if not clock.wait(self.settled, left):
                self.cancel(
                    DeadlineExceededError(
                        f"{self.name} on {self.device.name} did not finish in {timeout:g} s, and "
                        "was cancelled. Check what it is waiting for, or raise `timeout`."
                    )
                )
        except BaseException:
            self.cancel(CancelledError(f"{self.name} was interrupted."))
            if self.settled.value is not None:
                self._deliver_unread(self.settled.value)
            raise
        return self.read()

    def _deliver_unread(self, result: results.CallResult) -> None:
        if (on_unread := self.on_unread) is not None:
            threads.spawn(lambda: on_unread(result.unpack(self._graph)), "opmesh-unread")

    def _on_reply(self, reply: Promise[DecodedReply]) -> None:
        """Runs on the link's reader, and takes the result's handles even if nobody reads them."""
        arguments, self._arguments = self._arguments, None
        assert arguments is not None
        held = [handle for handle, _ in arguments.uses] if arguments.uses else []
        for source in arguments.awaited.values():
            held += source._arrived.value.handles if source._arrived.value else ()
        if arguments.wait_limit is not None:
            arguments.wait_limit.lift()
        client, lane = self.device.peer.client, self._lane
        error, result = reply.error, None
        if reply.value is not None:
            try:
                result = results.CallResult(reply.value, client, held)
            except OpmeshError as problem:
                error = problem
            if result is not None and arguments.awaited and result.differentiable_slots:
                self._join(arguments.awaited)
            if lane is not None:
                lane.note_done(self._position)
        elif lane and self._executor and not self._request.refusal and not self.settled.done:
            client.lost_calls[lane] = self._position
        with self._settling:
            for promise in (self._arrived, self.settled):
                if result is not None:
                    promise.resolve(result)
                elif error is not None:
                    promise.fail(error)
        if result is not None and self.settled.value is None:
            self._deliver_unread(result)

    def _join(self, awaited: Mapping[int, Call]) -> None:
        """Adds the results of the futures among the arguments, whose gradients are known now."""
        leaves = list(self._graph.leaves)
        with torch.inference_mode(False), torch.enable_grad():
            for _, source in sorted(awaited.items()):
                if (result := source._arrived.value) is not None:
                    leaves += result.outputs(source._graph)
        self._graph.leaves = leaves

    def _forward(self, key: int, source: Call, arrived: Promise[results.CallResult]) -> None:
        """Gives the device the result of a future that was among the arguments."""
        link = self.device.peer.link
        result = arrived.value
        if result is None:
            assert arrived.error is not None
            refusal = source._request.refusal if arrived.error is source._request.error else None
            error: common_pb2.Error = refusal or error_codec.to_proto(arrived.error)
            link.send(worker_pb2.Item(delivery=worker_pb2.Delivery(key=key, error=error)), True)
            return
        if self._lane is not None and self._executor is not None:
            for handle in result.handles:
                _lend(handle, self._lane, self._position)

        def deliver() -> None:
            delivery = worker_pb2.Delivery(key=key, parcel=result.payload.encode(link.ship))
            link.send(worker_pb2.Item(delivery=delivery), flush=True)

        if len(result.payload.pickle) > codec.INLINE_BYTES:
            threads.spawn(deliver, "opmesh-forward")  # It may have to wait for room.
        else:
            deliver()


def _lend(handle: Handle, lane: Lane, position: int) -> None:
    with handle.device.peer.lock:
        handle.storage.note(lane, position, Use.LEND)
