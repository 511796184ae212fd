"""Functions that span devices: futures, gradients, callbacks and published names."""

import asyncio
import copy
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opmesh as om
from tests.stopping import worker_pid
from tests.support import HOST, W0, W1, W2, eventually, full, metric


def test_a_function_places_ops_calls_functions_and_uses_the_clients_variable(cluster):
    mine = om.Variable(10.0)
    inner = om.function(lambda x: (x + mine, worker_pid()))

    @om.function
    def outer():
        with om.device("CPU:0"):
            own = torch.ones(1)
        with om.device(W1):
            doubled = own * 2
        with om.device(W2):
            total, pid = inner(doubled)
        mine.assign_add(1)
        return [om.device_of(x) for x in (own, doubled, total, total + 1)], total, pid

    with om.device(W0):
        devices, total, pid = outer()
    assert devices == [full(W0), full(W1), full(W2), full(W0)]
    assert (om.device_of(total), total.item(), pid, mine.item()) == (
        full(W2),
        12,
        cluster.pid(W2),
        11,
    )


def test_a_function_may_call_itself(pair):
    @om.function
    def countdown(n):
        with om.device(pair[n % 2]):
            return n and n + countdown(n - 1)

    assert countdown(6) == 21


def test_a_pending_future_arrives_as_its_result(pair):
    gate = om.FIFOQueue(1)
    with om.device(pair[0]):
        first = om.function(lambda: {"x": torch.ones(2) * gate.dequeue()}).submit()
    with om.device(pair[1]):
        second = om.function(lambda items: items[0]["x"] + 1).submit([first])
    assert om.wait([first, second], timeout=0.01) == ([], [first, second])
    gate.enqueue(3)
    first.result()["x"].zero_()
    assert om.fetch(second).tolist() == [4, 4]
    assert om.wait([second, first], num_returns=2) == ([second, first], [])


def test_a_failed_future_fails_what_it_is_passed_to_and_is_told_once(pair):
    with om.device(pair[0]):
        first = om.function(lambda: 1 / 0).submit()
    with om.device(pair[1]):
        second = om.function(lambda x: x).submit(first)
    with pytest.raises(ZeroDivisionError):
        second.result()
    om.async_wait()


def test_futures_can_be_awaited_and_call_back(pair):
    square, called = om.function(lambda x: x * x), threading.Event()

    async def main():
        with om.device(pair[0]):
            futures = [square.submit(n) for n in range(3)]
        futures[2].add_done_callback(
            lambda f: om.remote_call(abs, f.result(), target=pair[0]) and called.set()
        )
        return await asyncio.gather(*futures)

    assert asyncio.run(main()) == [0, 1, 4]
    assert called.wait(60)


@pytest.mark.parametrize("kind", ["local", "at home", "elsewhere", "variable", "captured variable"])
def test_gradients_flow_through_a_call(pair, kind):
    with om.device(None if kind == "local" else pair[kind != "at home"]):
        v = om.Variable(1.0) if "variable" in kind else torch.ones((), requires_grad=True)
    with om.device(pair[0]):
        if kind == "captured variable":
            y = om.function(lambda: v.read_value() * v)()
        else:
            y, whole, text = om.function(lambda t: (t * t, t.long(), "x"))(v)
            assert (whole.requires_grad, text) == (False, "x")
    y.backward()
    assert (v.grad.item(), om.device_of(v.grad)) == (2, om.device_of(v))


@pytest.mark.parametrize("moved", [False, True])
def test_gradients_reach_the_parameters_of_a_module_argument(pair, moved):
    local = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    model, x = copy.deepcopy(local), torch.randn(4, 3)
    forward = om.function(lambda module, value: module(value))
    with om.device(pair[0]):
        hidden = forward.submit(om.to(model[:2], pair[0]) if moved else model[:2], x)
    with om.device(pair[1]):
        y = forward(model[2], hidden)
    y.sum().backward()
    local(x).sum().backward()
    assert_close(
        om.fetch([p.grad for p in model.parameters()]), [p.grad for p in local.parameters()]
    )


def test_what_was_kept_for_backward_is_freed_with_the_result(cluster):
    x = torch.ones(1000, requires_grad=True)
    with om.device(W0):
        y = om.function(lambda t: t.exp().sum())(x)
        with torch.no_grad():
            z = om.function(lambda t: t.exp().sum())(x)
    eventually(lambda: metric(cluster, W0, "opmesh_handles") == 3)
    del y
    eventually(lambda: metric(cluster, W0, "opmesh_handles") == 1)
    assert not z.requires_grad


@pytest.mark.parametrize("from_function", [False, True])
def test_gradients_flow_through_a_py_function(pair, from_function):
    square = om.py_function(lambda t: t * t)
    x = om.to(torch.tensor(3.0), pair[0]).requires_grad_()
    with om.device(pair[0]):
        y = om.function(lambda t: square(t))(x) if from_function else square(x)
    y.backward()
    assert (om.device_of(y), x.grad.item()) == (pair[0], 6)


def test_a_callback_runs_in_the_client_and_never_waits_for_its_caller(pair):
    seen = []
    with om.device(pair[0]):
        v, shared = om.Variable(2.0), torch.zeros(())

    @om.py_function(out_dtypes=torch.float64)
    def add_one(value):
        seen.append((os.getpid(), shared.item()))
        return value + 1

    caller = om.function(lambda variable, _: add_one(variable))
    with om.executor_scope(om.Executor(enable_async=True)), om.device(pair[0]):
        shared += 1
        future = caller.submit(v, shared)
        shared += 1
    result = future.result()
    assert (result.item(), result.dtype, om.device_of(result)) == (3, torch.float64, pair[0])
    assert (seen, shared.item()) == ([(os.getpid(), 1)], 2)


def test_a_callback_returns_one_value_or_several_or_none(pair):
    several = om.py_function(lambda: (1, [2.5, 3]), out_dtypes=[torch.int32, torch.float16])
    nothing = om.py_function(lambda: None)
    wrong = om.py_function(lambda: (1, 2), out_dtypes=[torch.int32])
    with om.device(pair[0]):
        (a, b), none = om.function(lambda: (several(), nothing()))()
        with pytest.raises(om.errors.InvalidArgumentError, match="2 values"):
            om.function(wrong)()
    assert (a.dtype, b.dtype, b.tolist(), none) == (torch.int32, torch.float16, [2.5, 3], None)


def test_a_callback_takes_futures_and_any_keyword_and_converts_numpys_numbers(pair):
    double = om.py_function(lambda self: np.float32(2 * self["x"].item()), out_dtypes=torch.int32)
    with om.device(pair[0]):
        result = double(self={"x": om.function(lambda self: torch.tensor(self)).submit(self=2.0)})
    assert (result.dtype, result.item()) == (torch.int32, 4)


def test_a_worker_that_the_client_never_dialled_reaches_it_though_it_listens_nowhere(cluster):
    import psutil

    where = om.py_function(os.getpid)
    assert om.remote_call(lambda: om.remote_call(where, target=W2), target=W0) == os.getpid()
    assert not [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]


def test_a_published_function_is_called_by_name(pair):
    with om.device(pair[1]):
        total = om.Variable(0)
    om.publish("multiply", lambda a, b: a * b, device=pair[0])
    om.publish("add", lambda: total.assign_add(2), device=pair[0])
    assert om.lookup("multiply", device=pair[0])(2, b=3) == 6
    add = om.lookup("add", device=pair[0])
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda _: add(), range(10)))
    assert total.item() == 20
    assert (om.published(pair[0]), om.published(pair[1])) == (["add", "multiply"], [])
    with pytest.raises(om.errors.AlreadyExistsError, match="multiply"):
        om.publish("multiply", max, device=pair[0])
    with pytest.raises(om.errors.NotFoundError, match="divide"):
        om.lookup("divide", device=pair[0])


OTHER_CLIENTS = """
import sys, grpc, torch, opmesh as om
from opmesh_protos.v1 import tensor_pb2, worker_pb2, worker_pb2_grpc

address, token, worker = sys.argv[1:]
with om.connect(address, token=token):
    x = om.to(torch.tensor(2), "/job:worker/task:1")
    print(om.lookup("multiply", device="/job:worker/task:0")(x, 3).item())
with grpc.insecure_channel(worker, [("grpc.enable_http_proxy", 0)]) as channel:
    args = [tensor_pb2.Value(integer=2), tensor_pb2.Value(integer=3)]
    request = worker_pb2.RemoteCallRequest(function="multiply", args=args)
    metadata = [("authorization", f"Bearer {token}")]
    print(worker_pb2_grpc.WorkerStub(channel).RemoteCall(request, metadata=metadata).result.integer)
"""


def test_other_clients_and_plain_stubs_call_it_until_its_publisher_leaves(cluster):
    calls = om.Variable(0)
    om.publish("multiply", lambda a, b: (calls.assign_add(1), a * b)[1], device=W0)
    worker = om.to(torch.ones(1), W0)._handle.device.peer.link.peer.address
    command = [sys.executable, "-c", OTHER_CLIENTS, cluster.address, cluster.token, worker]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr, calls.item(), om.device_of(calls)) == ("6\n6\n", "", 2, HOST)
    om.reset()
    om.connect(cluster.address, token=cluster.token)
    eventually(lambda: om.published(W0) == [])
