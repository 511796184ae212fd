"""Clusters of containers that cannot start, or whose owner ends: none leaves anything."""

import dataclasses
import http.server
import json
import os
import platform
import re
import signal
import socket
import threading
from pathlib import Path

import docker
import psutil
import pytest

import opmesh as om
from opmesh._cluster.containers import launcher
from opmesh._cluster.containers.engine import DockerEngine
from tests.client.cli.harness import Shell
from tests.coordinator.harness import PATIENCE, TOKEN, gone, until
from tests.deploy.containers import cluster_of, containers_of, leftovers
from tests.deploy.tools import run
from tests.projects import files_in, wheel, write
from tests.support import W0


@pytest.fixture
def nothing_left(engine, fresh, monkeypatch):
    """For a test that starts one cluster in this process."""
    names, begin = [], DockerEngine.__init__

    def noting(self):
        begin(self)
        names.append(self.name)

    monkeypatch.setattr(DockerEngine, "__init__", noting)
    before = set(psutil.Process().children())
    yield
    [name] = names
    assert not leftovers(name)
    assert set(psutil.Process().children()) <= before


def test_a_missing_image_with_a_bare_name_is_not_pulled(nothing_left, monkeypatch):
    monkeypatch.delattr(docker.api.image.ImageApiMixin, "pull")
    with pytest.raises(om.errors.NotFoundError, match=r"never pulled.*docker build --tag absent:1"):
        om.docker_cluster(image="absent:1")


def test_a_name_with_a_registry_is_pulled_from_there(nothing_left, caplog):
    paths = []

    class EmptyRegistry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200 if self.path == "/v2/" else 404)
            self.end_headers()

        do_HEAD = do_GET

        def handle(self):
            if self.request.recv(1, socket.MSG_PEEK).isalpha():  # The engine tries TLS first.
                super().handle()

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyRegistry) as registry:
        serving = threading.Thread(target=registry.serve_forever, args=[0.05])
        serving.start()
        try:
            with pytest.raises(om.errors.NotFoundError, match="pulling it failed"):
                om.docker_cluster(image=f"127.0.0.1:{registry.server_port}/team/opmesh:1")
        finally:
            registry.shutdown()
            serving.join()
    assert "/v2/team/opmesh/manifests/1" in paths
    assert "so pulling it" in caplog.text


def test_an_image_with_another_python_is_refused(image, nothing_left, monkeypatch):
    monkeypatch.setattr(platform, "python_version", lambda: "3.99.1")
    words = r"has Python 3\.\d+\.\d+ and this process has Python 3.99.1.*python:3.99-slim"
    with pytest.raises(om.errors.FailedPreconditionError, match=words):
        om.docker_cluster(image=image)


def test_a_service_that_refuses_to_start_gives_its_reason(image, nothing_left, monkeypatch):
    monkeypatch.setenv("OPMESH_LIVENESS_TIMEOUT", "soon")
    with pytest.raises(om.errors.InvalidArgumentError, match=r"could not start.*LIVENESS"):
        om.docker_cluster(image=image)


def test_an_engine_with_a_loopback_of_its_own_is_explained(image, nothing_left, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr(launcher, "_PUBLISH_SECONDS", 0.2)
        monkeypatch.setattr(
            launcher, "_as_published", lambda ready, _: dataclasses.replace(ready, address=address)
        )
        with pytest.raises(om.errors.FailedPreconditionError, match=f"{address}.*--network host"):
            om.docker_cluster(0, image=image)


def test_a_worker_that_crashes_shows_its_output_and_a_root_image_is_demoted(
    image, nothing_left, tmp_path
):
    crash = r"#!/bin/sh\necho no luck as $(id -u) >&2; exit 9"
    (tmp_path / "Dockerfile").write_text(
        f"FROM {image}\nUSER root\nRUN printf '{crash}' > $(command -v opmesh-worker)\n"
    )
    broken = run("docker", "build", "--quiet", tmp_path).stdout.strip()
    try:
        words = r"(?s)worker's container could not start.*code 9.*no luck as 10001"
        with pytest.raises(om.errors.UnavailableError, match=words):
            om.docker_cluster(image=broken)
    finally:
        run("docker", "image", "rm", broken)


def test_each_worker_is_shown_every_gpu_and_told_which_to_take(image, nothing_left, monkeypatch):
    create, asked, both = docker.APIClient.create_container, {}, threading.Barrier(2)

    def without_gpus(api, *args, **options):
        if not (requests := options["host_config"].get("DeviceRequests")):
            return create(api, *args, **options)
        [flag] = [flag for flag in options["command"] if flag.startswith("--first-gpu")]
        asked[flag] = [request["Count"] for request in requests]
        both.wait(PATIENCE)
        raise docker.errors.APIError("", explanation="it has no GPUs")

    monkeypatch.setattr(docker.APIClient, "create_container", without_gpus)
    with pytest.raises(om.errors.FailedPreconditionError, match="the worker: it has no GPUs"):
        om.docker_cluster(image=image, devices="gpu:1")
    assert asked == {"--first-gpu=0": [-1], "--first-gpu=1": [-1]}


def test_ctrl_c_during_a_request_for_a_container(image, nothing_left, monkeypatch):
    create, interrupted = docker.APIClient.create_container, threading.Event()
    close = DockerEngine.close

    def slowly(api, *args, **options):
        if "name" in options:
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(1)
        return create(api, *args, **options)

    monkeypatch.setattr(docker.APIClient, "create_container", slowly)
    monkeypatch.setattr(DockerEngine, "close", lambda self: (close(self), interrupted.set()))
    with pytest.raises(KeyboardInterrupt):
        om.docker_cluster(image=image)


def test_up_reports_a_death_and_ends_on_ctrl_c(image):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
        command = ("up", "--docker", f"--image={image}", f"--listen={address}", "--workers=1")
        assert "address already in use" in Shell().refusal(*command)
    with Shell(token=TOKEN).start(*command, "--devices=cpu:2") as up:
        printed = "".join(up.stdout.readline() for _ in range(5))
        assert f"export OPMESH_ADDRESS={address}\n" in printed
        name = cluster_of(address)
        assert re.search(
            "/job:worker/task:0 .* cpu:2 .* alive", Shell(address, TOKEN).run("status")
        )
        worker = re.search(r"/job:worker/task:0 is container (\S+)\.", printed)[1]
        run("docker", "kill", worker)
        news = next(line for line in up.stderr if line.startswith("opmesh:"))
        assert re.search(f"task:0 has died.*signal 9.*`docker start {worker}`", news)
        up.send_signal(signal.SIGINT)
        assert up.wait(PATIENCE) == 0
    assert not leftovers(name)


@pytest.mark.parametrize("ready", [True, False], ids=["running", "starting"])
def test_nothing_outlives_a_killed_owner(image, tmp_path, ready):
    command = ("up", "--docker", f"--image={image}", f"--workers={0 if ready else 2}", "--json")
    with Shell(TMPDIR=str(tmp_path)).start(*command) as up:
        [reaper] = until(psutil.Process(up.pid).children)
        # A process has its parent's command line at first, and none while it changes programs.
        name = until(lambda: re.search(r" (opmesh-\w+)$", " ".join(reaper.cmdline())))[1]
        if ready:
            assert json.loads(up.stdout.readline())["pids"]["coordinator"]
        else:
            until(lambda: len(containers_of(name)) > 1)
        up.kill()
        assert up.stderr.read() == ""
    until(lambda: gone(reaper))
    assert not leftovers(name)
    assert not list(tmp_path.glob("opmesh-*"))


def test_a_project_reaches_the_containers_and_its_outputs_outlive_them(
    image, nothing_left, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    project = write(tmp_path / "project", {"name": "mine"})
    pip = ["--no-index", wheel(tmp_path, "tiny")]

    @om.function
    def work():
        import tiny

        Path("result").write_text(Path("name").read_text() + os.environ["MARK"] + tiny.VERSION)

    options = {"working_dir": project, "env": {"MARK": "-"}, "pip": pip}
    with om.docker_cluster(workers=1, image=image, **options), om.device(W0):
        work()
    assert list(files_in(tmp_path / "cache/opmesh/outputs").values()) == [b"mine-1.0"]
