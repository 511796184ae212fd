"""A simulated worker with one replica. It has no model, and its collectives move no data.

It registers, watches, passes bundles on, joins groups, agrees on collectives and elects a step with
the real code.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Generator
from typing import Any, cast

from benchmarks.scale.metering import Cost, Loop
from benchmarks.scale.wires import Process, Wire
from opmesh._serialization.pickling import PayloadUnpickler
from opmesh._training.protocol.messages import RankAssignment, StepDone, StepRequest, StepStopped
from opmesh._training.protocol.progress import ReplicaProgress, StepHistory, elect
from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec, Proposal, Withdrawal
from opmesh_protos.v1.tensor_pb2 import Parcel
from opmesh_protos.v1.worker_pb2 import Item, Reply
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control import negotiation
from opmesh_runtime.collectives.control.member_call import MemberCall
from opmesh_runtime.collectives.control.process import EraTracker
from opmesh_runtime.collectives.control.service import Collectives
from opmesh_runtime.engine import fan_out
from opmesh_runtime.engine.link_handler import answer_control
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.registration import Registration, WorkerInfo
from opmesh_runtime.membership.view import (
    Interest,
    TaskInfo,
    ends_with,
    lost_error,
    process_endpoint,
)
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.transport.link import Link
from opmesh_runtime.transport.versions import own_versions

#: Those of a small model's step: the losses' weights, and one bucket of gradients.
COLLECTIVES = 2
_NO_RESULT = pickle.dumps(None)
_STOPPED = UnavailableError("The run was stopped.")

#: A body, which yields the promises that it waits for.
Work = Generator[Promise[Any], None, Any]


@dataclasses.dataclass
class World:
    loop: Loop
    address: str
    credentials: Credentials
    context: common_pb2.Context
    #: By the incarnations of the context's processes.
    replicas: dict[int, Replica] = dataclasses.field(default_factory=dict)
    #: What the members of each group would gather as they reconfigure, by rank.
    progress: dict[int, dict[int, ReplicaProgress]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Rollback:
    step: int
    possible = True

    def outlasts_its_run(self) -> bool:
        return True

    def apply(self) -> None:
        """There is no model to take back."""


class Replica:
    """Both of a worker's processes: the supervisor, and the one that serves the client."""

    def __init__(self, world: World, address: str) -> None:
        self.world, self.cost, self.process, self.alive = world, Cost(), random_id(), True
        self.id, self.namespace = world.context.id, f"{world.context.id:x}"
        self.eras, self.recorder = EraTracker(), None
        world.loop.current = self.cost
        self.supervisor = Directory(
            world.address, world.credentials, Interest(process=self.process)
        )
        self.directory = Directory(world.address, world.credentials, Interest())
        offer = WorkerInfo("worker", None, address, (("CPU", 1),), own_versions())
        self.registration = Registration(self.supervisor, offer, self)
        #: Whether it dies as its next step begins.
        self.doomed = False
        self.history = StepHistory[_Rollback](0)
        self._waiting: tuple[Promise[Any], Callable[[], object]] | None = None
        self._interrupted = False
        self._dialled: dict[int, Link] = {}  # By the other end's incarnation.
        self._served: dict[int, Link] = {}  # By id.
        self.supervisor.start()
        self.registration.start()

    def activate(self, endpoint: common_pb2.Endpoint) -> None:
        self.endpoint = process_endpoint(endpoint, self.id, 0)
        self.name = f"{endpoint.task}/device:CPU:0"
        self.directory.focus(self.world.context)
        self.directory.follow([endpoint.task])
        self.directory.subscribe(self._on_lost)
        self.directory.start()
        self.collectives = Collectives(
            cast(Any, self), self.endpoint, self.directory, cast(Any, None), None
        )
        self.world.replicas[self.endpoint.incarnation] = self

    def deactivate(self, reason: str, spare: bool) -> None:
        raise AssertionError(f"The coordinator has given up a live worker: {reason}")

    def _ignore(self, *news: object) -> None:
        """It has no other client."""

    registered_again = contexts_listed = context_ended = _ignore

    def link_to(self, endpoint: common_pb2.Endpoint) -> Link:
        if endpoint.incarnation not in self._dialled:
            link = self._dialled[endpoint.incarnation] = self._new_link(endpoint)
            self.world.replicas[endpoint.incarnation].serve(self, self.endpoint, link)
        return self._dialled[endpoint.incarnation]

    def between(self, endpoint: common_pb2.Endpoint) -> Link:
        served = (link for link in self._served.values() if link.peer == endpoint)
        return next(served, None) or self.link_to(endpoint)

    def served(self, id: int) -> Link | None:
        return self._served.get(id)

    def serve(self, caller: Process, endpoint: common_pb2.Endpoint, link: Link) -> None:
        link.id = random_id()
        own = self._served[link.id] = self._new_link(endpoint)
        Wire(self.world.loop, (self, own), (caller, link))
        Wire(self.world.loop, (caller, link), (self, own))

    def die(self) -> None:
        self.alive = False
        self.registration.close()

    def _new_link(self, peer: common_pb2.Endpoint) -> Link:
        link = Link(peer)
        link.handler = functools.partial(self._take, link)
        return link

    def _on_lost(self, task: TaskInfo, reason: str) -> None:
        for link in (*self._dialled.values(), *self._served.values()):
            if ends_with(link.peer, task.incarnation):
                link.end(lost_error(task.name, reason))

    def _take(self, link: Link, item: Item) -> None:
        match item.WhichOneof("kind"):
            case "bundle":
                fan_out.pass_on(self, link, item)
            case "collective_control":
                answer = self.collectives.handle(item.collective_control)
                answer.on_done(functools.partial(answer_control, link, item.request))
            case "call":
                parcel = item.call.arguments
                args, _ = _Unpickler(parcel.pickle, []).unpack()
                work = getattr(self, item.call.name.split()[-1])(*args)
                self._resume(work, functools.partial(_answer, link, item.request))
            case _:
                link.reply(item.request)

    def create(self, *_: object) -> Work:
        yield from ()
        return self.name

    def interrupt(self, device: str, controller: int, key: int, first: int) -> Work:
        self._interrupted |= key == self.assignment.key
        if self._interrupted and self._waiting is not None:
            over, withdraw = self._waiting
            if over.fail(_STOPPED):
                withdraw()
        yield from ()

    def reconfigure(self, _: int, assignment: RankAssignment, committed: int, cause: str) -> Work:
        self.assignment, self._interrupted, self.history.stopped = assignment, False, True
        everyone = self.world.progress.setdefault(assignment.key, {})
        own = everyone[assignment.rank] = self.history.progress(committed)
        yield from self._collective(0, 0)
        resume = elect([everyone[rank] for rank in range(len(assignment.devices))])
        assert resume is not None
        self.history.roll_back(own, resume, assignment.rank)
        self.history.hold(resume.step)
        self.history.resume()
        return resume.step

    def step(self, request: StepRequest) -> Work:
        if not self.history.begin(request.number):
            return StepStopped(b"")
        self.history.open = _Rollback(request.number - 1)
        try:
            if self.doomed:
                self.die()
                yield Promise()
            for place in range(COLLECTIVES):
                yield from self._collective(request.number, place)
        except OpmeshError as error:
            return StepStopped(error_codec.to_proto(error).SerializeToString())
        self.history.finish(request.number, synchronized=True)
        return StepDone(True, 1.0, _NO_RESULT, [], {}, 0.0)

    def _collective(self, number: int, place: int) -> Work:
        if self._interrupted:
            raise error_codec.fresh(_STOPPED)
        namespace, assignment = self.collectives._namespace, self.assignment
        spec = CollectiveSpec(
            group_size=len(assignment.devices),
            group_key=assignment.key,
            instance_key=number * COLLECTIVES + place,
            private_keys=True,
        )
        call = MemberCall(namespace, self.name, spec)
        if (formed := namespace.find_group(spec)) is None:
            joined = namespace.member_lists.join(negotiation.join_request(call))
            self._waiting = joined, bool
            yield joined
            formed = namespace.joined(spec, joined.result())
        request = negotiation.AgreementRequest(
            call, formed, Proposal(dtype="float32", shape=[1000])
        )
        withdrawal = Withdrawal(ticket=request._ticket, error=error_codec.to_proto(_STOPPED))
        over = Promise[None]()
        self._waiting = over, functools.partial(request._withdraw, withdrawal)
        request.response.on_done(lambda _: over.resolve(None))
        yield over
        over.result()
        request.agreed()

    def _resume(self, work: Work, reply: Callable[[object], None]) -> None:
        try:
            awaited = next(work)
        except StopIteration as end:
            reply(end.value)
        else:
            again = functools.partial(self._resume, work, reply)
            awaited.on_done(lambda _: self.world.loop.post(self.cost, again))


class _Unpickler(PayloadUnpickler):
    """It leaves out the tensors."""

    def tensor(self, *_: Any) -> Any:
        return None


def _answer(link: Link, request: int, result: object) -> None:
    reply = Reply(parcel=Parcel(pickle=pickle.dumps((result, {}, []))))
    if not (isinstance(result, StepDone) and link.bundling.divert(request, reply)):
        link.reply_at_once(request, reply)
