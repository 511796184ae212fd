"""What a cluster of containers says before it has an engine. `tests/deploy` has the rest."""

import gc
import subprocess
import sys
import threading

import docker
import pytest

import opmesh as om
from tests.client.cli.harness import Shell
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


def test_the_package_is_imported_only_when_it_is_needed():
    script = "import sys, opmesh._cli.up, opmesh; assert 'docker' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_the_package_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "docker.errors", None)
    with pytest.raises(om.errors.FailedPreconditionError, match=r"opmesh\[docker\]"):
        om.docker_cluster()


# The package leaves a socket that it could not connect to the collector.
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_without_an_engine_it_says_what_to_check():
    with pytest.raises(om.errors.UnavailableError, match=r"No such file.*docker info"):
        om.docker_cluster()
    eventually(lambda: "opmesh-docker" not in [thread.name for thread in threading.enumerate()])
    gc.collect()


def test_an_engine_on_another_machine_is_refused(monkeypatch):
    # With a version given, making the client sends nothing.
    remote = docker.DockerClient("tcp://elsewhere.invalid:2375", version="1.41")
    monkeypatch.setattr(docker, "from_env", lambda: remote)
    monkeypatch.setattr(remote.api, "send", None)
    with pytest.raises(om.errors.FailedPreconditionError, match="another machine"):
        om.docker_cluster()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"workers": -1}, ValueError),
        ({"devices": "abacus"}, ValueError),
        ({"image": None}, TypeError),
        ({"image": "../containers"}, ValueError),
        ({"mounts": "/data"}, TypeError),
        ({"mounts": ["/no/such/folder"]}, om.errors.NotFoundError),
    ],
)
def test_bad_arguments_are_found_first(arguments, error):
    with pytest.raises(error):
        om.docker_cluster(**arguments)


def test_up_refuses_flags_that_do_not_go_together():
    assert "Add --docker" in Shell().refusal("up", "--image=opmesh", code=2)
    assert "127.0.0.1 only" in Shell().refusal("up", "--docker", "--listen=0.0.0.0:7470", code=2)
