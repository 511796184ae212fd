"""Multi-worker scripts under the real torchrun, and with processes that die or never come."""

import re
import signal
import socket

import pytest

from tests.certificates import Authority
from tests.client.training.strategies.launching import Launcher, free_ports, outcome

pytestmark = pytest.mark.slow


def torchrun(launcher, *arguments, **variables):
    port, next_port = free_ports(2)
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with socket.create_server(("127.0.0.1", next_port)):  # As another job's torchrun would.
        script = launcher.python(
            "-m", "torch.distributed.run", *flags, *arguments, GLOO_SOCKET_IFNAME="lo", **variables
        )
        code, output = outcome(script)
    assert code == 0
    return output


def test_the_example_learns_under_torchrun_and_mutual_tls(tmp_path):
    variables = Authority(tmp_path).issue("opmesh").variables()
    variables["OPMESH_TLS_SERVER_NAME"] = "opmesh"
    with Launcher(tmp_path) as launcher:
        output = torchrun(launcher, "examples/torchrun_train.py", **variables)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+) on 2 replicas", output))
    assert last < first / 10
    assert output.count("The weights match a single-process run") == 1


def test_a_script_under_torchrun_prints_nothing_from_grpc(tmp_path):
    variables = {"OPMESH_SHARED_MEMORY": "0", "OMP_NUM_THREADS": "1"}  # torchrun warns if unset.
    with Launcher(tmp_path) as launcher:
        assert torchrun(launcher, "-m", "tests.project.quiet", **variables) == "trained\n" * 2


@pytest.mark.long
def test_the_users_process_group_works_beside_it(tmp_path):
    with Launcher(tmp_path) as launcher:
        output = torchrun(
            launcher, "-m", "tests.client.training.strategies.scenarios", "beside_torch_distributed"
        )
    assert output.count("passed") == 2


@pytest.mark.long
def test_a_chief_job_trains_until_a_peer_is_killed(tmp_path):
    with Launcher(tmp_path, worker=2, ps=1, chief=1) as launcher:
        tasks = [("worker", 1), ("worker", 0), ("chief", 0)]
        killed, *others = [launcher.task(*task, "peer_is_killed") for task in tasks]
        assert outcome(killed) == (-signal.SIGKILL, "")
        assert list(map(outcome, others)) == [(0, "lost /job:worker/task:1\npassed\n")] * 2


def test_a_process_that_leaves_waits_until_its_last_collective_has_ended_everywhere(tmp_path):
    with Launcher(tmp_path, worker=2) as launcher:
        scripts = [launcher.task("worker", index, "chief_leaves_first") for index in (0, 1)]
        assert list(map(outcome, scripts)) == [(0, "passed\n")] * 2


def test_the_chief_is_killed(tmp_path):
    with Launcher(tmp_path, worker=2) as launcher:
        chief, peer = [launcher.task("worker", index, "chief_is_killed") for index in (0, 1)]
        assert outcome(chief) == (-signal.SIGKILL, "")
        assert outcome(peer) == (0, "lost /job:worker/task:0\npassed\n")


@pytest.mark.long
def test_a_chief_that_crashes_does_not_wait_for_its_peers(tmp_path):
    with Launcher(tmp_path, worker=2) as launcher:
        chief, peer = [launcher.task("worker", index, "chief_crashes") for index in (0, 1)]
        code, output = outcome(chief)
        assert (code, output.splitlines()[-1]) == (1, "BoomError: in the script")
        (tmp_path / "chief has exited").touch()
        assert outcome(peer) == (0, "lost /job:worker/task:0\npassed\n")


@pytest.mark.parametrize("index", [pytest.param(0, marks=pytest.mark.long), 1])
def test_a_peer_that_never_comes_is_named(tmp_path, index):
    with Launcher(tmp_path, worker=2) as launcher:
        assert outcome(launcher.task("worker", index, "peer_never_comes")) == (0, "passed\n")
