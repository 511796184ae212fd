"""om.trace: what the timeline holds, and that it is valid and on one clock."""

import json
import threading
import time
from collections import defaultdict

import pytest
import torch

import opmesh as om
from opmesh._session.ambient import current_client
from opmesh_runtime.tracing import recorder

W0, W1, W2 = (f"/job:worker/task:{index}" for index in range(3))


class Timeline:
    """Reads a file, and checks what a viewer needs of it."""

    def __init__(self, path):
        document = json.loads(path.read_text())
        events, self.notes = document["traceEvents"], document["otherData"]["notes"]
        assert all({"ph", "name", "pid", "tid", "ts"} <= set(event) for event in events)
        assert sorted(e["name"] for e in events if e["ph"] == "i") == sorted(self.notes)
        processes = {e["pid"]: e["args"] for e in events if e["name"] == "process_name"}
        rows = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.tasks = {args["name"]: args for args in processes.values()}
        self.spans = [event for event in events if event["ph"] == "X"]
        stacks = defaultdict(list)
        for span in self.spans:
            assert span["ts"] >= 0
            assert span["dur"] >= 0
            span.update(task=processes[span["pid"]]["name"], row=rows[span["tid"]])
            start, stack = round(span["ts"] * 1e3), stacks[span["tid"]]
            end = start + round(span["dur"] * 1e3)
            while stack and stack[-1] <= start:
                stack.pop()
            assert not stack or end <= stack[-1], f"{span} overlaps another without nesting"
            stack.append(end)

    def find(self, name, task=None):
        named = (span for span in self.spans if span["name"].endswith(name))
        return [s for s in named if not s["name"].startswith("wait") and task in (None, s["task"])]

    def waits(self, text):
        return [span for span in self.spans if span["cat"] == "wait" and text in span["name"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_ops_copies_collectives_and_waits(cluster, path):
    with om.device(W0):
        torch.zeros(1).sin().item()
    with om.trace(path):
        x = om.to(torch.ones(8, 8), W0)
        y = om.to(x @ x, W1)
        om.fetch(om.all_reduce([x, y])[1])
        y.nonzero()
        y.cos()
    timeline = Timeline(path)
    assert list(timeline.tasks) == ["client", W0, W1]
    assert not timeline.notes
    assert not timeline.find("aten::sin")
    assert [(s["task"], s["row"]) for s in timeline.find("aten::mm")] == [(W0, "CPU:0 lane 1")]
    assert timeline.find("aten::nonzero", W1)
    assert timeline.find("aten::cos", W1)
    for name, task in [("put", W0), ("send", W0), ("receive", W1), ("fetch", W1)]:
        assert timeline.find(name, task)[0]["args"]["bytes"] == 256
    first, second = timeline.find("all_reduce")
    assert first["args"] == second["args"]
    assert (first["args"]["bytes"], first["args"]["group_size"]) == (256, 2)
    assert {span["row"] for span in timeline.waits("at test_trace.py:")} == {"MainThread"}


def test_a_call_lies_inside_its_wait_although_the_workers_clock_differs(cluster, path):
    def set_clock(ahead):
        recorder.now = lambda: time.perf_counter_ns() + ahead

    def nap():
        time.sleep(0.05)

    with om.device(W0):
        om.function(set_clock)(3600 * 10**9)
        try:
            with om.trace(path):
                om.function(nap)()
        finally:
            om.function(set_clock)(0)
    timeline = Timeline(path)
    [call], [wait] = timeline.find("nap", W0), timeline.waits("nap")
    error = timeline.tasks[W0]["clock_error_us"]
    assert timeline.tasks[W0]["clock_offset_us"] == pytest.approx(3600e6, abs=error)
    assert call["dur"] >= 50e3
    assert wait["ts"] - error <= call["ts"]
    assert call["ts"] + call["dur"] <= wait["ts"] + wait["dur"] + error


def test_nested_calls_reach_workers_that_the_client_never_dialled(cluster, path):
    def inner():
        pass

    def outer():
        with om.device(W2):
            om.function(inner)()

    for _ in range(2):  # First over new links, then over those that are there.
        with om.trace(path), om.device(W0):
            om.function(outer)()
        timeline = Timeline(path)
        assert len(timeline.find("outer", W0)) == len(timeline.find("inner", W2)) == 1
        assert [span["task"] for span in timeline.waits("inner")] == [W0]


def test_a_strategys_runs_with_no_cluster(fresh, path):
    [cpu] = om.config.list_physical_devices("CPU")
    om.config.set_logical_device_configuration(cpu, [om.config.LogicalDeviceConfiguration()] * 2)
    strategy = om.MirroredStrategy(["CPU:0", "CPU:1"])
    model = strategy.replicate(torch.nn.Linear(2, 2))

    def step(model):
        model(torch.ones(1, 2)).sum().backward()

    with om.trace(path):
        strategy.run(step, model)
    timeline = Timeline(path)
    assert list(timeline.tasks) == ["client"]
    assert [span["row"][:5] for span in timeline.find("step")] == ["CPU:0", "CPU:1"]
    assert timeline.find("all_reduce")


def test_failures_are_left_to_be_reported_and_the_file_is_written(cluster, path):
    def broken():
        raise ValueError("broken on purpose")

    def traced():
        with om.trace(path), om.device(W0):
            futures.append(om.function(broken).submit())
            raise KeyError

    futures = []
    with pytest.raises(KeyError):
        traced()
    timeline = Timeline(path)
    assert timeline.notes == ["The traced block raised KeyError."]
    assert "broken on purpose" in timeline.find("broken", W0)[0]["args"]["error"]
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(ValueError, match="broken on purpose"):
        om.async_wait()


def test_a_full_buffer_says_what_it_dropped(cluster, path, monkeypatch):
    monkeypatch.setattr("opmesh._tracing.timeline._LIMIT", 10)
    x = om.to(torch.ones(1), W0)
    om.async_wait()
    with om.trace(path):
        for _ in range(25):
            x.neg_()
    timeline = Timeline(path)
    assert len(timeline.find("aten::neg_")) == 10
    assert timeline.notes == [f"The buffer of {W0} was full, so it dropped its last 15 spans."]


def test_closing_the_context_keeps_the_workers_spans(cluster, path):
    with om.trace(path):
        om.to(torch.ones(1), W0).neg()
        om.reset()
    assert Timeline(path).find("aten::neg", W0)


def test_overlapping_and_unfinished_calls(fresh, path):
    queue = om.FIFOQueue(2)
    threads = [threading.Thread(target=queue.dequeue, daemon=True) for _ in range(2)]
    with om.trace(path):
        for thread in threads:
            thread.start()
        own = current_client().context.recorder
        while sum(span[2] == "call" for span in own._open.copy().values()) < 2:
            time.sleep(0.01)
    for _ in threads:
        queue.enqueue(torch.ones(1))
    for thread in threads:
        thread.join()
    calls = [s for s in Timeline(path).spans if s["cat"] == "call" and "unfinished" in s["args"]]
    assert len({span["tid"] for span in calls}) == 2


def test_misuse_fails_at_entry(fresh, path):
    def enter(target):
        with om.trace(target):
            pytest.fail("The block ran.")

    for bad, error in [(path / "x", FileNotFoundError), (path.parent, IsADirectoryError)]:
        with pytest.raises(error, match=r"om\.trace cannot write"):
            enter(bad)
    with pytest.raises(TypeError, match="path of a file"):
        enter(3)
    with pytest.raises(om.errors.FailedPreconditionError, match="inside a function"):
        om.remote_call(lambda: om.trace("unused").__enter__(), target="CPU:0")
    with om.trace(path), pytest.raises(om.errors.FailedPreconditionError, match="already"):
        enter(path.with_name("other.json"))
    assert list(path.parent.iterdir()) == [path]


def test_a_worker_joins_and_another_is_lost(fresh, path):
    def inner():
        pass

    def outer(task):
        with om.device(task):
            om.function(inner)()

    with om.local_cluster(workers=1) as cluster, om.trace(path):
        joined = cluster.add_worker()
        with om.device(W0):
            om.function(outer)(joined)
        cluster.kill(W0)
    timeline = Timeline(path)
    assert timeline.find("inner", W1)
    [note] = timeline.notes
    assert note.startswith(f"The spans of {W0} are missing")
