"""Whom a strategy does without when its replicas cannot reach each other, and for how long."""

import pytest

from opmesh._training.protocol.replica_set import ReplicaSet, worst_connected


@pytest.mark.parametrize(
    ("cuts", "worst"),
    [([], None), (["ab"], "b"), (["ab", "ac"], "a"), (["ab", "bc", "cx"], "c"), (["xy"], None)],
)
def test_the_task_at_the_most_cuts_is_left_out_and_of_equals_not_the_leader(cuts, worst):
    assert worst_connected("abc", map(frozenset, cuts)) == worst


def test_a_device_that_stays_out_of_reach_is_tried_ever_more_rarely_until_it_has_joined():
    replicas = ReplicaSet()
    pauses = [replicas.exclude("a", 100, for_good=False) for _ in range(8)]
    assert pauses == [30, 60, 120, 240, 480, 960, 1800, 1800]
    assert [replicas.admits("a", now) for now in (100, 1899, 1900)] == [False, False, True]
    assert replicas.admits("b", 100)
    replicas.add("a", "replica", has_state=False)
    replicas.on_reconfigured()
    assert replicas.exclude("a", 2000, for_good=False) == 30


def test_a_device_that_cannot_load_the_objects_is_not_tried_again():
    replicas = ReplicaSet()
    replicas.exclude("a", 0, for_good=True)
    assert not replicas.admits("a", 1e12)
