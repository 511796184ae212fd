"""What surrounds a body on an accelerator, with stand-ins for GPUs."""

import sys
import threading
import types

import pytest
import torch

import opmesh as om
from opmesh._execution.default_device import body_scope
from opmesh._session import call_context
from opmesh_runtime.devices.device import Accelerator
from tests.runtime.devices.lagging import LaggingDevice, pretend_gpus

pytestmark = pytest.mark.usefixtures("fresh", "two_gpus")


@pytest.fixture
def two_gpus(monkeypatch):
    pretend_gpus(monkeypatch, 2)


@pytest.fixture
def shared(monkeypatch):
    """A module through which a body in this process reaches the test."""
    module = types.ModuleType("shared_with_body")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_a_cancellation_interrupts_a_body_that_is_inside_an_op(shared):
    shared.entered, shared.ended, shared.go = (threading.Event() for _ in range(3))

    def body():
        shared = sys.modules["shared_with_body"]

        def slow(value):
            shared.entered.set()
            while not shared.go.wait(0.01):
                pass
            return value

        try:
            torch.ones(1, device="cpu").apply_(slow)
        except om.errors.CancelledError:
            shared.ended.set()

    with om.device("GPU:0"):
        future = om.function(body).submit()
    try:
        assert shared.entered.wait(30)
        future.cancel()
        assert shared.ended.wait(30)
    finally:
        shared.go.set()


def test_a_compiled_function_is_one_graph_in_every_call(shared):
    shared.graphs = []

    def keep(graph, inputs):
        shared.graphs.append(graph)
        return graph

    shared.step = torch.compile(lambda x: x.sin() + torch.ones(2), backend=keep, fullgraph=True)
    for _ in range(2):
        step = lambda x: sys.modules["shared_with_body"].step(x)  # noqa: E731
        assert om.remote_call(step, torch.zeros(2), target="GPU:0").tolist() == [1, 1]
    assert len(shared.graphs) == 1


def test_an_argument_that_does_not_fit_is_out_of_memory(monkeypatch):
    def adopt(self, tensor):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(LaggingDevice, "adopt", adopt)
    with pytest.raises(om.errors.ResourceExhaustedError, match="GPU:1"):
        om.remote_call(torch.neg, torch.ones(2), target="GPU:1")


def test_a_memory_limit_passes_over_tensors_that_have_no_storage():
    gpu = om.config.list_physical_devices("GPU")[0]
    om.config.set_logical_device_configuration(gpu, [om.config.LogicalDeviceConfiguration(1)])
    rows = om.remote_call(lambda: torch.vmap(torch.sum)(torch.ones(2, 3)), target="GPU:0")
    assert rows.tolist() == [3, 3]


def test_factories_use_the_device_except_in_optimizers_and_loaders(monkeypatch):
    def place(self, name, part, whole):
        Accelerator.__init__(self, name, part, whole)
        self.torch_device = torch.device("meta")

    def body():
        weight = torch.ones(1, requires_grad=True)
        weight.grad, optimizer = torch.ones(1), torch.optim.RMSprop([weight])
        # A published function's body is inside another's, so a call passes two modes.
        with body_scope(call_context.current_body.get()):
            optimizer.step()
            nested = torch.ones(1)
        batch = next(iter(torch.utils.data.DataLoader([1.0])))
        return [t.device.type for t in (weight, nested, optimizer.state[weight]["step"], batch)]

    monkeypatch.setattr(LaggingDevice, "__init__", place)
    monkeypatch.setattr(LaggingDevice, "new_generator", lambda self: torch.Generator())
    assert om.remote_call(body, target="GPU:0") == ["meta", "meta", "cpu", "cpu"]
