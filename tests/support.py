"""Names and probes that many tests use."""

import os
import sys
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import opmesh as om

#: What the shared workers compute on. With GPU or XLA, only the tests marked `any_device` run.
DEVICE_TYPE = os.environ.get("TEST_DEVICE_TYPE", "cpu").upper()
ON_CPUS = DEVICE_TYPE == "CPU"
_DEVICE = f"/device:{DEVICE_TYPE}:0"

# A task's name stands for its CPU. Wherever a task is asked for, one of its devices will do.
W0, W1, W2 = (f"/job:worker/task:{index}{'' if ON_CPUS else _DEVICE}" for index in range(3))
HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
CPU1, CPU2 = (f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in (1, 2))


def full(task):
    """The full name of the device that a worker's name stands for."""
    name = task.replace("/task", "/replica:0/task")
    return name if "/device" in name else f"{name}/device:CPU:0"


def skip_on(device_type, reason):
    """Marks what that type of device cannot do."""
    return pytest.mark.skipif(device_type == DEVICE_TYPE, reason=reason)


#: On a GPU, a bad index would even end the shared worker.
needs_checked_kernels = pytest.mark.skipif(
    not ON_CPUS, reason="only a CPU raises for a bad index or an integer division by zero"
)


def eventually(condition, timeout=60):
    """Waits for a condition to be true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def warm_up(launcher):
    """Has each worker's template import the compiler, as it would after the first test to train.

    Otherwise that test and the next would import it too, on every worker.
    """

    def on_each(function):
        with om.connect(launcher.address, token=launcher.token):
            tasks = [name for name in om.list_devices() if "localhost" not in name]
            return [om.remote_call(function, target=task) for task in tasks]

    def pretend():
        sys.modules.setdefault("torch._dynamo", None)

    om.reset()
    on_each(pretend)
    while not all(on_each(lambda: "torch._dynamo" in sys.modules)):
        time.sleep(0.5)


def metrics_page(cluster, task):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(cluster.metrics_url(task)) as response:
        return response.read().decode()


def probe(metrics_url, path):
    """The HTTP status of another path on a service's metrics port."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(metrics_url.removesuffix("metrics") + path) as response:
            return response.status
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code


def metric(cluster, task, name):
    """The sum of a task's Prometheus samples with that name."""
    families = text_string_to_metric_families(metrics_page(cluster, task))
    return sum(s.value for family in families for s in family.samples if s.name == name)


def split_cpu(count):
    """Gives this process that many logical devices."""
    (cpu,) = om.config.list_physical_devices("CPU")
    om.config.set_logical_device_configuration(
        cpu, [om.config.LogicalDeviceConfiguration()] * count
    )
