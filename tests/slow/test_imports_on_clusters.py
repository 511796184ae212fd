"""Imports of the program's modules, with whole scripts and on clusters that last and change."""

import os
import subprocess
import sys
import textwrap
import time

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.transport import route
from tests.coordinator.harness import Stage, environment
from tests.other_client import OtherClient
from tests.outages import frozen
from tests.support import W0, eventually, metric

pytestmark = pytest.mark.slow

RELAYED = "opmesh_coordinator_relayed_bytes_total"


@pytest.fixture(scope="module")
def services():
    processes = ProcessLauncher(workers=1, ps=1)
    yield processes
    processes.close()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """On this process's path only, with a module `lazy`."""
    (tmp_path / "lazy.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("lazy", None)


def value():
    import lazy

    return lazy.VALUE


def test_through_the_relay(cluster, folder, monkeypatch):
    with Stage(folder) as stage:
        nowhere = stage.reserved_address(listening=False)
        monkeypatch.setattr(
            route,
            "open_channel",
            lambda address, key: open_channel(
                address if address == cluster.address else nowhere, key
            ),
        )
        before = metric(cluster, "coordinator", RELAYED)
        assert om.remote_call(value, target=W0) == 1
        assert metric(cluster, "coordinator", RELAYED) > before


def test_in_scheduled_functions(cluster, folder):
    scheduler = om.Scheduler(om.ParameterServerStrategy())
    assert om.fetch(scheduler.schedule(value)) == 1
    import lazy

    lazy.VALUE = 2
    assert om.fetch(scheduler.schedule(value)) == 2


def test_libraries_import_while_the_client_is_frozen(services, tmp_path):
    def body():
        import xml.dom.pulldom  # noqa: F401 - This one asks what the client has.

        (tmp_path / "started").touch()
        while not (tmp_path / "frozen").exists():
            time.sleep(0.01)
        import torch._dynamo  # noqa: F401

        (tmp_path / "imported").touch()

    def run(kept, address):
        om.connect(address)
        om.remote_call(body, target=W0)

    client = OtherClient(environment(OPMESH_TOKEN=services.token))
    try:
        client.begin(run, services.address)
        eventually((tmp_path / "started").exists)
        with frozen(client.process.pid):
            (tmp_path / "frozen").touch()
            eventually((tmp_path / "imported").exists)
        client.result()
    finally:
        client.close()


def test_two_clients_with_modules_of_one_name_and_an_edit_between_runs(cluster, folder):
    assert om.remote_call(value, target=W0) == 1
    om.publish("value", value, device=W0)
    (project := folder / "other").mkdir()
    script = f"""
        import opmesh as om
        om.connect()
        print(om.remote_call(lambda: __import__("lazy").VALUE, target={W0!r}))
        print(om.lookup("value", device={W0!r})())
        """
    for number in (2, 3):
        (project / "lazy.py").write_text(f"VALUE = {number}")
        assert run_script(cluster, project, script) == f"{number}\n1\n"
    assert om.remote_call(value, target=W0) == 1


def test_modules_are_in_the_workers_copy_of_the_working_dir(services, tmp_path):
    (source := tmp_path / "src").mkdir()
    (tmp_path / "data.txt").write_text("sent")
    for name in ("early", "lazy"):
        (source / f"{name}.py").write_text(
            "from pathlib import Path\n"
            "DATA = Path(__file__).parents[1] / 'data.txt'\n"
            "class Text(str): pass\n"
            "def read(): return (Path(__file__).parents[1] / 'data.txt').read_text()\n"
        )
    script = f"""
        import early, opmesh as om
        om.connect(working_dir={str(tmp_path)!r})
        early.DATA.unlink()

        def body(text):
            import early, lazy
            assert isinstance(text, early.Text)
            return early.DATA.read_text(), early.read(), lazy.Text(lazy.DATA.read_text())

        print(om.remote_call(early.read, target={W0!r}))
        found = om.remote_call(body, early.Text(), target={W0!r})
        import lazy
        print(*found, type(found[2]) is lazy.Text)
        """
    assert run_script(services, source, script) == "sent\nsent sent sent True\n"


def test_on_a_worker_that_joins_later(fresh, folder):
    with om.local_cluster(workers=1) as cluster:
        assert om.remote_call(value, target=W0) == 1
        assert om.remote_call(value, target=cluster.add_worker()) == 1


def run_script(services, folder, source):
    (folder / "main.py").write_text(textwrap.dedent(source))
    variables = environment(OPMESH_ADDRESS=services.address, OPMESH_TOKEN=services.token)
    command = [sys.executable, "-B", os.fspath(folder / "main.py")]
    return subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
