"""The rules for GPUs, over a machine that is only described."""

import pytest
import torch

import opmesh as om
from opmesh_runtime.devices import discovery, xla_runtime
from opmesh_runtime.devices.configuration import DevicePart
from tests.runtime.devices.lagging import pretend_gpus

MIB = 1 << 20


@pytest.fixture
def gpus(fresh, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    return om.config.list_physical_devices("GPU")


def split(gpu, *limits):
    parts = [om.config.LogicalDeviceConfiguration(memory_limit=limit) for limit in limits]
    om.config.set_logical_device_configuration(gpu, parts)


def mebibytes(count):
    return torch.zeros(count * MIB, dtype=torch.uint8)


def test_a_split_numbers_the_logical_gpus_and_a_strategy_keeps_it(gpus):
    assert [gpu.name for gpu in gpus] == ["/physical_device:GPU:0", "/physical_device:GPU:1"]
    split(gpus[0], 10, 20)
    names = [f"/job:localhost/replica:0/task:0/device:GPU:{index}" for index in range(3)]
    assert om.MirroredStrategy().devices == om.config.list_logical_devices("cuda") == names
    kept = om.config.get_logical_device_configuration(gpus[0])
    assert [part.memory_limit for part in kept] == [10, 20]
    split(gpus[0], 10, 20)
    for change in (
        lambda: split(gpus[0], 10, 30),
        lambda: om.config.set_visible_devices(gpus[0], "GPU"),
        lambda: om.config.set_memory_growth(gpus[1], True),
    ):
        with pytest.raises(RuntimeError, match="cannot be modified"):
            change()


@pytest.mark.parametrize("limits", [(None, None), (10, None), (0,), (-1,), (float("nan"),), ("1",)])
def test_a_split_without_limits_stores_nothing(gpus, limits):
    with pytest.raises(ValueError, match="memory limit"):
        split(gpus[0], *limits)
    assert om.config.get_logical_device_configuration(gpus[0]) is None


def test_growth_must_agree_among_the_visible_whole_gpus(gpus):
    om.config.set_memory_growth(gpus[0], True)
    assert [om.config.get_memory_growth(gpu) for gpu in gpus] == [True, False]
    with pytest.raises(ValueError, match="cannot differ"):
        om.config.list_logical_devices()
    with pytest.raises(ValueError, match="cannot differ"), om.device("GPU:0"):
        torch.ones(1)
    om.config.set_visible_devices(gpus[0], "GPU")
    assert len(om.config.list_logical_devices("GPU")) == 1


def test_a_split_gpu_takes_no_growth(gpus):
    split(gpus[0], 10)
    with pytest.raises(ValueError, match="virtual devices"):
        om.config.set_memory_growth(gpus[0], True)
    om.config.set_memory_growth(gpus[1], True)
    assert len(om.config.list_logical_devices("GPU")) == 2


def test_hidden_gpus_stay_physical_and_can_be_shown_again(gpus):
    om.config.set_visible_devices([], "GPU")
    om.config.set_visible_devices(gpus[1], "GPU")
    assert len(om.config.list_physical_devices("GPU")) == 2
    assert len(om.config.list_logical_devices("GPU")) == 1
    om.reset()
    om.config.set_visible_devices([])
    assert [device.device_type for device in om.config.list_logical_devices()] == ["CPU"]


def test_a_limit_counts_live_memory_once_and_only_on_its_own_device(gpus):
    split(gpus[0], 4, 8)
    with om.device("GPU:0"):
        held = mebibytes(3)
        views = held.split(MIB)
        with pytest.raises(om.errors.ResourceExhaustedError, match="limit of 4 MiB"):
            mebibytes(2)[0].item()
    assert om.to(mebibytes(7), "GPU:1")[0].item() == 0
    del held
    with pytest.raises(om.errors.ResourceExhaustedError):
        om.to(mebibytes(2), "GPU:0")[0].item()
    del views
    assert om.to(mebibytes(4), "GPU:0")[0].item() == 0


def test_a_limit_holds_in_functions_and_for_the_objects_that_they_keep(gpus):
    split(gpus[0], 4)
    kept = om.create(lambda: [mebibytes(3)], device="GPU:0")
    with pytest.raises(om.errors.ResourceExhaustedError, match="memory limit"):
        om.remote_call(lambda: len(mebibytes(2)), target="GPU:0")
    om.remote_call(list.clear, kept, target="GPU:0")
    assert om.remote_call(lambda: len(mebibytes(2)), target="GPU:0") == 2 * MIB


def test_a_gpu_that_does_not_start_fails_its_ops_and_nothing_else(fresh, monkeypatch):
    def refuse():
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 100)
    monkeypatch.setattr("torch.cuda.init", refuse)
    om.to(torch.ones(1), "GPU:99")
    with pytest.raises(om.errors.FailedPreconditionError, match="the driver is too old"):
        om.async_wait()
    assert om.remote_call(abs, -1, target="CPU:0") == 1


@pytest.mark.parametrize(
    ("requested", "first", "indexes"),
    [
        ((), 0, [0, 1, 2]),
        ([("CPU", 1)], 0, []),
        ([("GPU", None)], 1, [1, 2, 0]),
        ([("GPU", 1)], 4, [1]),
    ],
)
def test_a_worker_offers_what_it_is_asked_for_or_what_it_finds(
    monkeypatch, requested, first, indexes
):
    pretend_gpus(monkeypatch, 3)
    monkeypatch.setattr(discovery.cuda, "start", lambda part: None)
    monkeypatch.setattr(xla_runtime, "is_installed", lambda: False)
    assert discovery.offer(requested, first) == (
        DevicePart("CPU"),
        *(DevicePart("GPU", i) for i in indexes),
    )
    with pytest.raises(om.errors.InvalidArgumentError, match="gpu:4, but this worker finds 3"):
        discovery.offer([("GPU", 4)])
