"""The simulation of large clusters, at sizes that are quick. It counts, and times nothing."""

import pytest

from benchmarks.scale.replicas import COLLECTIVES
from benchmarks.scale.simulation import simulate
from opmesh_runtime.collectives.protocol.topology import FAN_OUT

pytestmark = pytest.mark.slow


def test_no_process_bears_more_than_its_size_times_a_constant(fresh):
    small, large = simulate(12, idle_seconds=0.01), simulate(96, idle_seconds=0.01)
    assert small.step["client"].messages == large.step["client"].messages == 3
    # On each edge of the tree, a message goes each way for the run and for each collective. Now and
    # then the coordinator's roll call adds a few.
    edge = 2 * (1 + COLLECTIVES)
    assert 0 <= large.step["rank 0"].messages - (3 + edge * FAN_OUT) < 8
    assert large.step["other"].messages < 8 + edge * (FAN_OUT + 1)
    assert large.step["client"].bytes < 12 * small.step["client"].bytes
    for who in ("client", "rank 0", "coordinator"):
        assert large.recovery[who].bytes < 12 * small.recovery[who].bytes, who
