"""This process's own devices, and placement policies."""

import pytest
import torch

import opmesh as om
from tests.support import CPU1, HOST, W0, W1, full, split_cpu

pytestmark = pytest.mark.usefixtures("fresh")
InvalidArgument = om.errors.InvalidArgumentError


def test_the_cpu_splits_until_its_first_use_and_again_after_a_reset():
    (cpu,) = om.config.list_physical_devices("CPU")
    for count in (2, 3, 4):
        assert om.config.get_logical_device_configuration(cpu) is None
        split_cpu(5)
        split_cpu(count)
        with om.device(f"CPU:{count - 1}"):
            x = torch.ones(1)
        split_cpu(count)
        with pytest.raises(RuntimeError, match="cannot be modified"):
            split_cpu(count + 1)
        devices = om.config.list_logical_devices("CPU")
        assert len(devices) == len(om.config.get_logical_device_configuration(cpu)) == count
        assert (devices[-1].name, devices[-1].device_type, x.item()) == (om.device_of(x), "CPU", 1)
        om.reset()


def test_settings_that_do_not_fit_the_cpu_are_refused():
    (cpu,) = om.config.list_physical_devices()
    limited = [om.config.LogicalDeviceConfiguration(memory_limit=100)] * 2
    with pytest.raises(ValueError, match="memory limit"):
        om.config.set_logical_device_configuration(cpu, limited)
    with pytest.raises(ValueError, match="GPU"):
        om.config.set_memory_growth(cpu, True)
    with pytest.raises(ValueError, match="hidden"):
        om.config.set_visible_devices([], "CPU")
    with pytest.raises(ValueError, match="explicit"):
        om.config.set_device_policy("warn")
    assert om.config.get_logical_device_configuration(cpu) is None


def test_soft_placement_covers_only_local_devices(cluster):
    def ones_on(name):
        with om.device(name):
            return om.device_of(torch.ones(1))

    om.config.set_soft_device_placement(True)
    assert om.config.get_soft_device_placement()
    assert ones_on("GPU:0") == ones_on("CPU:7") == HOST
    for missing in ("/job:worker/task:0/device:GPU:0", "/job:ps"):
        with pytest.raises(InvalidArgument, match="unknown device") as raised:
            ones_on(missing)
        assert full(W1) in raised.value.message
    om.config.set_soft_device_placement(False)
    with pytest.raises(InvalidArgument, match="unknown device"):
        ones_on("GPU:0")


def test_a_worker_is_refused_a_device_that_the_client_lacks(cluster):
    with pytest.raises(InvalidArgument, match="unknown device"):
        om.remote_call(lambda: om.to(torch.ones(1), CPU1).item(), target=W0)


def test_placement_can_be_logged(cluster, capsys):
    om.config.set_log_device_placement(True)
    with om.device(W0):
        torch.ones(1).neg()
    assert f"aten::neg in device {full(W0)}" in capsys.readouterr().err


def test_the_explicit_policy_refuses_to_copy(pair):
    a, b = om.to(torch.ones(2), pair[0]), om.to(torch.ones(2), pair[1])
    om.config.set_device_policy("explicit")
    for other in (b, torch.ones(2)):
        with pytest.raises(InvalidArgument, match=r"om\.to"):
            a + other
    assert (a + om.to(b, pair[0]) + torch.tensor(1.0)).tolist() == [3, 3]
    om.config.set_device_policy("silent")
    assert (a + b).tolist() == [2, 2]
