"""A step that is stuck is named with its stack, and ends at the timeout or on Ctrl-C."""

import itertools
import signal
import threading
import time

import pytest

import opmesh as om
from opmesh.errors import CancelledError, DeadlineExceededError
from tests.client.training.oracle import (
    assert_in_step,
    assert_same_model,
    batches,
    network,
    step,
    train_here,
    with_sgd,
)
from tests.support import eventually, split_cpu

DATA = batches(6, 5)


def spin():
    for _ in itertools.count():
        time.sleep(0.001)


def sleep():
    time.sleep(3600)


def stuck(model, opt, batch, where, how, replicas):
    def reach(place):
        if place == where and om.replica_context().replica_id in replicas:
            how()

    reach("before")
    step(model, opt, batch)
    reach("after")


def prepare(strategy):
    handles = strategy.replicate(*with_sgd(network()))
    first, second = strategy.distribute(DATA)
    strategy.reduce(strategy.run(step, *handles, first))
    return handles, second


def check_it_goes_on(strategy, handles, batch):
    assert_same_model(om.fetch(handles[0]), train_here(step, with_sgd(network()), DATA[:1])[0][0])
    strategy.run(step, *handles, batch)
    assert_same_model(om.fetch(handles[0]), train_here(step, with_sgd(network()), DATA)[0][0])
    assert_in_step(strategy, handles[0])


@pytest.mark.parametrize(
    ("where", "how", "replicas"),
    [("before", spin, [1]), ("before", sleep, [0, 1, 2]), ("after", spin, [1])],
)
def test_a_run_ends_at_its_timeout(cluster, where, how, replicas):
    strategy = om.MirroredStrategy()
    handles, batch = prepare(strategy)
    strategy._controller._watchdog._timeout = 0.5  # The first step may take long to import.
    strategy.run(stuck, *handles, batch, where, how, replicas)
    named = (
        rf"(?s)stuck did not finish in 0\.5 s.*Replica 1, on /job:worker/task:1.*in {how.__name__}"
    )
    with pytest.raises(DeadlineExceededError, match=named):
        strategy.barrier()
    strategy._controller._watchdog._timeout = 600
    check_it_goes_on(strategy, handles, batch)


@pytest.mark.parametrize(
    "make",
    [
        lambda: om.OneDeviceStrategy("CPU:1", timeout=0.3),
        lambda: om.MirroredStrategy(timeout=0.3),
        lambda: om.XLAStrategy(
            om.xla.DeviceAssignment.build(om.xla.Topology(om.list_devices())), 2, timeout=0.3
        ),
    ],
)
def test_the_timeout_ends_a_wait_for_a_queue(fresh, make):
    split_cpu(2)
    strategy, never = make(), om.FIFOQueue(1)
    with pytest.raises(DeadlineExceededError, match=r"FIFOQueue\.dequeue"):
        strategy.reduce(strategy.run(lambda: never.dequeue()))


def test_a_stall_is_logged_unasked_and_ctrl_c_ends_it(cluster, caplog, monkeypatch):
    strategy = om.MirroredStrategy(timeout=None)
    handles, batch = prepare(strategy)
    monkeypatch.setattr("opmesh._training.controller.watchdog.STALL_SECONDS", 0.3)
    monkeypatch.setattr("opmesh._training.controller.watchdog._AFTER_CTRL_C", 0.1)
    result = strategy.run(stuck, *handles, batch, "before", spin, [2])
    strategy.run(step, *handles, batch)
    line = eventually(lambda: next((m for m in caplog.messages if "in spin" in m), None))
    assert "A run of stuck" in line and "Replica 2, on /job:worker/task:2" in line
    assert "Replica 0" not in line

    def press_ctrl_c():
        eventually(lambda: "unlocked" not in repr(strategy._controller._lock))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        strategy.barrier()
    check_it_goes_on(strategy, handles, batch)
    with pytest.raises(CancelledError, match="Ctrl-C"):
        strategy.reduce(result)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": -1}, {"exact": "no"}])
def test_bad_options_are_refused(fresh, options):
    with pytest.raises((ValueError, TypeError), match=r"timeout|exact"):
        om.MirroredStrategy(**options)
