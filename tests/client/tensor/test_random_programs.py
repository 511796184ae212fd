"""Random programs give the values of plain PyTorch, and leave no handle behind."""

import gc

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opmesh as om
from opmesh._session import process
from tests.support import CPU1, DEVICE_TYPE, W0, W1, eventually, metric, split_cpu

pytestmark = pytest.mark.any_device

DEVICES = (W0, W1, CPU1)

# Every tensor is 4 by 4, so any step fits any tensors. Integers keep the comparison exact.
STEPS = {
    "add": lambda a, b: a + b,
    "product": lambda a, b: a @ b if DEVICE_TYPE != "GPU" else a * b,  # CUDA has none for integers.
    "where": lambda a, b: torch.where(a > b, a, 3),
    "masked sum": lambda a, b: b + a[a % 2 == 0].sum(),
    "transpose": lambda a, b: a.t(),
    "view": lambda a, b: a[:, :].detach(),
    "add in place": lambda a, b: a.add_(b.clone()),
    "write a row": lambda a, b: (a[1].copy_(b[:, 2] * 3), a)[1],
    "out": lambda a, b: torch.mul(b + 1, 5, out=a),
    "transpose in place": lambda a, b: a.detach().t_(),
}
IN_FUNCTIONS = ("add", "transpose", "add in place")
FUNCTIONS = {name: om.function(STEPS[name]) for name in IN_FUNCTIONS}

step = st.tuples(
    st.sampled_from([*STEPS, "copy", "copy", "drop", "hand over", "hand over", "call", "submit"]),
    st.integers(0, 99),
    st.integers(0, 99),
    st.sampled_from([None, *DEVICES]),
)


@pytest.fixture
def three_devices(services, fresh):
    split_cpu(2)
    om.connect(services.address, token=services.token)
    return services


def run(steps):
    executors = [om.Executor(a, s) for a in (False, True) for s in (True, False)]
    executor = executors[0]
    plain = [torch.arange(16).view(4, 4) * (index + 1) for index in range(3)]
    remote = [om.to(tensor, device) for tensor, device in zip(plain, DEVICES, strict=True)]
    for name, i, j, device in steps:
        a, b = i % len(plain), j % len(plain)
        with om.executor_scope(executor), om.device(device):
            if name == "hand over":
                executor = executors[i % len(executors)]
                continue
            if name == "drop":
                if len(plain) > 1:
                    del plain[a], remote[a]
                continue
            if name == "submit":
                FUNCTIONS["add in place"].submit(remote[a], remote[b])
                result = None
            elif name == "call":
                name = IN_FUNCTIONS[(i + j) % len(IN_FUNCTIONS)]
                result = FUNCTIONS[name](remote[a], remote[b])
            elif name == "copy":
                result = om.to(remote[a], device or W0)
            else:
                result = STEPS[name](remote[a], remote[b])
        expected = (
            plain[a].clone()
            if name == "copy"
            else STEPS.get(name, STEPS["add in place"])(plain[a], plain[b])
        )
        if result is not None:
            remote.append(result)
            plain.append(expected)
    assert [tensor.tolist() for tensor in remote] == [tensor.tolist() for tensor in plain]
    for executor in executors:
        executor.wait()


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(step, min_size=10, max_size=50))
def test_random_programs_equal_plain_pytorch_and_leak_nothing(three_devices, steps):
    gc.disable()  # Nothing may wait for the cycle collector.
    try:
        run(steps)
        table = process.client().context.table
        eventually(
            lambda: (
                not (
                    len(table) or any(metric(three_devices, w, "opmesh_handles") for w in (W0, W1))
                )
            ),
            20,
        )
    finally:
        gc.enable()
