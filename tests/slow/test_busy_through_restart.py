"""A worker registers again with a restarted coordinator, whatever its functions are doing."""

import pytest
import torch

import opmesh as om
from tests.outages import frozen_whole, hold_the_gil, loss_of
from tests.stopping import worker_pid
from tests.support import W0, W1, eventually

pytestmark = pytest.mark.slow


def test_a_restarted_coordinator_waits_for_a_busy_worker_but_not_a_frozen_one(
    fresh, monkeypatch, tmp_path
):
    def hold():
        (tmp_path / "holding").touch()
        return hold_the_gil(20), worker_pid()

    monkeypatch.setenv("OPMESH_LIVENESS_TIMEOUT", "3")
    with om.local_cluster(workers=2) as cluster:
        kept, gone = om.to(torch.ones(1), W0), om.to(torch.ones(1), W1)
        om.async_wait()
        with om.device(W0):
            held = om.function(hold).submit()
        eventually((tmp_path / "holding").exists)
        with frozen_whole(cluster.pid(W1)):
            cluster.restart("coordinator")
            assert loss_of(gone.item) == W1
            assert om.check_alive(W0)
            seconds, pid = held.result()
        assert seconds >= 20
        assert (kept.item(), pid) == (1, cluster.pid(W0))
