"""The clock of timeouts, on a fake real time."""

import random
import types

import pytest

from opmesh_runtime.base import clock


@pytest.mark.parametrize("seed", range(5))
def test_it_counts_exactly_the_seconds_in_which_no_pause_was_in_force(seed, monkeypatch):
    draws, real, expected, newest = random.Random(seed), 100, 100, {}
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(monotonic=lambda: real))
    tested = clock._PausableClock()
    for second in range(300):
        if draws.random() < 0.3:
            client, seconds = draws.randrange(3), draws.choice([0, 0, 2, 9])
            serial = max(1, second - draws.randrange(20))  # News may be overtaken.
            is_news = serial > newest.get(client, (0, 0))[0]
            assert tested.pause(client, serial, seconds) == is_news
            if is_news:
                newest[client] = serial, real + seconds
        in_force = {(c, serial, end - real) for c, (serial, end) in newest.items() if end > real}
        assert set(tested.pauses()) == in_force
        real, expected = real + 1, expected + (not in_force)
        assert tested.now() == expected
