"""`opmesh stack`, and the processes that `opmesh status` lists."""

import contextlib
import ctypes
import os
import re
import threading
import time

import pytest

import opmesh as om
from tests.client.cli.harness import Shell
from tests.outages import frozen
from tests.support import W0, W1, eventually, metrics_page


@pytest.fixture
def shell(services):
    return Shell(services.address, services.token)


@contextlib.contextmanager
def running(services, function, marker):
    """The function on W0, which never returns. Gives the pid of its process."""
    with contextlib.suppress(EOFError), om.connect(services.address, token=services.token):
        pid = om.remote_call(os.getpid, target=W0)
        with om.device(W0):
            om.function(function).submit()
        eventually(marker.exists)
        yield pid
        raise EOFError  # So that closing does not wait.


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["free", "holding the GIL"])
def test_they_show_a_stuck_function_and_its_threads(services, fresh, shell, tmp_path, library):
    def on_the_side(started):
        started.set()
        time.sleep(1000)

    def innermost():
        (tmp_path / "stuck").touch()
        library(None).sleep(1000)

    def stuck_function():
        started = threading.Event()
        threading.Thread(target=on_the_side, args=[started], daemon=True).start()
        started.wait()
        innermost()

    def own(processes):
        return next(process for process in processes if process["pid"] == pid)

    with running(services, stuck_function, tmp_path / "stuck") as pid:
        answers = library is ctypes.CDLL
        process = eventually(
            lambda: (
                (found := own(shell.json("status")["processes"]))["answered"] == answers and found
            )
        )
        [function] = process["functions"]
        assert process["task"] == W0 and function["name"].endswith("stuck_function")
        assert function["running"] > 0
        assert re.search(rf" {pid} .*stuck_function for [\d.]+ s", shell.run("status"))

        page = shell.run("stack", process["context"][:8])
        assert re.match(rf"== {W0}, context {process['context']} .*pid {pid}", page)
        assert re.search(
            r"(?s)running \S*stuck_function on .* in stuck_function.* in innermost", page
        )
        assert "in on_the_side" in page
        assert "opmesh_ops_total" in metrics_page(services, W0)


def test_stack_takes_a_task_and_says_when_a_process_is_stopped(cluster, shell):
    first, second = (om.remote_call(os.getpid, target=task) for task in (W0, W1))
    with frozen(second):
        processes = {each["pid"]: each for each in shell.json("stack", W1)}
    assert first not in processes and "stopped" in processes[second]["stacks"]


@pytest.mark.parametrize(
    ("target", "code", "words"),
    [("/job:ps", 1, "No live task"), ("zzz", 1, "context's id"), ("/task:x", 2, "not a device")],
)
def test_stack_refuses_what_names_nothing(shell, target, code, words):
    assert words in shell.refusal("stack", target, code=code)
