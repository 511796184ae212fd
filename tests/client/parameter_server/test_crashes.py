"""Scheduled functions that end their process, beside others that do not."""

import ctypes
import os
import time

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from tests.support import W0, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_worker():
    processes = ProcessLauncher(workers=1, devices="cpu:2")
    yield processes
    processes.close()


@pytest.fixture
def queue(one_worker, fresh):
    om.connect(one_worker.address, token=one_worker.token)
    return om.Scheduler()


def note(path):
    """Counts an attempt, and returns how many there have been."""
    with path.open("a") as file:
        file.write(".")
    return attempts(path)


def attempts(path):
    return path.stat().st_size if path.exists() else 0


def wait_for(path, count):
    while attempts(path) < count:
        time.sleep(0.01)


def test_a_poisonous_call_fails_with_its_signal_and_its_neighbour_is_not_blamed(queue, tmp_path):
    def innocent():
        if note(tmp_path / "innocent") == 1:
            wait_for(tmp_path / "never", 1)
        return "done"

    def poisonous():
        wait_for(tmp_path / "innocent", 1)
        if note(tmp_path / "poisonous") == 3:
            os.write(2, b"last words\n")
        ctypes.string_at(0)

    bystander, poison = queue.schedule(innocent), queue.schedule(poisonous)
    with pytest.raises(om.errors.UnavailableError, match="poisonous was in flight at 3") as caught:
        queue.join()
    assert "SIGSEGV" in str(caught.value) and "last words" in str(caught.value)
    assert poison.done() and attempts(tmp_path / "poisonous") == 3
    assert bystander.result() == "done" and attempts(tmp_path / "innocent") == 2
    assert queue.schedule(abs, -1).result() == 1


def test_a_resource_that_crashes_is_not_made_for_ever(queue):
    resource = queue.per_worker(lambda context: os._exit(3))
    with pytest.raises(om.errors.UnavailableError, match="3 losses in a row"):
        eventually(lambda: queue.join())
    assert queue.schedule(abs, -1).result() == 1
    with pytest.raises(om.errors.FailedPreconditionError, match="kept ending its process"):
        queue.schedule(print, resource).result()


def test_the_loss_of_whole_workers_is_not_held_against_a_call(one_worker, queue, tmp_path):
    def unlucky():
        if note(tmp_path / "unlucky") <= 3:
            wait_for(tmp_path / "never", 1)
        return "done"

    future = queue.schedule(unlucky)
    for count in (1, 2, 3):
        eventually(lambda count=count: attempts(tmp_path / "unlucky") == count)
        one_worker.restart(W0)
    assert future.result() == "done"
