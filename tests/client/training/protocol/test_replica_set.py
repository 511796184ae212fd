"""Whom a strategy does without when its replicas cannot reach each other, and for how long."""

import collections

import pytest

from opmesh._training.protocol.replica_set import ReplicaSet, worst_connected

Device = collections.namedtuple("Device", "name incarnation")
A, B = Device("a", 1), Device("b", 1)


@pytest.mark.parametrize(
    ("cuts", "worst"),
    [([], None), (["ab"], "b"), (["ab", "ac"], "a"), (["ab", "bc", "cx"], "c"), (["xy"], None)],
)
def test_the_task_at_the_most_cuts_is_left_out_and_of_equals_not_the_leader(cuts, worst):
    assert worst_connected("abc", map(frozenset, cuts)) == worst


def test_a_device_that_stays_out_of_reach_is_tried_ever_more_rarely_until_it_has_joined():
    replicas = ReplicaSet()
    pauses = [replicas.exclude(A, 100, for_good=False) for _ in range(8)]
    assert pauses == [30, 60, 120, 240, 480, 960, 1800, 1800]
    assert [replicas.admits(A, now) for now in (100, 1899, 1900)] == [False, False, True]
    assert replicas.admits(B, 100)
    replicas.add(A, "replica", has_state=False)
    replicas.on_reconfigured()
    assert replicas.exclude(A, 2000, for_good=False) == 30


def test_a_device_that_cannot_load_the_objects_is_not_tried_again():
    replicas = ReplicaSet()
    replicas.exclude(A, 0, for_good=True)
    assert not replicas.admits(A, 1e12)


def test_the_successors_of_joiners_that_keep_crashing_are_tried_ever_more_rarely():
    replicas = ReplicaSet()
    assert [replicas.shun(Device("a", number), 100) for number in range(4)] == [0, 30, 60, 120]
    fresh = Device("a", 9)
    assert [replicas.admits(each, 219) for each in (fresh, B)] == [False, True]
    assert replicas.admits(fresh, 220)
    replicas.add(fresh, "replica", has_state=False)
    replicas.on_reconfigured()
    assert replicas.shun(fresh, 300) == 0
