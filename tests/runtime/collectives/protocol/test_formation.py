import random

import pytest

from opmesh_protos.v1.collective_pb2 import CollectiveSpec, Group, GroupMember, Withdrawal
from opmesh_protos.v1.common_pb2 import Endpoint
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import error_codec, errors
from opmesh_runtime.collectives.protocol.formation import Formation

CANCELLED = error_codec.to_proto(errors.CancelledError("cancelled"))


def task_name(task):
    return f"/job:worker/replica:0/task:{task}"


def device_name(task, index=0):
    return f"{task_name(task)}/device:CPU:{index}"


def join(ticket, task, size=2, *, index=0, incarnation=None, namespace="n", context=1, **spec):
    endpoint = Endpoint(task=task_name(task), incarnation=incarnation or 100 + task)
    return JoinRequest(
        namespace=namespace,
        context=context,
        ticket=ticket,
        spec=CollectiveSpec(group_size=size, **spec),
        member=GroupMember(device=device_name(task, index), endpoint=endpoint),
    )


def time_out(ticket):
    return Withdrawal(ticket=ticket, waited={"seconds": 1, "nanos": 500_000_000})


def only(answers):
    [(_, outcome)] = answers
    return outcome


@pytest.fixture
def formation():
    return Formation(first_id=1)


def test_ranks_follow_device_order_numerically(formation):
    for ticket, (task, index) in enumerate([(10, 0), (2, 10), (2, 9), (1, 0)]):
        answers = formation.join(join(ticket, task, size=4, index=index))
    assert sorted(ticket for ticket, _ in answers) == [0, 1, 2, 3]
    assert [member.device for member in answers[0].outcome.members] == [
        device_name(1),
        device_name(2, 9),
        device_name(2, 10),
        device_name(10),
    ]


def test_a_device_that_joins_twice_holds_one_place(formation):
    assert formation.join(join(1, 0)) == formation.join(join(2, 0)) == []
    assert len(formation.join(join(3, 1))) == 3
    assert isinstance(only(formation.join(join(4, 0))), Group)


def test_members_that_differ_on_the_size_all_fail_whenever_they_come(formation):
    formation.join(join(1, 0, size=2))
    answers = formation.join(join(2, 1, size=3)) + formation.join(join(3, 2, size=3))
    assert [ticket for ticket, _ in answers] == [1, 2, 3]
    for _, error in answers:
        assert isinstance(error, errors.InternalError)
        assert "but that group has size" in error.message


def test_a_formed_group_refuses_others_and_goes_on(formation):
    formation.join(join(1, 0))
    formation.join(join(2, 1))
    assert "already full" in only(formation.join(join(3, 2))).message
    assert "but that group has size 2" in only(formation.join(join(4, 0, size=3))).message
    assert only(formation.join(join(5, 0, incarnation=7))).task == "/job:worker/task:0"
    assert isinstance(only(formation.join(join(6, 0))), Group)


def test_namespaces_and_private_keys_keep_groups_apart(formation):
    assert formation.join(join(1, 0)) == []
    assert formation.join(join(2, 1, namespace="other")) == []
    assert formation.join(join(3, 1, private_keys=True)) == []
    assert formation.join(join(4, 0, private_keys=True, context=2)) == []
    assert [ticket for ticket, _ in formation.join(join(5, 1, context=2))] == [1, 5]


def test_a_timeout_says_who_came_and_breaks_the_group(formation):
    formation.join(join(1, 0))
    error = only(formation.withdraw(time_out(1)))
    assert isinstance(error, errors.DeadlineExceededError)
    for words in ("waiting for other workers", "1.5 s", device_name(0)):
        assert words in error.message
    assert only(formation.join(join(2, 1))) is error


def test_cancelling_fails_only_that_instance_and_frees_the_place(formation):
    formation.join(join(1, 0, size=4, instance_key=1))
    formation.join(join(2, 1, size=4, instance_key=1))
    formation.join(join(3, 2, size=4, instance_key=2))
    answers = formation.withdraw(Withdrawal(ticket=1, error=CANCELLED))
    assert [ticket for ticket, _ in answers] == [1, 2]
    assert formation.join(join(4, 5, size=4)) == formation.join(join(5, 6, size=4)) == []
    assert len(formation.join(join(6, 7, size=4))) == 4


def test_a_withdrawal_may_overtake_its_join(formation):
    assert formation.withdraw(Withdrawal(ticket=1, error=CANCELLED)) == []
    assert isinstance(only(formation.join(join(1, 0))), errors.CancelledError)
    assert formation.group_count == 0


@pytest.mark.parametrize("private", [False, True])
def test_after_a_loss_only_a_private_group_forms_again(formation, private):
    formation.join(join(1, 0, private_keys=private))
    first = formation.join(join(2, 1, private_keys=private))[0].outcome
    formation.task_lost(task_name(1), 101)
    formation.join(join(3, 0, private_keys=private))
    outcome = formation.join(join(4, 1, incarnation=7, private_keys=private))[0].outcome
    if private:
        assert outcome.id != first.id
    else:
        assert outcome.task == "/job:worker/task:1"


@pytest.mark.parametrize(("size", "told"), [(16, False), (17, True)])
def test_a_loss_waits_for_latecomers_to_a_large_private_groups_instance(formation, size, told):
    formation.join(join(1, 0, size, private_keys=True))
    error = only(formation.task_lost(task_name(0), 100))
    assert formation.group_count == 0
    assert formation.join(join(2, 1, size, private_keys=True)) == [(2, error)] * told
    for ticket, other in enumerate([{"instance_key": 1}, {"group_key": 1}, {"context": 2}], 3):
        assert formation.join(join(ticket, 1, size, private_keys=True, **other)) == []
    assert formation.join(join(6, 1, size)) == []


def test_a_later_era_forms_anew_and_an_earlier_one_stays_broken(formation):
    formation.join(join(1, 0))
    error = only(formation.withdraw(time_out(1)))
    assert formation.join(join(2, 0, size=3, era=1)) == []
    assert only(formation.join(join(3, 1))) is error
    assert formation.join(join(4, 1, size=3, era=1)) == []
    assert len(formation.join(join(5, 2, size=3, era=1))) == 3


@pytest.mark.parametrize("aborted", [False, True])
def test_a_forming_group_takes_in_a_later_era_unless_it_was_aborted(formation, aborted):
    formation.join(join(1, 0))
    later = join(2, 1, era=1)
    later.aborted_below = int(aborted)
    assert len(formation.join(later)) == (0 if aborted else 2)


def test_clients_of_one_namespace_meet_however_often_each_has_reset(formation):
    formation.join(join(1, 0))
    formation.join(join(2, 1, context=2))
    assert formation.join(join(3, 0, era=5)) == []
    assert len(formation.join(join(4, 1, context=2, era=1))) == 2


def test_a_group_that_had_formed_is_restored_for_those_who_wait(formation):
    formation.join(join(1, 0))
    group = formation.join(join(2, 1))[0].outcome
    restarted, reminder = Formation(first_id=50), join(3, 0)
    reminder.formed.CopyFrom(group)
    assert restarted.join(join(2, 1)) == []
    assert restarted.join(reminder) == [(2, group), (3, group)]
    assert "already full" in only(restarted.join(join(4, 2))).message


@pytest.mark.parametrize("seed", range(60))
def test_random_events_answer_each_join_once_and_leave_nothing(formation, seed):
    rng = random.Random(seed)
    waiting, groups = {}, {}
    incarnations = {task: 100 + task for task in range(4)}

    def check(answers):
        for ticket, outcome in answers:
            request = waiting.pop(ticket)
            if isinstance(outcome, Group):
                assert groups.setdefault(outcome.id, outcome) == outcome
                assert request.member in outcome.members
                assert len(outcome.members) == request.spec.group_size
                assert outcome.key == request.spec.group_key
                lost = {member.endpoint.incarnation for member in outcome.members}
                assert not lost - set(incarnations.values())
        assert formation.waiting_count == len(waiting)

    for ticket in range(1, 300):
        task, roll = rng.randrange(4), rng.random()
        if roll < 0.8:
            key = rng.randrange(6)
            waiting[ticket] = join(
                ticket,
                task,
                size=2 + key % 2 if rng.random() < 0.97 else 4,
                incarnation=incarnations[task],
                namespace=rng.choice("ab"),
                group_key=key,
                instance_key=rng.randrange(2),
                private_keys=rng.random() < 0.3,
                context=rng.choice([1, 1, 1, 2]),
                era=max(0, ticket // 40 - rng.randrange(2)),
            )
            waiting[ticket].aborted_below = ticket // 100
            check(formation.join(waiting[ticket]))
        elif roll < 0.94:
            chosen = rng.choice([*waiting, rng.randrange(ticket)])
            if roll < 0.9:
                check(formation.withdraw(Withdrawal(ticket=chosen, error=CANCELLED)))
            else:
                check(formation.withdraw(time_out(chosen)))
            assert chosen not in waiting
        elif roll < 0.97:
            check(formation.task_lost(task_name(task), incarnations[task]))
            assert all(join.member.endpoint.task != task_name(task) for join in waiting.values())
            incarnations[task] = 1000 + ticket
        else:
            check(formation.namespace_ended(rng.choice("ab")))

    check(formation.namespace_ended("a") + formation.namespace_ended("b"))
    assert groups
    assert not waiting
    assert formation.group_count == 0
