"""When a call counts as a stall."""

from opmesh._training.controller.watchdog import StallPolicy


def test_a_stall_is_reported_within_thirty_seconds_or_ten_usual_durations():
    policy = StallPolicy()
    assert policy.threshold("new") == 20
    for seconds in (0.1, 0.2, 0.1):
        policy.finished("quick", seconds)
    for seconds in (60, 50, 61):
        policy.finished("slow", seconds)
    assert policy.threshold("quick") == 20
    assert 5 * 60 < policy.threshold("slow") < 10 * 60


def test_a_first_call_that_compiles_is_soon_forgotten():
    policy = StallPolicy()
    policy.finished("step", 300)
    policy.finished("step", 1)
    assert policy.threshold("step") == 20
