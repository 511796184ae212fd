"""A body has its caller's modes and settings, and nothing else does."""

import logging
import os
import time
import warnings

import pytest
import torch

import opmesh as om
from opmesh._session import amp
from tests import modes
from tests.support import W0, eventually

pytestmark = pytest.mark.filterwarnings("ignore:Please use the new API settings")


def test_each_call_has_those_of_its_moment(cluster):
    function, calls = om.function(modes.seen), []
    for scope in modes.SCOPES:
        with scope():
            expected = modes.seen()
            with om.device(W0):
                calls.append((function.submit(), expected))
    assert len({str(expected) for _, expected in calls}) == len(calls) - 1
    for future, expected in calls:
        assert future.result() == expected


def test_what_a_body_sets_ends_with_it(cluster):
    om.remote_call(torch.set_default_dtype, torch.float64, target=W0)
    assert om.remote_call(modes.seen, target=W0) == modes.seen()


def test_a_local_body_leaves_the_programs_settings_alone(fresh):
    queue = om.FIFOQueue(1)
    with modes.float64():
        future = om.function(queue.dequeue).submit()
    assert torch.get_default_dtype() is torch.float32
    with modes.setting(torch.set_default_dtype, torch.bfloat16, torch.float32):
        queue.enqueue(1)
        future.result()
        assert torch.get_default_dtype() is torch.bfloat16


def test_a_waiting_body_lets_calls_and_ops_with_other_settings_pass(cluster):
    with om.device(W0):
        started, go = om.FIFOQueue(1), om.FIFOQueue(1)

        def waits():
            started.enqueue(0), go.dequeue()
            return torch.get_default_dtype()

        with modes.float64(), om.executor_scope(om.Executor()):
            future = om.function(waits).submit()
        started.dequeue()
        assert om.fetch(torch.arange(2) / 2).dtype is torch.float32
        assert om.function(torch.get_default_dtype)() is torch.float32
        go.enqueue(0)
    assert future.result() is torch.float64


def test_a_busy_body_and_its_neighbours_each_keep_their_own(cluster, tmp_path):
    def busy():
        (tmp_path / "started").touch()
        seen = {torch.get_default_dtype()}
        while not os.path.exists(tmp_path / "go"):
            time.sleep(0.01)
            seen.add(torch.get_default_dtype())
        return seen

    with om.device(W0):
        with modes.float64(), om.executor_scope(om.Executor()):
            future = om.function(busy).submit()
        eventually((tmp_path / "started").exists)
        with om.executor_scope(om.Executor()):
            other = om.function(torch.get_default_dtype).submit()
        halves = torch.ones(2) + torch.arange(2) / 2
        with pytest.raises(om.errors.DeadlineExceededError):
            om.remote_call(int, target=W0, timeout=0.2)
    (tmp_path / "go").touch()
    assert (future.result(), other.result()) == ({torch.float64}, torch.float32)
    assert om.fetch(halves).dtype is torch.float32


def test_a_loggers_lines_show_at_the_callers_level(cluster, capsys):
    log = logging.getLogger("own")
    with modes.setting(log.setLevel, logging.INFO, logging.NOTSET):
        om.remote_call(log.info, "shown", target=W0)
    om.remote_call(log.info, "hidden", target=W0)
    assert capsys.readouterr().err == "[/job:worker/task:0] shown\n"


def scalers():
    with warnings.catch_warnings(action="ignore"):
        return torch.amp.GradScaler(init_scale=8), torch.amp.GradScaler(enabled=False)


def test_a_scaler_from_a_process_with_no_gpu_is_enabled_on_a_gpu(fresh, monkeypatch):
    scales = om.function(lambda given: [scaler.get_scale() for scaler in given])
    assert scales(scalers()) == [scaler.get_scale() for scaler in scalers()]
    monkeypatch.setattr(amp, "_is_for_a_gpu", lambda: True)
    assert scales(scalers()) == [8, 1]


@pytest.mark.skipif(scalers()[0].is_enabled(), reason="a scaler does not disable itself here")
def test_a_scaler_that_was_made_unseen_is_refused_on_a_gpu(fresh, monkeypatch):
    monkeypatch.setattr(amp, "_is_for_a_gpu", lambda: True)
    monkeypatch.setattr(torch.amp.GradScaler, "__init__", torch.amp.GradScaler.__init__.__wrapped__)
    with pytest.raises(om.errors.FailedPreconditionError, match="make the scaler after"):
        om.function(repr)(scalers()[0])
