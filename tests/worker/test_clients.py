"""Two clients on one cluster: what keeps them apart, and what they can still share."""

import ctypes
import os
import random
import secrets
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import opmesh as om
from opmesh._cluster.processes import environment
from opmesh._session import process
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import clock
from tests.other_client import OtherClient
from tests.support import W0, W1, eventually, metric


@pytest.fixture(scope="module")
def other_process(services):
    client = OtherClient(environment(services.token, 1) | {"OPMESH_ADDRESS": services.address})
    yield client
    client.close()


@pytest.fixture
def other(other_process):
    """Another client, which is not connected yet."""
    yield other_process
    other_process.run(lambda kept: vars(kept).clear() or om.reset())


def connect(kept, namespace=None):
    om.connect(namespace=namespace)


def segfault():
    ctypes.string_at(0)


def test_one_clients_settings_modules_and_process_group_do_not_reach_another(cluster, other):
    def meddle():
        torch.set_default_dtype(torch.bfloat16)
        torch.set_float32_matmul_precision("medium")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        os.environ["LEFT_BEHIND"], sys.modules["left_behind"] = "1", sys
        os.chdir("/")

    def look():
        settings = torch.tensor(1.001).item(), torch.get_float32_matmul_precision()
        left = "LEFT_BEHIND" in os.environ or "left_behind" in sys.modules
        return *settings, dist.is_initialized(), left, os.getcwd()

    before = om.remote_call(look, target=W0)
    other.run(connect)
    other.run(lambda _: om.remote_call(meddle, target=W0))
    assert other.run(lambda _: om.remote_call(look, target=W0))[2:] == (True, True, "/")
    assert om.remote_call(look, target=W0) == before == look()
    other.run(lambda _: (om.reset(), connect(None)))
    assert other.run(lambda _: om.remote_call(look, target=W0)) == before


def test_another_clients_draws_leave_a_seeded_stream_alone(cluster, other):
    def draws(meanwhile):
        om.manual_seed(1)
        first = om.remote_call(lambda: torch.rand(2).tolist(), target=W0)
        meanwhile()
        return first, om.remote_call(lambda: torch.rand(2).tolist(), target=W0)

    def drop_out(kept):
        om.manual_seed(2)
        om.remote_call(lambda: torch.nn.functional.dropout(torch.ones(9)), target=W0)

    other.run(connect)
    assert draws(lambda: other.run(drop_out)) == draws(lambda: None)


def test_processes_forked_from_one_template_draw_differently(services, fresh):
    def draw():
        return torch.rand(2).tolist(), np.random.rand(), random.random()

    draws = []
    for _ in range(2):
        with om.connect(services.address, token=services.token):
            draws.append(om.remote_call(draw, target=W0))
    assert all(first != second for first, second in zip(*draws, strict=True))


def test_a_crash_is_one_clients_loss(cluster, other):
    def crash(kept):
        with pytest.raises(om.errors.UnavailableError, match="SIGSEGV"):
            om.remote_call(segfault, target=W0)

    mine, pid = om.to(torch.ones(2), W0), om.remote_call(os.getpid, target=W0)
    theirs = om.to(mine, W1)
    assert om.all_reduce([mine, theirs])[0].tolist() == [2, 2]
    version, crashes = om.get_server_def().version, "opmesh_context_crashes_total"
    before = metric(cluster, W0, crashes)
    other.run(connect)
    other.run(crash)
    assert om.all_reduce([mine, theirs])[0].tolist() == [2, 2]
    assert (om.remote_call(os.getpid, target=W0), om.get_server_def().version) == (pid, version)
    assert metric(cluster, W0, crashes) == before + 1


def test_another_clients_published_function_works_like_ones_own(cluster, other, capfd):
    def publish(kept):
        def scale(x, log):
            print("scaling")
            log.add_(1)
            if x.numel() == 0:
                raise KeyError("empty")
            return {"y": 3 * x * x, "pid": os.getpid()}

        om.publish("scale", scale, device=W0)
        om.publish("segfault", segfault, device=W0)
        return om.remote_call(os.getpid, target=W0)

    other.run(connect)
    pid, scale = other.run(publish), om.lookup("scale", device=W0)
    x, log = torch.tensor([1.0, 2.0], requires_grad=True), om.to(torch.zeros(1), W0)
    result = scale(x, log)
    result["y"].sum().backward()
    assert (result["pid"], x.grad.tolist(), log.item()) == (pid, [6, 12], 1)
    assert capfd.readouterr().out == f"[{W0}] scaling\n"
    with pytest.raises(KeyError, match="empty"):
        scale(torch.ones(0), log)
    with pytest.raises(om.errors.AlreadyExistsError):
        om.publish("scale", abs, device=W0)

    with pytest.raises(
        om.errors.NotFoundError, match=r"no longer published.*running segfault.*\)\.$"
    ):
        om.lookup("segfault", device=W0)()
    assert (om.published(W0), result["y"].tolist()) == ([], [3, 12])
    om.publish("scale", lambda *_: "mine", device=W0)
    assert scale() == "mine"


def reduce_on(task, value, instance_key):
    with om.device(task):
        return om.collective.all_reduce(torch.tensor([value]), 2, 7, instance_key, timeout=60)


@pytest.mark.parametrize(("mine", "theirs"), [(W0, W1), (W1, W0)], ids=["leader", "follower"])
def test_a_client_takes_over_a_closed_ones_place_in_a_shared_group(
    services, fresh, other, mine, theirs
):
    namespace = f"shared-{secrets.token_hex(8)}"
    om.connect(services.address, token=services.token, namespace=namespace)
    for turn in range(2):
        total = reduce_on(mine, 1, turn)
        other.run(connect, namespace)
        assert other.run(lambda _, turn=turn: reduce_on(theirs, 10, turn).item()) == 11
        other.run(lambda _: om.reset())
        assert total.item() == 11


def test_a_crash_breaks_a_shared_group_until_it_is_reset(services, fresh, other):
    def crash(kept):
        with pytest.raises(om.errors.UnavailableError):
            om.remote_call(segfault, target=W1)

    def both(key):
        total = reduce_on(W0, 1, key)
        return other.run(lambda _: reduce_on(W1, 10, key).item()), total.item()

    namespace = f"shared-{secrets.token_hex(8)}"
    om.connect(services.address, token=services.token, namespace=namespace)
    other.run(connect, namespace)
    assert both(1) == (11, 11)
    waiting = reduce_on(W0, 1, 2)
    other.run(crash)
    with pytest.raises(om.errors.UnavailableError, match="SIGSEGV") as raised:
        waiting.item()
    assert raised.value.task == W1
    om.collective.reset()
    other.run(lambda _: om.collective.reset())
    assert both(3) == (11, 11)


def test_counters_keep_what_a_client_that_has_closed_has_counted(cluster):
    before = metric(cluster, W0, "opmesh_call_duration_seconds_count")
    pid = om.remote_call(os.getpid, target=W0)
    om.reset()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert metric(cluster, W0, "opmesh_call_duration_seconds_count") == before + 1


def test_a_name_that_is_published_anew_outlasts_its_last_publisher(services, fresh, other):
    def publish(kept):
        om.connect(namespace="lingering")  # Its process outlasts its names by a moment.
        om.publish("who", lambda: "theirs", device=W0)
        return om.remote_call(os.getpid, target=W0)

    om.connect(services.address, token=services.token)
    pid, who = other.run(publish), om.lookup("who", device=W0)
    assert who() == "theirs"
    other.run(lambda _: om.reset())
    eventually(lambda: not om.published(W0))
    om.publish("who", lambda: "mine", device=W0)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert who() == "mine"


def test_a_worker_that_is_first_used_during_a_pause_hears_of_it(cluster):
    context = process.client().context
    pause = worker_pb2.Pause(client=context.id, serial=1, seconds=60, namespace=context.namespace)
    context.learn_pause(pause)
    assert om.remote_call(lambda: [each[0] for each in clock.pauses()], target=W0) == [context.id]
