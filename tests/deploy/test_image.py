"""The image that the Dockerfile makes."""

import json
import os
import shutil
import uuid

import pytest

from tests.deploy.tools import ROOT, run

FACTS = """
import importlib.util, json, os, pwd, opmesh_coordinator
from importlib.metadata import version

print(json.dumps({
    "user": [os.getuid(), os.getgid(), pwd.getpwuid(os.getuid()).pw_name],
    "torch": version("torch"),
    "build leftovers": os.path.exists("/src") or bool(importlib.util.find_spec("hatchling")),
    "may write": {
        "home": os.access(os.environ["HOME"], os.W_OK),
        "state": os.access("/var/lib/opmesh", os.W_OK),
        "code": os.access(opmesh_coordinator.__path__[0], os.W_OK),
    },
}))
"""


def build(context, *arguments, **options):
    base = ["--build-arg", "BASE_IMAGE"] if os.environ.get("BASE_IMAGE") else []
    return run("docker", "build", "--force-rm", *base, *arguments, context, **options)


def layers(image):
    return json.loads(run("docker", "image", "inspect", image).stdout)[0]["RootFS"]["Layers"]


def test_it_has_cpu_torch_no_build_leftovers_and_a_user_who_cannot_change_the_code(image):
    facts = json.loads(run("docker", "run", "--rm", image, "python", "-c", FACTS).stdout)
    assert facts["user"] == [10001, 10001, "opmesh"]
    pinned = f"\ntorch=={facts['torch'].removesuffix('+cpu')}\n"
    assert facts["torch"].endswith("+cpu") and pinned in (ROOT / "constraints.txt").read_text()
    assert not facts["build leftovers"]
    assert facts["may write"] == {"home": True, "state": True, "code": False}


def test_torch_compile_works_in_it(image):
    script = "import torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())"
    done = run("docker", "run", "--rm", "--network=none", image, "python", "-c", script)
    assert done.stdout == "[3.0, 3.0]\n"


def test_it_looks_for_the_driver_where_gke_mounts_it(image):
    lines = run("docker", "run", "--rm", image, "env").stdout.splitlines()
    paths = {name: value.split(":") for name, _, value in (line.partition("=") for line in lines)}
    assert "/usr/local/nvidia/lib64" in paths["LD_LIBRARY_PATH"] and all(paths["LD_LIBRARY_PATH"])
    assert "/usr/local/nvidia/bin" in paths["PATH"]


def test_with_no_command_it_explains_itself(image):
    assert "usage: opmesh" in run("docker", "run", "--rm", image).stdout


@pytest.mark.parametrize(
    "service", [["opmesh-coordinator"], ["opmesh-worker", "--coordinator", "127.0.0.1:7470"]]
)
def test_no_token_is_built_in(image, service):
    done = run("docker", "run", "--rm", "--network=none", image, *service, check=False)
    assert done.returncode == 2 and "No token is set" in done.stderr


@pytest.mark.parametrize(
    ("argument", "message"),
    [("CUDA=yes", "Bad CUDA: yes. Give a version"), ("XLA=tpu", "Bad XLA: tpu. Give 0 or 1.")],
)
def test_a_bad_build_argument_is_named(image, argument, message):
    done = build(ROOT, "--build-arg", argument, check=False)
    assert done.returncode and message in done.stdout + done.stderr


def test_new_source_replaces_only_the_last_layer(image, tmp_path):
    if os.environ.get("OPMESH_TEST_IMAGE"):
        pytest.skip("the image under test was not built from this checkout")
    source, changed = tmp_path / "source", f"opmesh-test-{uuid.uuid4().hex}"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / ".dockerignore", source)
    (source / "client/opmesh/_new.py").write_text("print('new')\n")
    build(source, "--tag", changed)
    try:
        assert layers(changed)[:-1] == layers(image)[:-1]
        script = "python /opt/opmesh/lib/*/site-packages/opmesh/_new.py"
        assert run("docker", "run", "--rm", changed, "sh", "-c", script).stdout == "new\n"
    finally:
        run("docker", "rmi", changed)
