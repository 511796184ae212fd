"""What a large group costs the coordinator and the leader. Its members take turns on one thread."""

import types
from collections import Counter, deque

import pytest
from prometheus_client import CollectorRegistry

from opmesh_coordinator.groups import GroupsServicer
from opmesh_protos.v1 import worker_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec, Proposal
from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_runtime.base import error_codec, errors
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control import joining, negotiation, process, relay
from opmesh_runtime.collectives.control.member_call import MemberCall
from opmesh_runtime.collectives.control.service import Collectives
from opmesh_runtime.collectives.protocol.topology import FAN_OUT
from tests.counting import lines_run

TROUBLE = errors.InvalidArgumentError("It has no input.")


@pytest.fixture(autouse=True)
def no_timers(monkeypatch):
    for module in (joining, relay):
        monkeypatch.setattr(module, "threads", types.SimpleNamespace(spawn=lambda *_, **__: None))


class World:
    """Every member's way to the coordinator. With a user's keys, each has a client of its own."""

    def __init__(self, size, private):
        self.events, self.bytes, self.servicer = (
            deque(),
            Counter(),
            GroupsServicer(CollectorRegistry()),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(process, "GroupRegistry", lambda: self)
            self.members = [Member(self, rank, 1 if private else rank + 1) for rank in range(size)]
        self.spec = CollectiveSpec(group_size=size, private_keys=private)

    def join(self, request):
        answer = Promise()

        def ask_again():  # The first RPC would have held a thread.
            response = self.servicer.Join(request, None)
            self.bytes["coordinator"] += request.ByteSize() + response.ByteSize()
            answer.resolve(response.group)

        self.servicer._groups.join(request).on_done(lambda _: self.events.append(ask_again))
        return answer

    def cost(self, step):
        """Has every member take a step, and returns the bytes that each process has handled."""
        self.bytes.clear()
        outcomes = list(map(step, self.members))
        while self.events:
            self.events.popleft()()
        assert all(outcome is None or outcome.value for outcome in outcomes)
        return self.bytes.copy()


class Member:
    def __init__(self, world, rank, context):
        self.world, self.rank, self.id, self.namespace = world, rank, context, "test"
        self.eras, self.recorder = process.EraTracker(), None
        endpoint = Endpoint(
            task=f"/job:worker/replica:0/task:{rank}", address="127.0.0.1:1", incarnation=rank + 1
        )
        self.device = f"{endpoint.task}/device:GPU:0"
        self.collectives = Collectives(self, endpoint, None, None, None)

    def link_to(self, endpoint):
        return Link(self, self.world.members[endpoint.incarnation - 1])

    def join(self):
        namespace, spec = self.collectives._namespace, self.world.spec
        self.call = call = MemberCall(namespace, self.device, spec)
        call.gpu = types.SimpleNamespace(uuid=f"GPU-{self.rank}")
        joined = namespace.member_lists.join(negotiation.join_request(call))
        joined.on_done(lambda _: setattr(call, "formed", namespace.joined(spec, joined.result())))
        return joined

    def remind(self):
        negotiation.remind_coordinator(self.call, self.call.formed)

    def announce(self, error=None):
        return negotiation.AgreementRequest(self.call, self.call.formed, Proposal(), error).response

    def fail(self):
        return self.announce(error_codec.to_proto(TROUBLE))

    def break_group(self):
        self.call.report_fault(TROUBLE, breaks=True)


class Link:
    error = down_since = None
    outbox = types.SimpleNamespace(write_now=lambda: None)

    def __init__(self, source, target):
        self.source, self.target = source, target

    def request(self, item, flush=True):
        reply = Promise()

        def answer(response):
            message = worker_pb2.Reply(collective=response.result())
            self._carry(message, lambda: reply.resolve(types.SimpleNamespace(message=message)))

        handle = self.target.collectives.handle
        self._carry(item, lambda: handle(item.collective_control).on_done(answer))
        return reply

    send = request

    def _carry(self, message, arrive):
        for end in (self.source, self.target):
            end.world.bytes[end.rank] += message.ByteSize()
        self.source.world.events.append(arrive)


@pytest.mark.parametrize("private", [False, True], ids=["a user's keys", "private keys"])
@pytest.mark.parametrize("first", [Member.announce, Member.fail, Member.break_group])
def test_no_process_handles_more_bytes_than_the_size_times_a_constant(private, first):
    def costs(size):
        world = World(size, private)
        steps = (Member.join, Member.remind, first)
        return [max(world.cost(step).values()) for step in steps]

    for small, large in zip(costs(20), costs(80), strict=True):
        assert large < 4.5 * small


def test_the_leader_of_many_clients_hears_only_from_its_children_if_keys_are_used_once():
    world, leader = World(80, private=False), []
    world.spec.keys_used_once = True
    world.cost(Member.join)
    handle = (collectives := world.members[0].collectives).handle
    collectives.handle = lambda control: leader.append(control) or handle(control)
    world.cost(Member.announce)
    assert len(leader) == FAN_OUT


def test_the_verdict_on_gpus_is_as_short_for_many_as_for_few():
    def verdict(size):
        world = World(size, private=False)
        world.cost(Member.join)
        leaders = world.members[0].announce()
        world.cost(lambda member: member.announce() if member.rank else None)
        return leaders.value

    assert verdict(80).hubs == verdict(10).hubs == [0]


def test_a_join_costs_the_coordinator_the_same_however_many_clients_have_joined():
    def lines(size):
        world = World(size + 2, private=False)
        for member in world.members[:size]:
            member.join()
        return lines_run(world.members[size].join)

    assert lines(80) == lines(10)
