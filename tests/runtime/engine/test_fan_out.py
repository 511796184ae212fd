"""Real links on a seeded network, which reorders all but the frames of one link."""

import collections
import functools
import random
import sys
import threading
import types
from traceback import walk_stack

import pytest

from benchmarks.scale.metering import Cost
from benchmarks.scale.wires import Wire
from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_protos.v1.tensor_pb2 import Parcel
from opmesh_protos.v1.worker_pb2 import Bundle, Call, Cancel, Frame, Item, Reply
from opmesh_runtime.base.errors import InvalidArgumentError, UnavailableError
from opmesh_runtime.engine import fan_out
from opmesh_runtime.transport import bundling
from opmesh_runtime.transport.link import Link

LOST = UnavailableError("It was lost.")


class Network:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self._queues = collections.defaultdict(collections.deque)
        self._ids = iter(range(1, 1 << 30))

    def queue(self, key):
        """Events that keep their order."""
        return types.SimpleNamespace(post=lambda _, event: self._queues[key].append(event))

    def connect(self, near, far):
        ends = near.new_link(far), far.new_link(near)
        ends[0].id = next(self._ids)
        far.by_id[ends[0].id] = ends[1]
        Wire(self.queue(ends[0]), (near, ends[0]), (far, ends[1]))
        Wire(self.queue(ends[1]), (far, ends[1]), (near, ends[0]))
        return ends[0]

    def run(self, events=1 << 30):
        for _ in range(events):
            if not (ready := [queue for queue in self._queues.values() if queue]):
                return
            self.chance.choice(ready).popleft()()


class Process:
    def __init__(self, network, everyone):
        self.network, self.cost, self.alive, self.lost = network, Cost(), True, False
        self.endpoint, self.everyone = Endpoint(address="a", incarnation=len(everyone)), everyone
        self.links, self.by_id, self.seen = {}, {}, []
        everyone.append(self)

    def new_link(self, other):
        link = self.links[other.endpoint.incarnation] = Link(other.endpoint)
        link.handler = functools.partial(self.take, link)
        return link

    def served(self, id):
        return self.by_id.get(id)

    def between(self, endpoint):
        other = self.everyone[endpoint.incarnation]
        link = self.links.get(endpoint.incarnation) or self.network.connect(self, other)
        if other.lost:
            link.end(LOST)
        return link

    def take(self, link, item):
        if item.HasField("bundle"):
            fan_out.pass_on(self, link, item)
            return
        self.seen.append(item.call.seed or -item.cancel.request)
        if item.HasField("call"):
            self.network.queue(self).post(None, functools.partial(self.answer, link, item))

    def answer(self, link, item):
        reply = Reply(parcel=Parcel(pickle=item.call.arguments.pickle))
        if item.call.name == "fails" or not link.bundling.divert(item.request, reply):
            link.reply_at_once(item.request, reply)

    def lose(self):
        self.alive, self.lost = False, True
        for other in self.everyone:
            if (link := other.links.get(self.endpoint.incarnation)) is not None:
                self.network.queue(object()).post(None, functools.partial(link.end, LOST))


class Cluster:
    def __init__(self, count, seed=0):
        self.network, everyone = Network(seed), []
        self.client, *self.workers = (Process(self.network, everyone) for _ in range(count + 1))
        self.links = [self.network.connect(self.client, worker) for worker in self.workers]
        self.network.run()

    def issue(self, number, name=lambda: "", size=lambda: 1):
        replies = []
        for link in self.links:
            call = Call(seed=number, name=name(), arguments=Parcel(pickle=b"x" * size()))
            replies.append(link.request(Item(call=call), flush=None))
        fan_out.send({link: [each.id] for link, each in zip(self.links, replies, strict=True)})
        return replies


@pytest.fixture(autouse=True)
def no_timers(monkeypatch):
    monkeypatch.setattr(bundling, "threads", types.SimpleNamespace(spawn=lambda *_, **__: None))


@pytest.mark.parametrize("count", [10, 100])
def test_the_issuer_sends_one_frame_and_gets_two_whatever_the_size(count):
    cluster = Cluster(count)
    replies = cluster.issue(1)
    cluster.network.run()
    assert all(reply.value.payload.pickle == b"x" for reply in replies)
    assert cluster.client.cost.messages == 3
    assert max(worker.cost.messages for worker in cluster.workers) <= 3 + 2 * 8


def test_what_is_too_large_for_one_bundle_goes_in_several():
    cluster = Cluster(100)
    replies = cluster.issue(1, size=lambda: 50_000)
    cluster.network.run()
    assert all(len(reply.value.payload.pickle) == 50_000 for reply in replies)
    assert cluster.client.cost.messages == 2 + 8 * 3


@pytest.mark.parametrize("seed", range(30))
def test_each_item_arrives_once_and_in_order_and_each_call_is_answered(seed):
    cluster = Cluster(random.Random(seed).choice([10, 12, 30]), seed)
    chance, replies = cluster.network.chance, []
    sent = [[] for _ in cluster.links]
    for number in range(1, 9):
        replies.append(
            cluster.issue(
                number,
                name=lambda: "fails" if chance.random() < 0.03 else "",
                size=lambda: 70_000 if chance.random() < 0.02 else 1,
            )
        )
        for link, worker, own in zip(cluster.links, cluster.workers, sent, strict=True):
            own.append(number)
            if (draw := chance.random()) < 0.04:
                link.send(Item(cancel=Cancel(request=number)), flush=True)
                own.append(-number)
            elif draw < 0.08:
                worker.links[0].send(Item(cancel=Cancel(request=number)), flush=True)
            elif draw < 0.09:
                link.bundling.go_direct()
            elif draw < 0.1 and seed % 2:
                worker.lose()
        cluster.network.run(chance.randrange(150))
    cluster.network.run()
    for rank, (worker, own) in enumerate(zip(cluster.workers, sent, strict=True)):
        assert all(each[rank].done for each in replies)
        if worker.alive:
            assert worker.seen == own
            assert all(each[rank].error is None for each in replies)
            assert not worker.links[0].bundling.owed
    assert not any(link.bundling.sent for link in cluster.links)


def test_a_reply_that_waits_in_a_bundle_outlives_its_sender():
    cluster = Cluster(10)
    slow, doomed = cluster.workers[1:3]
    slow.answer = lambda link, item: None
    replies = cluster.issue(1)
    cluster.network.run()
    assert not replies[2].done
    doomed.lose()
    cluster.network.run()
    assert replies[2].value.payload.pickle == b"x"


def test_going_direct_gets_past_a_process_that_is_frozen():
    cluster = Cluster(30)
    cluster.workers[1].alive = False
    replies = cluster.issue(1)
    cluster.network.run()
    assert [reply.done for reply in replies] == [True] + [False] * 29
    assert [link.bundling.go_direct() for link in cluster.links] == [False] + [True] * 29
    cluster.network.run()
    assert [reply.done for reply in replies] == [True, False] + [True] * 28


def test_a_parent_that_is_lost_while_the_bundle_is_packed_keeps_nothing_from_its_children():
    cluster = Cluster(30)
    take = cluster.links[2].bundling.take

    def lose_the_parent(*args):
        cluster.workers[1].lose()
        cluster.links[1].end(LOST)
        return take(*args)

    cluster.links[2].bundling.take = lose_the_parent
    replies = cluster.issue(1)
    cluster.network.run()
    assert [reply.value is not None for reply in replies] == [True, False] + [True] * 28


@pytest.mark.slow
def test_ctrl_c_in_any_call_of_the_sending_loses_and_repeats_nothing():
    def interrupt(frame, event, _):
        nonlocal left
        writing = any(each.f_code.co_name == "write_now" for each, _ in walk_stack(frame))
        if event in ("call", "c_return") and not writing and (left := left - 1) == 0:
            raise KeyboardInterrupt

    left, place = 0, 0
    while left <= 0:
        cluster, left = Cluster(10, place), (place := place + 1)
        replies = [link.request(Item(call=Call(seed=1)), flush=None) for link in cluster.links]
        requests = {link: [each.id] for link, each in zip(cluster.links, replies, strict=True)}
        try:
            sys.setprofile(interrupt)
            fan_out.send(requests)
        except KeyboardInterrupt:
            for link in cluster.links:
                link.outbox.flush()
        finally:
            sys.setprofile(None)
        cluster.network.run()
        assert all(reply.value is not None for reply in replies)
        assert [worker.seen for worker in cluster.workers] == [[1]] * 10
        assert not any(link.bundling.sent for link in cluster.links)


def test_going_direct_needs_no_lock_of_a_link_that_has_ended():
    """Its holder may be failing a call of another strategy, and so be going direct too."""
    cluster = Cluster(10)
    cluster.issue(1)
    cluster.links[1].end(LOST)
    with cluster.links[1].outbox.lock:
        (other := threading.Thread(target=cluster.links[1].bundling.go_direct)).start()
        other.join(10)
        assert not other.is_alive()


@pytest.mark.parametrize("child", ["late", "cut off"])
def test_a_reply_that_must_leave_is_not_kept_by_a_child(child):
    cluster = Cluster(30)
    parent = cluster.workers[1]
    cluster.workers[2].answer = lambda link, item: None
    replies = cluster.issue(1)
    cluster.network.run()
    if child == "cut off":
        parent.between(cluster.workers[2].endpoint).end(LOST)
    parent.links[0].wait_until_sent(1.0)
    assert parent.links[0].bundling.leaving.done  # So later runs do not wait for it again.
    parent.lose()
    cluster.network.run()
    assert replies[1].value.payload.pickle == b"x"


def test_bundles_within_bundled_frames_are_not_taken_to_any_depth():
    cluster, item = Cluster(1), Item()
    for sequence in range(400, 1, -1):
        frame = Frame(sequence=sequence, items=[item]).SerializeToString()
        item = Item(bundle=Bundle(link=cluster.links[0].id, frame=frame))
    reply = cluster.links[0].request(item)
    cluster.network.run()
    assert isinstance(reply.error, UnavailableError)
    assert cluster.workers[0].links[0].error is None


@pytest.mark.parametrize("frame", [b"\xff", b"\x10\x09"], ids=["malformed", "out of turn"])
def test_a_bad_frame_fails_its_bundle_and_ends_no_link(frame):
    cluster = Cluster(2)
    bundle = Bundle(link=cluster.links[0].id, frame=frame)
    reply = cluster.links[0].request(Item(bundle=bundle))
    cluster.network.run()
    assert isinstance(reply.error, InvalidArgumentError | UnavailableError)
    assert cluster.workers[0].links[0].error is None
