"""The pacing of retry loops, on a fake clock."""

import types

import pytest

from opmesh_runtime.base import retry
from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.promise import CancelToken, Promise, current_token
from opmesh_runtime.base.retry import Backoff


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were made. Each returns at once, and moves the clock on."""
    made = []
    monkeypatch.setattr(retry, "time", types.SimpleNamespace(monotonic=lambda: sum(made)))
    monkeypatch.setattr(Promise, "wait", lambda self, seconds: made.append(seconds) or self.done)
    return made


def test_pauses_double_up_to_the_longest_and_the_last_attempt_is_at_the_timeout(pauses):
    assert [sum(pauses) for _ in Backoff(1, 4, timeout=13)] == [0, 1, 3, 7, 11, 13]


def test_one_attempt_is_made_with_no_time_left(pauses):
    assert len(list(Backoff(1, timeout=-1))) == 1
    assert pauses == []


def test_a_reset_starts_the_pauses_and_the_timeout_again(pauses):
    backoff = Backoff(1, 8, timeout=3)
    list(backoff)
    backoff.reset(7)
    list(backoff)
    assert pauses == [1, 2, 1, 2, 4]


def test_the_loop_ends_when_its_promise_settles():
    stop = Promise()
    assert [stop.resolve(None) for _ in Backoff(3600, stop=stop)] == [True]


def test_cancellation_ends_a_pause():
    token = CancelToken()
    scope = current_token.set(token)
    try:
        with pytest.raises(CancelledError, match="enough"):
            for _ in Backoff(3600):
                token.cancel(CancelledError("enough"))
    finally:
        current_token.reset(scope)
