import math

import pytest

from opmesh_coordinator.contexts import (
    AnnounceContexts,
    ConfirmAttach,
    Contexts,
    EndNamespace,
    EndStream,
)
from opmesh_runtime.base.errors import FailedPreconditionError, NotFoundError, UnavailableError

ID = 0xAB


@pytest.fixture
def contexts():
    contexts = Contexts()
    assert contexts.attach(1, ID, 60, "") == [AnnounceContexts((ID,)), ConfirmAttach(1)]
    return contexts


def test_an_idle_client_keeps_its_context(contexts):
    assert contexts.deadline == math.inf
    assert contexts.tick(1e9) == []


def test_the_lease_runs_from_the_break(contexts):
    contexts.disconnect(1, now=100)
    assert contexts.deadline == 160
    assert contexts.tick(159) == []
    assert contexts.tick(160) == [AnnounceContexts((), (ID,)), EndNamespace("ab")]
    with pytest.raises(FailedPreconditionError):
        contexts.attach(2, ID, 60, "")


def test_a_client_that_returns_within_the_lease_keeps_its_context(contexts):
    contexts.disconnect(1, now=100)
    assert contexts.attach(2, ID, 60, "") == [ConfirmAttach(2)]
    assert contexts.tick(1e9) == []


def test_no_lease_ends_until_the_coordinator_has_recovered_from_a_stall(contexts):
    contexts.disconnect(1, now=100)
    contexts.stall(recovery_ends=212)
    assert (contexts.tick(200), contexts.deadline) == ([], 212)
    assert contexts.tick(212) == [AnnounceContexts((), (ID,)), EndNamespace("ab")]


def test_the_end_of_a_superseded_stream_starts_no_lease(contexts):
    assert contexts.attach(2, ID, 60, "") == [EndStream(1, superseded=True), ConfirmAttach(2)]
    contexts.disconnect(1, now=0)
    assert contexts.deadline == math.inf


def test_a_namespace_ends_with_its_last_context(contexts):
    contexts.attach(2, 2, 60, "shared")
    contexts.attach(3, 3, 60, "shared")
    assert contexts.detach(2) == [AnnounceContexts((ID, 3), (2,)), EndStream(2, superseded=False)]
    assert contexts.detach(3)[-1] == EndNamespace("shared")
    assert contexts.detach(3) == []


def test_workers_hear_of_the_end_of_a_context_from_before_a_restart():
    assert Contexts().detach(ID) == [AnnounceContexts((), (ID,))]


def test_a_summons_says_whether_to_try_again(contexts):
    assert contexts.stream_of(ID, recovering=False) == 1
    with pytest.raises(NotFoundError):
        contexts.stream_of(2, recovering=False)
    with pytest.raises(UnavailableError):
        contexts.stream_of(2, recovering=True)
    contexts.disconnect(1, now=0)
    with pytest.raises(UnavailableError):
        contexts.stream_of(ID, recovering=False)
