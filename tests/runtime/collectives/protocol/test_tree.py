"""The tree of a large group, and that the leader decides through it as it would without."""

import itertools
import random

import pytest

from opmesh_protos.v1.collective_pb2 import Announcement, Group, Proposal
from opmesh_runtime.collectives.protocol import topology
from opmesh_runtime.collectives.protocol.aggregation import Aggregation, Hold
from opmesh_runtime.collectives.protocol.agreement import Agreement
from opmesh_runtime.collectives.protocol.topology import FAN_OUT, Tree


def group_of(counts):
    """Process n has the incarnation n, and `counts[n]` members."""
    members = [
        {"device": f"t{n}/d{index}", "endpoint": {"task": f"t{n}", "incarnation": n}}
        for n, count in enumerate(counts)
        for index in range(count)
    ]
    return Group(id=1, members=members, private_keys=True)


@pytest.mark.parametrize("size", [10, 11, 17, 73, 74, 1000])
def test_every_process_has_one_parent_few_children_and_a_short_way_to_the_leader(size):
    counts = [1 + n % 3 for n in range(size)]
    tree = Tree(group_of(counts))
    places = [tree.place(n) for n in range(size)]
    children = [[child.incarnation for child in place.children] for place in places]
    assert sorted(itertools.chain(*children)) == list(range(1, size))
    for n, place in enumerate(places):
        assert len(children[n]) <= FAN_OUT
        assert FAN_OUT ** (len(place.ancestors) - 1) < size
        assert place.members == counts[n] + sum(places[child].members for child in children[n])
        for child in children[n]:
            assert [each.incarnation for each in places[child].ancestors] == [
                n,
                *(each.incarnation for each in place.ancestors),
            ]


def test_a_few_processes_have_no_tree():
    assert Tree(group_of([8] * (FAN_OUT + 1))).place(1) is None


@pytest.mark.parametrize(("private_keys", "source"), [(True, 1), (False, 0)])
def test_only_its_own_context_asks_a_client_for_the_members(private_keys, source):
    group = group_of([1] * 100)
    group.private_keys = private_keys
    for member in group.members[2:]:
        member.endpoint.address = "127.0.0.1:1"
    tree = Tree(group)
    assert tree.source(0) is None
    assert [tree.source(n).incarnation for n in (1, 2, 14)] == [0, source, 13]


@pytest.mark.parametrize("count", [1, 16, 17, 1000])
def test_a_few_members_list_the_others(count):
    listers = sum(topology.lists_members(index, count) for index in range(count))
    assert min(count, 9) <= listers <= 16


def test_whichever_members_are_lost_one_that_is_left_names_one(monkeypatch):
    monkeypatch.setattr(topology, "_LISTERS", 2)
    for flags in itertools.product([False, True], repeat=7):
        lost = set(itertools.compress(range(7), flags))
        named = {each for n in range(7) if n not in lost for each in topology.named_by(n, 7)}
        assert lost & named or len(lost) in (0, 7)


class Play:
    """Delivers announcements, answers and the ends of holds in a random order."""

    def __init__(self, group, choose, releases):
        self.group, self.choose, self.releases = group, choose, releases
        self.tree, self.tickets = Tree(group), itertools.count(1)
        self.leader, self.reached_the_leader = Agreement(first_id=1), 0
        processes = {member.endpoint.incarnation for member in group.members}
        self.relays = {n: Aggregation(self.tickets.__next__) for n in processes}
        self.events, self.senders, self.answers = [], {}, {}

    def run(self, announcements):
        for each in announcements:
            process = self.group.members[each.rank].endpoint.incarnation
            self.events.append((self.arrive, process, each))
        while self.events:
            action, *args = self.events.pop(self.choose.randrange(len(self.events)))
            action(*args)

    def arrive(self, process, announcement):
        if process:
            members = self.tree.place(process).members
            self.perform(process, self.relays[process].announce(announcement, members))
            return
        self.reached_the_leader += 1
        for tickets, answer in self.leader.announce(announcement, self.group):
            self.events += [(self.answer, ticket, answer) for ticket in tickets]

    def perform(self, process, actions):
        for action in actions:
            if not isinstance(action, Hold):
                self.senders[action.announcement.ticket] = process
                parent = self.tree.place(process).ancestors[0].incarnation
                self.events.append((self.arrive, parent, action.announcement))
            elif self.releases:
                self.events.append((self.release, process, action.ticket))

    def release(self, process, ticket):
        self.perform(process, self.relays[process].release(ticket))

    def answer(self, ticket, answer):
        if ticket in self.senders:
            below = self.relays[self.senders.pop(ticket)].answered(ticket)
            self.events += [(self.answer, each, answer) for each in below]
        else:
            assert self.answers.setdefault(ticket, answer) is answer


@pytest.mark.parametrize("seed", range(60))
def test_each_member_gets_the_answer_that_it_would_get_straight_from_the_leader(seed):
    choose = random.Random(seed)
    group = group_of([choose.choice([1, 1, 2]) for _ in range(choose.randint(10, 90))])
    size, odd = len(group.members), choose.choice([None, "shape", "error", "ring", "gpu"])
    play = Play(group, choose, releases=odd is not None or seed % 2)
    announcements = []
    for key in range(3):
        source, culprit = choose.randrange(size) * play.releases, choose.randrange(size)
        for rank in range(size):
            own = odd if (key, rank) == (1, culprit) else None
            announcement = Announcement(
                ticket=next(play.tickets),
                group=Group(id=group.id),
                rank=rank,
                instance_key=key,
                proposal=Proposal(kind="KIND_BROADCAST", shape=[5 if own == "shape" else 4]),
                error={"code": 3, "message": "no input"} if own == "error" else None,
                is_source=rank == source,
                ring=own == "ring",
                gpu=f"gpu {rank}" if seed % 3 == 0 and own != "gpu" else "",
            )
            announcements.append(announcement)
    direct, expected = Agreement(first_id=1), {}
    for each in announcements:
        for tickets, answer in direct.announce(each, group):
            expected |= dict.fromkeys(tickets, answer)
    play.run(announcements)

    def verdict(answer):
        return answer.error, answer.hubs, answer.ring, answer.source

    assert {t: verdict(a) for t, a in play.answers.items()} == {
        t: verdict(a) for t, a in expected.items()
    }
    assert not any(map(len, play.relays.values()))
    if not play.releases:
        own = sum(member.endpoint.incarnation == 0 for member in group.members)
        assert play.reached_the_leader == 3 * (FAN_OUT + own)
