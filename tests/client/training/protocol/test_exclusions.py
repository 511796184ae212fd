"""Whom a strategy does without when its replicas cannot reach each other, and for how long."""

import pytest

import opmesh as om
from opmesh._training.controller.squad import Squad
from opmesh._training.protocol.exclusions import Exclusions, worst_connected
from opmesh._training.replica import service
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.collective_errors import cut_off
from opmesh_runtime.membership.view import TOLD_TO_STOP, lost_error
from tests.support import W0, W1, full


@pytest.mark.parametrize(
    ("cuts", "worst"),
    [([], None), (["ab"], "b"), (["ab", "ac"], "a"), (["ab", "bc", "cx"], "c"), (["xy"], None)],
)
def test_the_task_at_the_most_cuts_is_left_out_and_of_equals_not_the_leader(cuts, worst):
    assert worst_connected("abc", map(frozenset, cuts)) == worst


def test_a_device_that_stays_out_of_reach_is_tried_ever_more_rarely_until_it_has_joined():
    exclusions = Exclusions()
    pauses = [exclusions.exclude("a", 100, for_good=False) for _ in range(8)]
    assert pauses == [30, 60, 120, 240, 480, 960, 1800, 1800]
    assert [exclusions.admits("a", now) for now in (100, 1899, 1900)] == [False, False, True]
    assert exclusions.admits("b", 100)
    exclusions.forgive(["a", "b"])
    assert exclusions.exclude("a", 2000, for_good=False) == 30


def test_a_device_that_cannot_load_the_objects_is_not_tried_again():
    exclusions = Exclusions()
    exclusions.exclude("a", 0, for_good=True)
    assert not exclusions.admits("a", 1e12)


def test_of_two_that_cannot_reach_each_other_the_one_that_stays_is_kept(
    cluster, fresh, monkeypatch
):
    ask = Squad.ask

    def across_a_cut(squad, entry, devices, each, number=None):
        if entry is service.reconfigure and len(devices) == 2:
            return [error_codec.to_proto(cut_off("It", *ends)) for ends in ((W0, W1), (W1, W0))]
        return ask(squad, entry, devices, each, number)

    strategy = om.MirroredStrategy([W0, W1])
    state = strategy.replicate([1])
    monkeypatch.setattr(Squad, "ask", across_a_cut)
    leaver = strategy._controller.replicas()[0].peer
    leaver.link.drain.announced.fail(lost_error(W0, TOLD_TO_STOP))
    assert strategy.run(list, state).values == [[1]]
    assert strategy.devices == [full(W1)]
