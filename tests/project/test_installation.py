"""The package as users get it: installed elsewhere, with no checkout in sight."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

SCRIPT = """
import sys, torch, opmesh as om

with om.connect(), om.device("/job:worker/task:0"):
    print(int(torch.ones(3).sum()), om.function(lambda: om.__file__.startswith(sys.prefix))())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree's files."""
    folder = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist")
    shutil.copytree(ROOT, folder, ignore=ignored)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments)
    return folder


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next((source / "dist").glob("*.whl"))


@pytest.mark.parametrize(
    "package",
    [wheel, pytest.param(lambda source: f"git+file://{source}", marks=pytest.mark.slow)],
    ids=["wheel", "git"],
)
def test_opmesh_run_runs_a_users_script(package, source, tmp_path):
    environment, home = tmp_path / "environment", tmp_path / "home"
    venv.create(environment)
    # It borrows the dependencies. A folder named in a .pth file has its own .pth files ignored, so
    # the checkout's editable install stays out.
    borrowed = next(environment.glob("lib/*/site-packages")) / "borrowed.pth"
    borrowed.write_text(sysconfig.get_path("purelib"))
    pip = [environment / "bin/python", "-m", "pip", "install", "--no-index", "--ignore-installed"]
    run(*pip, "--no-deps", "--no-build-isolation", package(source))
    shutil.rmtree(source)
    home.mkdir()
    (home / "script.py").write_text(SCRIPT)
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = run(environment / "bin/opmesh", "run", "--workers=1", "script.py", cwd=home, env=clean)
    assert (done.stdout, done.stderr) == ("3 True\n", "")
