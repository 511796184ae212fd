import collections
import itertools
import random

import pytest

from opmesh_protos.v1.collective_pb2 import Announcement, Group, Proposal, Retirement, Withdrawal
from opmesh_runtime.base import error_codec, errors
from opmesh_runtime.collectives.protocol.agreement import (
    Agreement,
    AgreementResponse,
    RetirementNotice,
)

CANCELLED = error_codec.to_proto(errors.CancelledError("cancelled"))
POISON = error_codec.to_proto(errors.InvalidArgumentError("division by zero"))


def group_of(identity, tasks, private_keys=False):
    members = [
        {"device": f"t{task}/d{rank}", "endpoint": {"task": f"t{task}", "incarnation": 100 + task}}
        for rank, task in enumerate(tasks)
    ]
    return Group(id=identity, key=identity, members=members, private_keys=private_keys)


PAIR, TRIO = group_of(1, [0, 1]), group_of(2, [0, 1, 2])


class Scenario:
    """Keeps each announcement's answer, and checks that none gets a second."""

    def __init__(self):
        self.agreement = Agreement(first_id=1)
        self.answers = {}
        self.notices = []
        self._tickets = itertools.count(1)

    def announce(self, group, rank, key=0, error=None, precaution=False, **proposal):
        ticket = next(self._tickets)
        announcement = Announcement(
            ticket=ticket,
            group=group,
            rank=rank,
            instance_key=key,
            proposal=Proposal(**{"op": "sum", "dtype": "float32", "shape": [4], **proposal}),
            error=error,
            precaution=precaution,
        )
        self.apply(self.agreement.announce(announcement, group))
        return ticket

    def everyone(self, group, key=0, **options):
        tickets = [self.announce(group, rank, key, **options) for rank in range(len(group.members))]
        return self.answers[tickets[0]]

    def cancel(self, ticket):
        self.apply(self.agreement.withdraw(Withdrawal(ticket=ticket, error=CANCELLED)))

    def time_out(self, ticket):
        self.apply(self.agreement.withdraw(Withdrawal(ticket=ticket, waited={"seconds": 2})))

    def error(self, ticket):
        return error_codec.from_proto(self.answers[ticket].error)

    def apply(self, actions):
        for action in actions:
            if isinstance(action, AgreementResponse):
                assert not self.answers.keys() & action.tickets
                self.answers.update(dict.fromkeys(action.tickets, action.answer))
            else:
                assert isinstance(action, RetirementNotice)
                self.notices.append(action)


@pytest.fixture
def scenario():
    return Scenario()


def test_instances_are_numbered_as_they_become_complete(scenario):
    first, second = scenario.announce(PAIR, 0, key=1), scenario.announce(PAIR, 0, key=2)
    assert not scenario.answers
    scenario.announce(PAIR, 1, key=2)
    scenario.announce(PAIR, 1, key=1)
    assert (scenario.answers[second].sequence, scenario.answers[first].sequence) == (0, 1)


def test_the_nth_use_of_a_key_meets_the_others_nth(scenario):
    ours = [scenario.announce(PAIR, 0, shape=[n]) for n in range(3)]
    theirs = [scenario.announce(PAIR, 1, shape=[n]) for n in range(3)]
    assert [scenario.answers[ticket].sequence for ticket in ours + theirs] == [0, 1, 2] * 2


def test_groups_of_the_same_processes_share_a_communicator(scenario):
    answers = [scenario.everyone(group) for group in (PAIR, group_of(3, [0, 0, 1]), TRIO)]
    assert [(a.communicator, a.sequence) for a in answers] == [(1, 0), (1, 1), (2, 0)]


@pytest.mark.parametrize(
    ("difference", "words"),
    [({"op": "max"}, "op=max"), ({"dtype": "int32"}, "dtype=int32"), ({"shape": [2, 2]}, "[2, 2]")],
)
def test_a_mismatch_lists_who_said_what_and_fails_one_instance(scenario, difference, words):
    tickets = [
        scenario.announce(TRIO, 1, **difference),
        *(scenario.announce(TRIO, r) for r in (0, 2)),
    ]
    for error in map(scenario.error, tickets):
        assert isinstance(error, errors.InvalidArgumentError)
        assert "t0/d0 and t2/d2 said all_reduce(op=sum, dtype=float32, shape=[4])" in error.message
        assert words in error.message.partition("t1/d1 said")[2]
    assert scenario.everyone(TRIO).communicator


def test_a_poisoned_input_fails_those_before_and_after(scenario):
    tickets = [scenario.announce(TRIO, 0), scenario.announce(TRIO, 1, error=POISON)]
    assert scenario.answers.keys() == set(tickets)
    following = scenario.announce(TRIO, 1)
    tickets.append(scenario.announce(TRIO, 2))
    assert all(scenario.answers[ticket].error == POISON for ticket in tickets)
    scenario.announce(TRIO, 0)
    scenario.announce(TRIO, 2)
    assert scenario.answers[following].communicator


def test_a_cancelled_instance_leaves_its_key_free(scenario):
    tickets = [scenario.announce(TRIO, 0), scenario.announce(TRIO, 1)]
    scenario.cancel(tickets[0])
    assert all(scenario.answers[ticket].error == CANCELLED for ticket in tickets)
    assert scenario.everyone(TRIO).communicator


def test_only_a_members_latest_precaution_is_kept(scenario):
    scenario.announce(PAIR, 0, key=0, error=CANCELLED)
    for key in range(1, 100):
        scenario.announce(PAIR, 0, key, error=POISON, precaution=True)
    assert scenario.answers[scenario.announce(PAIR, 1, key=99)].error == POISON
    assert scenario.answers[scenario.announce(PAIR, 1, key=0)].error == CANCELLED
    assert not scenario.agreement._instances


def test_with_private_keys_a_latecomer_hears_of_the_cancellation(scenario):
    group = group_of(3, [0, 1], private_keys=True)
    scenario.cancel(scenario.announce(group, 0))
    assert scenario.answers[scenario.announce(group, 1)].error == CANCELLED
    assert not scenario.agreement._instances


def test_a_forgotten_group_keeps_only_the_instances_that_wait(scenario):
    group = group_of(3, [0, 1], private_keys=True)
    scenario.announce(group, 0, key=1, error=POISON)
    waiting = scenario.announce(group, 0, key=2)
    scenario.apply(scenario.agreement.forget(group.id))
    scenario.announce(group, 1, key=2)
    assert not scenario.answers[waiting].HasField("error")
    assert not scenario.agreement._instances


def test_a_timeout_names_the_absent_and_breaks_only_that_group(scenario):
    waiter, bystander = scenario.announce(TRIO, 0), scenario.announce(TRIO, 1, key=5)
    scenario.announce(TRIO, 1)
    scenario.time_out(waiter)
    for ticket in (waiter, bystander, scenario.announce(TRIO, 2)):
        error = scenario.error(ticket)
        assert isinstance(error, errors.DeadlineExceededError)
        assert "Collective has timed out during execution" in error.message
        assert "waited 2 s for t2/d2, which is alive" in error.message
    assert scenario.everyone(PAIR).communicator


def test_a_retired_communicator_is_replaced(scenario):
    old = scenario.everyone(PAIR).communicator
    for _ in range(2):
        scenario.apply(
            scenario.agreement.retire(Retirement(communicator=old, error=CANCELLED), PAIR)
        )
    [notice] = scenario.notices
    assert [process.task for process in notice.processes] == ["t0", "t1"]
    new = scenario.everyone(PAIR)
    assert (new.communicator != old, new.sequence) == (True, 0)


def test_a_lost_task_fails_only_its_groups(scenario):
    doomed, spared = scenario.announce(TRIO, 0), scenario.announce(PAIR, 0)
    scenario.apply(scenario.agreement.task_lost("t2", 102, "it was killed"))
    assert scenario.error(doomed).task == "t2"
    assert spared not in scenario.answers


@pytest.mark.parametrize("seed", range(60))
def test_random_events_number_only_whole_instances_without_gaps(scenario, seed):
    rng = random.Random(seed)
    groups = [PAIR, TRIO, group_of(3, [0, 0, 1]), group_of(4, [0, 2], private_keys=True)]
    said = {}
    for _ in range(400):
        roll = rng.random()
        if roll < 0.9 or not said:
            group, key = rng.choice(groups), rng.randrange(2)
            rank, op = rng.randrange(len(group.members)), "max" if roll < 0.05 else "sum"
            error = POISON if rng.random() < 0.03 else None
            said[scenario.announce(group, rank, key, error, op=op)] = (group, rank, key, op, error)
        elif roll < 0.975:
            ticket = rng.choice(list(said))
            (scenario.cancel if roll < 0.97 else scenario.time_out)(ticket)
            assert ticket in scenario.answers
        else:
            scenario.apply(
                scenario.agreement.retire(Retirement(communicator=rng.randrange(1, 6)), PAIR)
            )

    instances = collections.defaultdict(list)
    for ticket, answer in scenario.answers.items():
        if not answer.HasField("error"):
            instances[answer.communicator, answer.sequence].append(said[ticket])
    assert instances
    for (communicator, sequence), members in instances.items():
        assert sequence == 0 or (communicator, sequence - 1) in instances
        group, _, key, op, _ = members[0]
        expected = [(group, rank, key, op, None) for rank in range(len(group.members))]
        assert sorted(members, key=lambda member: member[1]) == expected

    scenario.apply(scenario.agreement.task_lost("t0", 100, ""))
    assert scenario.answers.keys() == said.keys()
    assert not scenario.agreement._instances
