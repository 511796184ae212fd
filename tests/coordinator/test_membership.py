import dataclasses
import itertools

import pytest

from opmesh_coordinator import membership
from opmesh_coordinator.membership import (
    AssignTask,
    Head,
    Membership,
    RegisteringWorker,
    ServerDefUpdate,
    Supersede,
)
from opmesh_runtime.base.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.membership.view import Exits
from tests.coordinator.harness import task


def registering(incarnation, **fields):
    process = fields.pop("process", incarnation)
    return RegisteringWorker(
        "worker", process, incarnation, fields.pop("address", f"w:{process}"), **fields
    )


def admitted(members, stream, name):
    return AssignTask(stream, members.tasks[name])


def update(members, holders, **fields):
    """Gives task i to the process `holders[i]`."""
    addresses = {task(index): f"w:{process}" for index, process in holders.items()}
    found = {f"w:{process}": process for process in holders.values()}
    return members.update(ServerDefUpdate(addresses, **fields), found, random_id)


def with_workers(count):
    """Worker i has stream i and process and incarnation 100 + i."""
    members = Membership(Head(), [], recovery_ends=0)
    members.tick(0)
    for i in range(count):
        members.register(i, registering(100 + i))
    return members


def restarted(members):
    return Membership(members.head, members.tasks.values(), recovery_ends=10)


def test_a_registration_is_stored_before_it_is_acknowledged():
    members = with_workers(0)
    commit, admit = members.register(7, registering(1, devices=(("CPU", 1), ("GPU", 1))))
    assert (commit.head.version, admit) == (1, admitted(members, 7, task(0)))
    assert commit.tasks[0].devices == (f"{task(0)}/device:CPU:0", f"{task(0)}/device:GPU:0")


def test_a_worker_that_said_that_it_leaves_is_gone_once_it_hangs_up_even_after_a_stall():
    members = with_workers(2)
    members.leave(100)
    members.leave(999)
    assert members.tasks[task(0)].alive
    members.stall(10)
    _, lose = members.disconnect(0)
    assert lose.task.reason == "it was told to stop"
    assert members.disconnect(1) == []


def test_a_lost_task_stays_in_the_server_def_and_its_index_is_free():
    members = with_workers(3)
    commit, lose = members.disconnect(1)
    assert (commit.head.version, lose.task.name, lose.task.alive) == (3, task(1), False)
    assert members.register(9, registering(1))[-1] == admitted(members, 9, task(1))
    assert members.head.version == 4


def test_a_restart_at_the_same_address_leaves_the_version_alone():
    members = with_workers(1)
    members.disconnect(0)
    members.register(9, registering(1, address="w:100"))
    assert members.head.version == 1


def test_no_two_tasks_share_an_address():
    members = with_workers(1)
    with pytest.raises(AlreadyExistsError, match="address"):
        members.register(9, registering(1, address="w:100"))
    members.disconnect(0)
    assert members.register(9, registering(1, address="w:100", index=5))[0].removed == (task(0),)


def test_a_second_stream_takes_over_and_the_end_of_the_first_means_nothing():
    members = with_workers(1)
    assert members.register(9, registering(100)) == [Supersede(0), admitted(members, 9, task(0))]
    assert members.disconnect(0) == []


def test_a_lost_incarnation_is_fenced_even_after_a_restart():
    members = with_workers(2)
    members.disconnect(0)
    members.disconnect(1)
    members.register(9, registering(1))
    for coordinator, index in itertools.product([members, restarted(members)], [0, 1]):
        with pytest.raises(AbortedError):
            coordinator.register(10, registering(100 + index, last_index=index, resume=True))


def test_workers_have_until_the_end_of_recovery_to_come_back():
    members = restarted(with_workers(2))
    assert members.register(0, registering(100, last_index=0, resume=True)) == [
        admitted(members, 0, task(0))
    ]
    assert members.tick(9.9) == []
    _, lose = members.tick(10)
    assert (lose.task.name, members.head.version, members.recovering) == (task(1), 2, False)


def test_exits_are_announced_once_and_end_with_their_worker():
    members = with_workers(2)
    worker, version = members.tasks[task(0)], members.head.version

    def report(*exits, incarnation=worker.incarnation):
        actions = members.report_exits(task(0), incarnation, exits)
        return [(lost.incarnation, why) for action in actions for lost, why in action.ended]

    first, second, third = (worker.of_context(7, number).incarnation for number in range(3))
    assert report(Exits(7, 1, "a")) == [(first, "a")]
    assert report(Exits(7, 1, "a")) == report(Exits(7, 9, "x"), incarnation=1) == []
    assert report(Exits(7, 3, "b")) == [(second, "b"), (third, "b")]
    assert (members.tasks[task(0)].alive, members.head.version) == (True, version)
    commit, _ = members.disconnect(members._streams[worker.process])
    assert commit.tasks[0].exits == ()


def test_the_picture_is_incomplete_only_if_there_was_an_earlier_coordinator():
    members = Membership(Head(), [], recovery_ends=10)
    members.register(0, registering(100))
    assert not members.incomplete

    with_state = restarted(members)
    assert with_state.incomplete
    with_state.register(0, registering(100, last_index=0, resume=True))
    assert not with_state.incomplete

    without = Membership(Head(), [], recovery_ends=10)
    without.register(0, registering(100, last_index=0, resume=True))
    assert without.incomplete
    without.tick(10)
    assert not without.incomplete


def test_after_a_stall_workers_whose_streams_broke_have_time_to_come_back():
    members = with_workers(2)
    members.stall(recovery_ends=10)
    assert members.disconnect(0) == members.disconnect(1) == members.tick(9.9) == []
    assert members.register(9, registering(100, last_index=0, resume=True)) == [
        admitted(members, 9, task(0))
    ]
    with pytest.raises(AbortedError):
        members.register(10, registering(1, last_index=5, resume=True))
    _, lose = members.tick(10)
    assert lose.task.name == task(1)
    assert members.disconnect(9)[-1].task.name == task(0)


def test_a_newcomer_waits_to_learn_whether_a_tasks_holder_lives():
    members = restarted(with_workers(1))
    with pytest.raises(UnavailableError):
        members.register(9, registering(1))
    members.tick(10)
    assert members.register(9, registering(1))[-1] == admitted(members, 9, task(0))


def test_a_newcomer_at_the_holders_own_address_need_not_wait():
    members = restarted(with_workers(2))
    _, lose, admit = members.register(9, registering(1, address="w:101"))
    assert (lose.task.incarnation, admit) == (101, admitted(members, 9, task(1)))


def test_a_coordinator_with_no_state_takes_workers_back_only_while_it_recovers():
    members = Membership(Head(), [], recovery_ends=10)
    assert members.register(0, registering(1, last_index=4, resume=True))[-1] == admitted(
        members, 0, task(4)
    )
    members.tick(10)
    with pytest.raises(AbortedError):
        members.register(1, registering(2, last_index=5, resume=True))


def test_an_unchanged_server_def_raises_the_version_and_touches_no_task():
    members = with_workers(2)
    members.disconnect(1)
    [commit] = update(members, {0: 100, 1: 101}, if_version=2)
    assert (commit.head.version, commit.tasks, commit.removed) == (3, (), ())
    with pytest.raises(AbortedError, match=r"has version 3, but .* version 2"):
        update(members, {}, if_version=2)


def test_two_tasks_swap_their_workers_and_both_start_afresh():
    members = with_workers(2)
    _, *lost, first, second = update(members, {0: 101, 1: 100})
    assert [lose.task.incarnation for lose in lost] == [100, 101]
    assert (first, second) == (admitted(members, 1, task(0)), admitted(members, 0, task(1)))
    assert not {first.task.incarnation, second.task.incarnation} & {100, 101}


def test_another_name_for_a_tasks_address_keeps_its_incarnation():
    members = with_workers(1)
    [commit] = members.update(ServerDefUpdate({task(0): "alias:1"}), {"alias:1": 100}, random_id)
    assert [(t.address, t.incarnation) for t in commit.tasks] == [("alias:1", 100)]
    members.disconnect(0)
    members.register(9, registering(1, address="w:100"))
    assert (members.head.version, members.tasks[task(0)].address) == (2, "alias:1")


def test_an_update_takes_only_connected_workers_and_each_of_them_once():
    members = with_workers(2)
    with pytest.raises(InvalidArgumentError, match=r"alias:1.*same worker as w:100"):
        members.update(
            ServerDefUpdate({task(0): "w:100", task(1): "alias:1"}), {"alias:1": 100}, random_id
        )
    with pytest.raises(FailedPreconditionError, match=r"w:7.*not registered"):
        update(members, {0: 7})
    with pytest.raises(UnavailableError, match=r"w:101.*not connected"):
        update(restarted(members), {0: 101})


def test_workers_that_never_heard_of_an_update_learn_of_it_from_the_next_coordinator():
    members = with_workers(2)
    update(members, {5: 101})
    members = restarted(members)
    assert members.register(0, registering(100, last_index=0, resume=True)) == [AssignTask(0, None)]
    [admit] = members.register(1, registering(101, last_index=1, resume=True))
    assert (admit.task.name, members.spare_addresses()) == (task(5), ["w:100"])


def test_a_task_that_was_left_out_while_lost_returns_as_a_spare():
    members = with_workers(1)
    members.disconnect(0)
    update(members, {})
    assert members.register(9, registering(100, last_index=0, resume=True)) == [AssignTask(9, None)]


def test_few_absent_spares_are_remembered_and_the_others_say_what_they_are(monkeypatch):
    monkeypatch.setattr(membership, "ABSENT_SPARES", 2)
    members = with_workers(5)
    for stream in range(1, 5):
        members.disconnect(stream)
    update(members, {})
    assert members.head.spares == (100, 103, 104)
    assert members.register(9, registering(1, process=101, spare=True)) == [AssignTask(9, None)]


def test_an_old_backup_does_not_bring_back_an_incarnation_that_was_given_up():
    members = restarted(with_workers(1))
    later = registering(2, process=100, last_index=0, retired=frozenset([100]))
    with pytest.raises(AbortedError):
        members.register(9, dataclasses.replace(later, resume=True))
    _, lose, admit = members.register(9, later)
    assert (lose.task.incarnation, admit.task.incarnation) == (100, 2)
