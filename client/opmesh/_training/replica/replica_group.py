"""A replica's collectives with the others, from one reconfiguration to the next."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from opmesh._collectives.members import make_spec
from opmesh._execution.body import BodyContext
from opmesh._training.protocol.messages import INTERRUPTED, Activity, RankAssignment
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_protos.v1.common_pb2 import Error
from opmesh_runtime.base import error_codec, threads
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import CancelToken, Promise, current_token
from opmesh_runtime.collectives.protocol.formation import numerically

ALL_REDUCE = CollectiveSpec.KIND_ALL_REDUCE
ALL_GATHER = CollectiveSpec.KIND_ALL_GATHER
BROADCAST = CollectiveSpec.KIND_BROADCAST
REDUCE_SCATTER = CollectiveSpec.KIND_REDUCE_SCATTER

# An instance key is a run's number, and below that the collective's place in the run.
_PLACE_BITS = 24
# Where the replicas of several clients meet after a run has failed. It takes two places.
_ERROR_EXCHANGE = (1 << _PLACE_BITS) - 2
# The first of the places that are set aside, and how many there are. They are used in a cycle.
_ASIDE = 1 << _PLACE_BITS - 2


class RunStopped(BaseException):
    """Unwinds a step whose collective has failed, past any `except Exception` of its own.

    A step that went on would update its parameters from gradients that were never summed.
    """


class Traffic(Protocol):
    """Collectives that any replica may call for at any moment of a run, and that all must serve."""

    def meet(self) -> None:
        """Serves them until every replica has come to an ordinary collective."""

    def end(self) -> None:
        """Serves them until every replica has ended the run, or the group has failed."""

    def release(self) -> None:
        """Lets go of all that it has kept for the run."""


class ReplicaGroup:
    """One replica's end of the group. The thread of the present run owns it.

    Replicas are matched by the order of their collectives within a run. After one has failed, the
    group is of no further use. Any thread may make its collectives fail.
    """

    def __init__(self, assignment: RankAssignment, body: BodyContext) -> None:
        self.assignment = assignment
        self.rank, self.size = assignment.rank, len(assignment.devices)
        #: How many collectives the present run has begun.
        self.count = self.asides = 0
        #: Set where the replicas' state is sharded. Its collectives are the ones set aside.
        self.traffic: Traffic | None = None
        #: The first failure of a collective that is more than an echo. Any thread sets it.
        self.failure: OpmeshError | None = None
        #: What that collective was for, if the step had asked for it.
        self.failed_in: Activity | None = None
        #: While a step is being tried, collectives that do not match leave the group usable.
        self.tolerant = False
        self.device = body.device
        self._context, self._era = body.client.context, body.era
        self._token = CancelToken()
        keys = (self.size, assignment.key, 0)
        self._shared_fields = make_spec(ALL_REDUCE, keys, timeout=assignment.timeout)
        self._shared_fields.private_keys = not assignment.shared
        self._shared_fields.keys_used_once = assignment.shared
        #: Whether the run's own thread is in a collective. Any thread may read it.
        self.waits = False
        #: For how many seconds of the present run it has been.
        self.waited = 0.0
        self._lock = threading.Lock()  # Guards changes of the three fields below.
        #: The number of the present run.
        self.number = 0
        #: The last run that has ended here, and how many collectives it had.
        self._ended: tuple[int, int] | None = None
        self._stop_at = math.inf

    @functools.cached_property
    def order(self) -> list[int]:
        """The ranks in the order of their devices' names, in which collectives join and split."""
        return sorted(range(self.size), key=lambda rank: numerically(self.assignment.devices[rank]))

    @property
    def member(self) -> int:
        """This replica's place in that order."""
        return self.order.index(self.rank)

    def begin(self, number: int, era: int) -> None:
        self.count, self.asides, self.waited, self._era = 0, 0, 0.0, era
        with self._lock:
            self.number = number
        self._stop_if_due()

    def end(self) -> None:
        with self._lock:
            self._ended = (self.number, self.count)

    def fail_extra_collectives(self) -> None:
        """Fails any further collective that others begin in the last run that has ended here.

        They are most often only slow. Every run has a collective, so all are past the earlier ones.
        """
        with self._lock:
            ended, self._ended = self._ended, None
        if ended is not None:
            spec = self._spec(ALL_REDUCE, "sum", *ended)
            error = InvalidArgumentError(f"replica {self.rank} has finished the run.")
            with contextlib.suppress(OpmeshError):
                self._context.engine.collectives.fail_in_advance(self.device.name, spec, error)

    def interrupt(self, first: int) -> None:
        """Fails the collectives of that run and of later ones. Earlier runs can still finish."""
        with self._lock:
            self._stop_at = min(self._stop_at, first)
        self._stop_if_due()

    def abort(self, error: OpmeshError) -> None:
        """Fails the present run's collectives, with an error that running again would not mend."""
        self.failure = error
        self._token.cancel(error)

    def alone(self) -> ReplicaGroup:
        """A group of this replica only, whose collectives meet nobody."""
        group = copy.copy(self)
        group.rank, group.size = 0, 1
        return group

    def run(
        self,
        kind: Any,
        tensor: torch.Tensor,
        op: str = "sum",
        source: int = -1,
        place: int | None = None,
    ) -> torch.Tensor:
        """An all-gather comes in the order of the devices' names, which need not be by rank."""
        if self.size == 1 and len(self.assignment.devices) > 1:
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.traffic is not None:
            self.traffic.meet()
        spec = self._spec(kind, op, self.number, self.reserve(1) if place is None else place)
        spec.is_source = source == self.rank
        return self._wait_for(spec, tensor)

    def aside(self, kind: Any, tensor: torch.Tensor, shift: int = 0) -> torch.Tensor:
        """One of the traffic's collectives, which the replicas have agreed to make now."""
        spec = self._spec(kind, "sum", self.number, _ASIDE + self.asides % _ASIDE)
        spec.shift, self.asides = shift, self.asides + 1
        return self._wait_for(spec, tensor)

    def shift(self, tensor: torch.Tensor, by: int) -> torch.Tensor:
        """The tensor of the member that is so far before this one. It is set aside too."""
        return self.aside(CollectiveSpec.KIND_SHIFT, tensor, by)

    def reserve(self, count: int) -> int:
        """Sets aside the places of that many collectives, and returns the first."""
        self.count += count
        return self.count - count

    def start(self, place: int, tensor: torch.Tensor) -> Promise[torch.Tensor]:
        """A sum in a reserved place. It goes on beside the caller, who must leave the tensor alone.

        It is not for a lazy device, whose graph only the thread that records it can cut.
        """
        spec, promise = self._spec(ALL_REDUCE, "sum", self.number, place), Promise[torch.Tensor]()

        def work() -> None:
            try:
                with self.device.visit(None):
                    result = self._run(spec, tensor)
                promise.resolve(result)
            except Exception as error:
                promise.fail(error if isinstance(error, OpmeshError) else OpmeshError(repr(error)))

        threads.spawn(work, "opmesh-bucket")
        return promise

    def gather_numbers(self, row: Sequence[float], aside: bool = False) -> list[list[float]]:
        """Each replica's, by rank."""
        table = np.zeros((self.size, len(row)))
        table[self.rank] = row
        return (self.aside if aside else self.run)(ALL_REDUCE, torch.from_numpy(table)).tolist()

    def gather_uneven(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The replicas' tensors by rank, whose lengths on axis 0 may differ."""
        own = torch.tensor([[self.rank, len(tensor)]], device=tensor.device)
        places = self.run(ALL_GATHER, own).tolist()
        padded = tensor.new_zeros((1, max(length for _, length in places), *tensor.shape[1:]))
        padded[0, : len(tensor)] = tensor
        pairs = sorted(zip(places, self.run(ALL_GATHER, padded), strict=True), key=lambda p: p[0])
        return [rows[:length] for (_, length), rows in pairs]

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """The replicas', by rank."""
        own = torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())
        return [tensor.numpy().tobytes() for tensor in self.gather_uneven(own)]

    def gather_values(self, value: Any) -> list[Any]:
        """The replicas' plain values, by rank."""
        return list(map(pickle.loads, self.gather_bytes(pickle.dumps(value))))

    def exchange_errors(self, raised: OpmeshError | None) -> None:
        """Ends a failed run in which no one client sees every replica's answer.

        All wait here until each has heard, so none is stopped first by a script that exits. Those
        whose own code has not `raised` take the first such error as their `failure`.
        """
        if raised is not None:
            self._fail(self.number, self.count, raised)
        exchange = copy.copy(self)
        exchange._token, exchange.count, exchange.tolerant = CancelToken(), _ERROR_EXCHANGE, False
        with contextlib.suppress(OpmeshError):
            own = b"" if raised is None else error_codec.to_proto(raised).SerializeToString()
            first = next(filter(None, exchange.gather_bytes(own)), None)
            if first is not None and raised is None:
                self.failure = error_codec.from_proto(Error.FromString(first))

    def fail_run(self, number: int, error: OpmeshError) -> None:
        """Has a run that this replica will never begin fail for any other that does."""
        for place in (0, _ERROR_EXCHANGE):
            self._fail(number, place, error)

    def _fail(self, number: int, place: int, error: OpmeshError) -> None:
        """Has a collective that this replica will never begin fail for any other that does."""
        with contextlib.suppress(OpmeshError):
            self._take_part(self._spec(ALL_REDUCE, "sum", number, place), error)

    def _stop_if_due(self) -> None:
        if self.number >= self._stop_at:
            self._token.cancel(UnavailableError(INTERRUPTED))

    def _spec(self, kind: Any, op: str, number: int, place: int) -> CollectiveSpec:
        spec = CollectiveSpec()
        spec.CopyFrom(self._shared_fields)
        spec.kind, spec.op, spec.group_size, spec.era = kind, op, self.size, self._era
        spec.instance_key = number << _PLACE_BITS | place
        if not number:  # The group forms in the reconfiguration, which counts as run 0.
            spec.devices.extend(self.assignment.devices)
        return spec

    def _wait_for(self, spec: CollectiveSpec, tensor: torch.Tensor) -> torch.Tensor:
        self.waits, start = True, time.perf_counter()
        try:
            return self._run(spec, tensor)
        finally:
            self.waits, self.waited = False, self.waited + time.perf_counter() - start

    def _run(self, spec: CollectiveSpec, tensor: torch.Tensor) -> torch.Tensor:
        try:
            return self._take_part(spec, tensor)
        except OpmeshError as error:
            if self.tolerant and isinstance(error, InvalidArgumentError):
                raise
            if self.failure is None or INTERRUPTED in self.failure.message:
                self.failure = error_codec.fresh(error)
            # Its other buckets must not keep it waiting.
            self._token.cancel(UnavailableError(INTERRUPTED))
            raise

    def _take_part(self, spec: CollectiveSpec, input: torch.Tensor | OpmeshError) -> torch.Tensor:
        outer = current_token.set(self._token)
        try:
            self._token.check()
            return self._context.engine.collectives.run(self.device.name, spec, input)
        finally:
            current_token.reset(outer)
