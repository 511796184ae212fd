"""`opmesh status` and `opmesh evict`, against a real cluster."""

import json
import signal
import socket
import time

import pytest
import torch

import opmesh as om
from tests.client.cli.harness import Shell
from tests.coordinator.harness import PATIENCE, TOKEN, Coordinator
from tests.support import W0, W1, W2, eventually, full, metric


@pytest.fixture
def shell(services):
    return Shell(services.address, services.token)


def reduce_on(task, instance_key):
    with om.device(task):
        return om.collective.all_reduce(torch.ones(2), 2, 20, instance_key)


def test_status_shows_who_is_waiting_for_whom(cluster, shell):
    def wait_in(stage):
        def look():
            waits = shell.json("status")["waits"]
            return [wait for wait in waits if wait["stage"] == stage]

        [wait] = eventually(look)
        return wait

    first = reduce_on(W0, 1)
    forming = wait_in("forming")
    assert (forming["joined"], forming["group_size"], forming["waiting"]) == (1, 2, [full(W0)])
    assert reduce_on(W1, 1).tolist() == first.tolist() == [2, 2]

    second = reduce_on(W0, 2)
    assert [absent["device"] for absent in wait_in("agreeing")["absent"]] == [full(W1)]
    page = eventually(lambda: "has not issued it" in (page := shell.run("status")) and page)
    assert "all_reduce (group 20, instance 2)" in page
    assert f"waiting: {full(W0)}\n  absent:  {full(W1)}" in page
    assert ["20", "2", "formed"] in [row[:1] + row[2:4] for row in map(str.split, page.split("\n"))]
    assert reduce_on(W1, 2).tolist() == second.tolist() == [2, 2]


@pytest.mark.slow
def test_status_shows_the_stacks_of_long_calls(cluster, shell):
    def spin():
        while True:
            pass

    def looping():
        spin()

    def waiting():
        queue.dequeue()

    def asleep():
        time.sleep(3600)

    def long_calls(cancelled=False):
        calls = shell.json("status")["calls"]
        return [call for call in calls if call["name"].endswith("(cancelled)") == cancelled]

    with om.device(W2):
        queue = om.FIFOQueue(1)
    with om.device(W0):
        futures = [om.function(looping).submit()]
    with om.device(W1):
        futures.append(om.function(waiting).submit())
    with om.device(W2):
        futures.append(om.function(asleep).submit())
    try:
        calls = eventually(lambda: len(calls := long_calls()) == 4 and calls)
        page = shell.run("status")
    finally:
        for future in futures:
            future.cancel()
    by_device = {call["device"]: call for call in calls}
    first, second = by_device[full(W0)], by_device[full(W1)]
    assert "looping" in first["name"] and first["running"] >= 5
    frames = [line.split()[-1] for line in first["stack"] if line.startswith("  File")]
    assert frames == ["looping", "spin"] and "opmesh:" not in first["stack"][-1]
    assert second["stack"][1].strip() == "queue.dequeue()"
    assert second["stack"][2].startswith("  Inside opmesh: FIFOQueue.dequeue")
    assert f"waiting on {full(W1)} in context {second['context']} has been running for" in page
    assert "\n".join(second["stack"]) in page
    eventually(lambda: not long_calls())
    assert any("asleep" in call["name"] for call in long_calls(cancelled=True))


def test_evicting_a_client_frees_its_memory_and_tells_it_why(cluster, shell):
    with om.device(W2):
        held = torch.ones(2**20)
    om.async_wait()
    [context] = eventually(
        lambda: [c for c in shell.json("status")["contexts"] if c["bytes"] == 4 * 2**20]
    )
    assert (context["state"], context["handles"], context["lease"]) == ("connected", 1, 60)
    assert context["id"] in shell.refusal("evict", "nobody")
    before = metric(cluster, W2, "opmesh_handle_bytes")
    assert held.tolist()[0] == 1

    assert f"Evicted {context['id']}" in shell.run("evict", context["id"][:10])
    eventually(lambda: metric(cluster, W2, "opmesh_handle_bytes") <= before - context["bytes"])
    with pytest.raises(om.errors.FailedPreconditionError, match=r"has ended.*om\.reset"):
        held.sum().item()
    om.reset()
    om.connect(cluster.address, token=cluster.token)
    with om.device(W2):
        assert torch.ones(2).sum().item() == 2


def test_a_watch_outlasts_the_coordinator_and_ends_quietly():
    coordinator = Coordinator()
    shell = Shell(coordinator.address, TOKEN)
    try:
        with (
            shell.start("status", "--watch", "--json") as watch,
            shell.start("status", "--watch") as piped,
        ):
            assert coordinator.address in piped.stdout.readline()
            piped.stdout.close()
            assert json.loads(watch.stdout.readline())["tasks"] == []
            coordinator.close()
            eventually(lambda: "error" in json.loads(watch.stdout.readline()))
            coordinator.start()
            eventually(lambda: "tasks" in json.loads(watch.stdout.readline()))
            watch.send_signal(signal.SIGINT)
            assert (watch.wait(PATIENCE), watch.stderr.read()) == (130, "")
            assert (piped.wait(PATIENCE), piped.stderr.read()) == (141, "")
    finally:
        coordinator.close()


def test_the_cluster_is_found_by_flags_or_the_reason_is_given(services, shell, tmp_path):
    (tmp_path / "token").write_text(f"{services.token}\r\n")
    flags = ("--address", f"grpc://{services.address}", "--token-file", tmp_path / "token")
    tasks = Shell("not an address", "wrong").json("status", *flags)["tasks"]
    assert [(task["name"], task["devices"]) for task in tasks] == [
        (task, [full(task)]) for task in (W0, W1, W2)
    ]
    assert "OPMESH_ADDRESS" in Shell().refusal("status", code=2)
    assert "no port" in shell.refusal("status", "--address=head", code=2)
    assert "refused the token" in Shell(services.address, "wrong").refusal("evict", "1")
    assert "not an opmesh coordinator" in shell.refusal("status", "--address", tasks[0]["address"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"Cannot reach the coordinator at {address}" in Shell(address).refusal("status")
