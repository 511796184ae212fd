import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.coordinator.harness import PATIENCE, environment, gone, until

OPMESH = [sys.executable, "-m", "opmesh"]
# Makes its stdin the controlling terminal, as a shell's would be, and then runs the command.
IN_TERMINAL = [
    sys.executable,
    "-c",
    "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])",
]

UNUSED = "opmesh run: warning: script.py ended without using a worker"

CONNECT = """
    import os
    from opmesh_runtime.membership.directory import Directory
    from opmesh_runtime.rpc.credentials import Credentials

    def tasks():
        directory = Directory(os.environ["OPMESH_ADDRESS"], Credentials(os.environ["OPMESH_TOKEN"]))
        directory.wait_ready(60)
        directory.close()
        return directory.tasks.values()
"""
SLEEP = """
    import time
    print("started", flush=True)
    while True:
        time.sleep(0.05)
"""


@pytest.fixture
def start(tmp_path):
    """Starts `opmesh run`, and checks afterwards that it left no files."""
    (tmp_path / "tmp").mkdir()
    with contextlib.ExitStack() as stack:

        def start(source, *arguments, flags=("--workers=0",), terminal=None):
            if source is not None:
                (tmp_path / "script.py").write_text(textwrap.dedent(source))
            process = subprocess.Popen(
                [
                    *(IN_TERMINAL if terminal else []),
                    *OPMESH,
                    "run",
                    *flags,
                    "script.py",
                    *arguments,
                ],
                cwd=tmp_path,
                env=environment(TMPDIR=str(tmp_path / "tmp")),
                stdin=terminal or subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=not terminal,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
    assert not list((tmp_path / "tmp").glob("opmesh-*"))


def test_the_script_gets_a_cluster_and_only_a_warning_that_it_was_not_used(start, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('The workers must not import this.')")
    source = CONNECT + "    print([(task.name, task.alive, len(task.devices)) for task in tasks()])"
    process = start(source, flags=["--workers", "1", "--ps", "1", "--devices", "cpu:2"])
    expected = [(f"/job:{job}/replica:0/task:0", True, 2) for job in ("ps", "worker")]
    stdout, stderr = process.communicate()
    [warning] = stderr.splitlines()
    assert stdout == f"{expected}\n" and warning.startswith(UNUSED) and "om.connect()" in warning
    assert process.returncode == 0


STUBS = """
    import grpc
    from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc

    [task] = tasks()
    request = worker_pb2.RemoteCallRequest(function="aten::rand", device=task.devices[0])
    request.args.add().list.values.add().integer = 1
    stub = worker_pb2_grpc.WorkerStub(grpc.insecure_channel(task.address))
    stub.RemoteCall(request, metadata=Credentials(os.environ["OPMESH_TOKEN"]).metadata)
"""
IDLE = """
    import opmesh as om, torch
    om.connect()
    om.manual_seed(0)
    assert om.check_alive("/job:worker/task:0") and om.list_devices()
    with om.device("/job:worker/task:0"):
        om.Scheduler().join()
    om.function(torch.neg)(torch.ones(1))
"""
IN_A_SUBPROCESS = """
    import subprocess, sys
    source = "import opmesh as om; om.connect(); om.Scheduler().schedule(int).result(); om.reset()"
    subprocess.run([sys.executable, "-c", source], check=True)
"""
ON_ANOTHER_CLUSTER = """
    import opmesh as om, torch
    with om.local_cluster(workers=1):
        om.to(torch.ones(1), "/job:worker/task:0")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "workers", "warnings"),
    [(IDLE, 1, 1), (CONNECT + STUBS, 1, 0), (IN_A_SUBPROCESS, 1, 0), (ON_ANOTHER_CLUSTER, 0, 0)],
    ids=["idle", "stubs", "in a subprocess", "on another cluster"],
)
def test_any_use_of_a_worker_counts_and_connecting_does_not(start, source, workers, warnings):
    process = start(source, flags=[f"--workers={workers}"])
    lines = process.communicate()[1].splitlines()
    assert [line[: len(UNUSED)] for line in lines] == [UNUSED] * warnings, lines
    assert process.returncode == 0


def test_arguments_input_and_the_exit_code_are_passed_on(start):
    arguments = ["--", "--workers", "9", "-h"]
    process = start("import sys; print(sys.argv[1:], input()); sys.exit(7)", *arguments)
    assert process.communicate("typed\n") == (f"{arguments} typed\n", "")
    assert process.returncode == 7


def test_a_script_that_raises_shows_only_its_own_traceback(start):
    process = start("raise KeyError('oops')")
    _, stderr = process.communicate()
    assert stderr.count("Traceback") == 1
    assert stderr.endswith("KeyError: 'oops'\n")
    assert process.returncode == 1


def test_a_missing_script_is_one_message(start):
    process = start(None)
    [line] = process.communicate()[1].splitlines()
    assert "script.py: there is no such file" in line
    assert process.returncode == 2


@pytest.mark.parametrize("flag", ["--workers=-1", "--devices=abacus"])
def test_a_bad_flag_is_named(start, flag):
    process = start("", flags=[flag])
    assert f"argument {flag.partition('=')[0]}" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.kill, signal.SIGINT),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGHUP),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
    ],
)
def test_a_signal_leaves_no_process_behind(start, send, number):
    helper = "    import subprocess; subprocess.Popen(['sleep', '600'])"
    process = start(helper + SLEEP)
    assert process.stdout.readline() == "started\n"
    family = psutil.Process(process.pid).children(recursive=True)
    send(process.pid, number)
    _, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert stderr.count("Traceback") == (number == signal.SIGINT)
    until(lambda: all(map(gone, family)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_cluster_starts_leaves_no_process_behind(start, number):
    process = start(SLEEP, flags=["--workers=1"])
    children = psutil.Process(process.pid).children
    family = until(lambda: len(found := children()) >= 3 and found)
    process.send_signal(number)
    assert process.wait(PATIENCE) == 128 + number
    assert all(map(gone, family))


def test_ctrl_c_reaches_the_script_once_and_spares_the_cluster(start):
    source = """
    import signal, time
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(1))
    print("started", flush=True)
    while not heard:
        time.sleep(0.01)
    print("interrupted", flush=True)
    input()
    tasks()
    print("heard", len(heard), flush=True)
    time.sleep(600)
    """
    keyboard, terminal = pty.openpty()
    with open(keyboard, "r+b", buffering=0) as screen:
        process = start(CONNECT + source, terminal=terminal)
        os.close(terminal)
        assert b"started" in screen.readline()
        screen.write(b"\x03")
        assert b"interrupted" in screen.readline()
        screen.write(b"go\n")
        assert b"go" in screen.readline()
        assert b"heard 1" in screen.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        until(lambda: all(map(gone, family)))


def test_help_needs_neither_torch_nor_the_services():
    command = [sys.executable, "-X", "importtime", "-m", "opmesh", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "run a script" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "opmesh_worker", "opmesh_coordinator"}
