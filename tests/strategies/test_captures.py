"""A step sees what the program has at its call."""

import pytest

from tests import captures, modes
from tests.strategies.test_steps_per_run import on_cpus


@pytest.mark.parametrize("steps_per_run", [1, 4])
def test_queued_runs_each_see_their_own_values(cluster, steps_per_run):
    strategy = on_cpus(steps_per_run)
    for make in captures.CHANGES:
        read, change = make()

        def step(read=read, change=change):
            return read(), change(9)

        runs = []
        for value in (2, 3):
            runs += [(strategy.run(step), read()) for _ in range(2)]
            change(value)
        for run, expected in runs:
            assert [seen for seen, _ in run.values] == [expected] * 2, make.__name__


@pytest.mark.filterwarnings("ignore:Please use the new API settings")
@pytest.mark.parametrize("steps_per_run", [1, 4])
def test_queued_runs_each_have_their_own_modes(cluster, steps_per_run):
    strategy, runs = on_cpus(steps_per_run), []
    for scope in modes.SCOPES:
        with scope():
            runs.append((strategy.run(modes.seen), modes.seen()))
    for run, expected in runs:
        assert list(run.values) == [expected] * 2
