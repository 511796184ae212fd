"""The `Groups` service: group formation, and the store through which communicators connect."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration
from grpc import Server, ServicerContext
from prometheus_client import CollectorRegistry, Gauge

from opmesh_coordinator.wakeups import Wakeup
from opmesh_protos.v1 import collective_pb2, common_pb2, groups_pb2_grpc
from opmesh_protos.v1 import groups_pb2 as pb
from opmesh_runtime.base.errors import (
    CancelledError,
    InvalidArgumentError,
    OpmeshError,
    ResourceExhaustedError,
    UnavailableError,
)
from opmesh_runtime.base.limits import MAX_GROUP_SIZE, MAX_STORE_BYTES, MAX_STORE_VALUE_BYTES
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.rendezvous import GroupRegistry
from opmesh_runtime.collectives.protocol.topology import Tree, head_of
from opmesh_runtime.rpc import validation

T = TypeVar("T")

#: Values matter only while a communicator connects, which takes far less than this many seconds.
LIFETIME = 600.0
# What keeping a value costs, besides its own bytes and its key's.
_ENTRY_BYTES = 512
_NAME_CHARACTERS = 200
_TREES_KEPT = 16
# More than fits in the status that carries it on.
_REASON_CHARACTERS = 4096

_Key = tuple[str, int, str]


class GroupsServicer(groups_pb2_grpc.GroupsServicer):
    """The RPCs of `Groups`. `Join` and `StoreGet` hold a thread, so the pool must be unbounded."""

    def __init__(self, registry: CollectorRegistry) -> None:
        groups = self._groups = GroupRegistry()
        store = self._store = KeyValueStore()
        self._lock = threading.Lock()  # Guards the field below.
        self._trees: OrderedDict[int, Tree] = OrderedDict()  # Of the latest groups, by id.
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("groups", "Collective groups on record.", lambda: groups.counts()[0]),
            ("group_joins_waiting", "Joins whose group is not full.", lambda: groups.counts()[1]),
            ("store_keys", "Keys in the store where communicators meet.", lambda: len(store)),
        ]
        for name, description, read in gauges:
            Gauge(f"opmesh_coordinator_{name}", description, registry=registry).set_function(read)

    def add_to_server(self, server: Server) -> None:
        groups_pb2_grpc.add_GroupsServicer_to_server(self, server)

    def namespace_ended(self, namespace: str) -> None:
        self._groups.namespace_ended(namespace)
        self._store.namespace_ended(namespace)

    def task_lost(self, task: str, incarnation: int) -> None:
        self._groups.task_lost(task, incarnation)

    def process_closed(self, incarnation: int) -> None:
        self._groups.process_closed(incarnation)

    def close(self) -> None:
        error = UnavailableError(
            "The coordinator is stopping, so no group can form. Try again once it is back."
        )
        self._groups.close(error)
        self._store.close(error)

    def Join(self, request: pb.JoinRequest, rpc: ServicerContext) -> pb.JoinResponse:
        _check_join(request)
        joined = self._groups.join(request)
        group = _await(joined, rpc, lambda: joined.fail(CancelledError("The RPC has ended.")))
        source = self._tree_of(group).source(request.member.endpoint.incarnation)
        if source is not None:
            group = head_of(group)
            group.source.CopyFrom(source)
        return pb.JoinResponse(group=group)

    def Leave(self, request: pb.LeaveRequest, rpc: ServicerContext) -> pb.LeaveResponse:
        self._groups.leave(_withdrawal(request))
        return pb.LeaveResponse()

    def StoreSet(self, request: pb.StoreSetRequest, rpc: ServicerContext) -> pb.StoreSetResponse:
        self._store.set(request.key, request.value)
        return pb.StoreSetResponse()

    def StoreGet(self, request: pb.StoreGetRequest, rpc: ServicerContext) -> pb.StoreGetResponse:
        reader = self._store.get(request.key)
        value = _await(reader, rpc, lambda: self._store.give_up(request.key, reader))
        return pb.StoreGetResponse(value=value)

    def _tree_of(self, group: collective_pb2.Group) -> Tree:
        with self._lock:
            if (tree := self._trees.get(group.id)) is None:
                tree = self._trees[group.id] = Tree(group)
                if len(self._trees) > _TREES_KEPT:
                    self._trees.popitem(last=False)
            return tree


def _await(promise: Promise[T], rpc: ServicerContext, give_up: Callable[[], Any]) -> T:
    """`give_up` is called if the RPC ends first, and must settle the promise."""
    if not promise.done and not rpc.add_callback(give_up):
        give_up()
    settled = Wakeup()
    promise.on_done(lambda _: settled.set())
    settled.wait()
    return promise.result()


class KeyValueStore:
    """The store through which a communicator's processes find each other. No method blocks."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # Guards the fields below.
        self._values: OrderedDict[_Key, tuple[float, bytes]] = OrderedDict()  # Oldest first.
        self._bytes = 0
        self._readers: dict[_Key, set[Promise[bytes]]] = {}
        self._closed: OpmeshError | None = None

    def __len__(self) -> int:
        return len(self._values)

    def set(self, key: pb.StoreKey, value: bytes) -> None:
        validation.check_names(key)
        if len(value) > MAX_STORE_VALUE_BYTES:
            raise InvalidArgumentError(
                f"The store takes values of at most {MAX_STORE_VALUE_BYTES:,} bytes, "
                f"not {len(value):,}."
            )
        with self._lock:
            now = self._clock()
            while self._values and next(iter(self._values.values()))[0] + LIFETIME < now:
                self._drop(next(iter(self._values)))
            replaced = self._values.get(_plain(key))
            growth = len(value) - len(replaced[1]) if replaced else _cost(_plain(key), value)
            if self._bytes + growth > MAX_STORE_BYTES:
                raise ResourceExhaustedError(
                    f"The coordinator's store is full: it holds {MAX_STORE_BYTES >> 20:,} MiB at "
                    f"most. Try again later, since each value is dropped after {LIFETIME:g} s."
                )
            self._bytes += growth
            self._values[_plain(key)] = (now, value)
            self._values.move_to_end(_plain(key))
            readers = self._readers.pop(_plain(key), ())
        for reader in readers:
            reader.resolve(value)

    def get(self, key: pb.StoreKey) -> Promise[bytes]:
        """Settles once the key is set. A reader that loses interest calls `give_up`."""
        validation.check_names(key)
        reader: Promise[bytes] = Promise()
        with self._lock:
            if self._closed is not None:
                reader.fail(self._closed)
            elif (entry := self._values.get(_plain(key))) is not None:
                reader.resolve(entry[1])
            else:
                self._readers.setdefault(_plain(key), set()).add(reader)
        return reader

    def give_up(self, key: pb.StoreKey, reader: Promise[bytes]) -> None:
        with self._lock:
            readers = self._readers.get(_plain(key), set())
            readers.discard(reader)
            if not readers:
                self._readers.pop(_plain(key), None)
        reader.fail(CancelledError("The read was cancelled."))

    def namespace_ended(self, namespace: str) -> None:
        error = CancelledError("The context was closed while a communicator was connecting.")
        self._clear(lambda key: key[0] == namespace, error)

    def close(self, error: OpmeshError) -> None:
        with self._lock:
            self._closed = error
        self._clear(lambda _: True, error)

    def _clear(self, chosen: Callable[[_Key], bool], error: OpmeshError) -> None:
        readers: list[Promise[bytes]] = []
        with self._lock:
            for key in list(filter(chosen, self._values)):
                self._drop(key)
            for key in list(filter(chosen, self._readers)):
                readers += self._readers.pop(key)
        for reader in readers:
            reader.fail(error)

    def _drop(self, key: _Key) -> None:
        self._bytes -= _cost(key, self._values.pop(key)[1])


def _cost(key: _Key, value: bytes) -> int:
    return _ENTRY_BYTES + len(key[0]) + len(key[2]) + len(value)


def _plain(key: pb.StoreKey) -> _Key:
    return key.namespace, key.communicator, key.name


def _check_join(request: pb.JoinRequest) -> None:
    validation.check_names(request)
    if not 1 <= request.spec.group_size <= MAX_GROUP_SIZE or not request.member.device:
        raise InvalidArgumentError(
            f"Joining a group needs a device, and a group size of at least 1 and at most "
            f"{MAX_GROUP_SIZE:,}."
        )
    if request.HasField("formed") and not request.formed.members:
        raise InvalidArgumentError("A group that has formed must have members.")


def _withdrawal(request: pb.LeaveRequest) -> collective_pb2.Withdrawal:
    """A copy that is small enough to keep. To refuse one would leave its `Join` waiting."""
    given = request.withdrawal
    if given.HasField("waited"):
        waited = Duration(seconds=given.waited.seconds, nanos=given.waited.nanos)
        return collective_pb2.Withdrawal(ticket=given.ticket, waited=waited)
    error, pickled = given.error, given.error.pickled_exception
    kept = common_pb2.Error(
        code=error.code,
        message=error.message[:_REASON_CHARACTERS],
        task=error.task[:_NAME_CHARACTERS],
        python_class=error.python_class[:_NAME_CHARACTERS],
        pickled_exception=pickled if len(pickled) <= _REASON_CHARACTERS else b"",
    )
    return collective_pb2.Withdrawal(ticket=given.ticket, error=kept)
