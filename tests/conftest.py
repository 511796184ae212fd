"""One real cluster for the whole run, and a fresh context on it for each test."""

import math
import os
import signal
import tempfile
import threading

import pytest

import opmesh as om
from opmesh._cluster.processes import ProcessLauncher
from opmesh_runtime.devices import xla_runtime
from tests.gpu.probes import need_gpus
from tests.support import DEVICE_TYPE, ON_CPUS, warm_up

# The fixtures that lead to `services`, though some only ask for it as they run.
_ON_WORKERS = {"services", "pair", "devices", "strategy"}


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="opmesh-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    # Workers keep projects there. Models that were downloaded stay where they are.
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(usual, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = cache.name
    # A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under nohup, the tests' processes would ignore SIGHUP too. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda number, frame: None)
    if DEVICE_TYPE not in ("CPU", "GPU", "XLA"):
        raise pytest.UsageError(f"TEST_DEVICE_TYPE is cpu, gpu or xla, not {DEVICE_TYPE.lower()}.")
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # The oracle computes in full float32.


def pytest_collection_modifyitems(config, items):
    """A run on accelerators leaves out the tests that would not touch them."""

    def wanted(item):
        return item.get_closest_marker("any_device") and _ON_WORKERS & set(item.fixturenames)

    if not ON_CPUS:
        config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
        items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def services():
    """A coordinator and three workers. A test that kills one starts a cluster of its own."""
    if DEVICE_TYPE == "GPU":
        need_gpus()
    if DEVICE_TYPE == "XLA":
        if not xla_runtime.is_installed():
            pytest.skip("torch_xla is not installed: run `make test-xla`")
        os.environ["PJRT_DEVICE"] = "CPU"
    processes = ProcessLauncher(workers=3, devices=f"{DEVICE_TYPE.lower()}:1")
    warm_up(processes)
    yield processes
    processes.close()


@pytest.fixture
def fresh():
    """No connection and no configuration, before and after. An unread failure fails the test."""
    om.reset()
    before = set(threading.enumerate())
    yield
    om.reset()
    # A body that a test has left stuck in C code is abandoned by design.
    ours = ("opmesh-link", "opmesh-loopback", "opmesh-releases", "opmesh-directory")
    for thread in set(threading.enumerate()) - before:
        if thread.name in ours:
            thread.join(10)
            assert not thread.is_alive(), f"{thread.name} outlived its context"


@pytest.fixture
def cluster(services, fresh):
    """This process, connected to `services`."""
    om.connect(services.address, token=services.token)
    return services


@pytest.fixture
def no_notices(monkeypatch):
    """A slow step makes the client send a notice, which would count as a call."""
    monkeypatch.setattr("opmesh._training.controller.watchdog._SUSPICION_SECONDS", math.inf)
