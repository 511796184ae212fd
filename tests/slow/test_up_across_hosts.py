"""`opmesh up` on every interface, used from another network namespace."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.client.cli.harness import OPMESH
from tests.coordinator.harness import environment

pytestmark = pytest.mark.slow

CLIENT = """
import torch, opmesh as om
with om.connect(), om.device("/job:worker/task:0"):
    print(torch.ones(3).sum().item())
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The names of two namespaces, joined by the link "wire"."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    names = [f"opmesh-up-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError:
                pytest.skip("network namespaces need root")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name in names:
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set wire up")
        yield names


@pytest.mark.parametrize(
    ("listen", "own", "expected"),
    [
        ("0.0.0.0:7470", "10.9.0.{}/24", "10.9.0.1:7470"),
        ("[::]:7470", "fd09::{}/64 nodad", "[fd09::1]:7470"),
    ],
)
def test_another_host_reaches_the_workers(hosts, listen, own, expected):
    for index, name in enumerate(hosts, 1):
        ip(f"-n {name} address add dev wire {own.format(index)}")
    server, client = (["ip", "netns", "exec", name] for name in hosts)
    command = [*server, *OPMESH, "up", "--workers=1", "--json", f"--listen={listen}"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as up:
        try:
            assert json.loads(up.stdout.readline())["address"] == expected
            environ = environment(OPMESH_ADDRESS=expected)
            command = [*client, sys.executable, "-c", CLIENT]
            assert subprocess.check_output(command, env=environ) == b"3.0\n"
        finally:
            up.terminate()
