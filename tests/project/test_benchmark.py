"""The benchmark's ratios, tables and chart, on made-up samples."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import launching, run
from benchmarks.chart import chart
from benchmarks.entries import ENTRIES, FRUGAL, REUSING
from benchmarks.results import Results
from benchmarks.rows import BARE, COPY, GROWING, OURS, SSL, STREAM, TARGETS, UNITS
from benchmarks.tables import report
from opmesh_runtime.tensors import allocator


@pytest.fixture
def results():
    return Results(
        samples={
            "ops": {OURS: [36_000, 40_000, 44_000], "TensorFlow": [4000], "Monarch": [8000]},
            "call": {OURS: [400], "Ray": [1000], "Ray: Compiled Graph": [100], STREAM: [320]},
            "idle worker": {OURS: [300], BARE: [200]},
            "idle coordinator": {OURS: [60]},
        },
        missing={"ops": {"Ray": "it hung"}},
        versions={"torch": "2.13.0"},
        processors=["Some Processor, 2 cores"],
    )


def test_the_table_has_medians_spreads_ratios_and_absences(results):
    lines = report(results).splitlines()
    assert lines[0] == "| work | opmesh | TensorFlow | Ray | Monarch | floor | target | met |"
    assert lines[2].startswith(
        "| ops, per s | 40,000 ±5% | 4,000 [10.0] | missing | 8,000 [5.00] |"
    )
    assert "| 1,000 [2.50]; Compiled Graph: 100 [0.250] |" in lines[3]
    assert "- Ray is missing from ops: it hung" in lines
    assert "Processor: Some Processor, 2 cores. Versions: torch 2.13.0." in lines
    assert sum(line.startswith("| ---") for line in lines) == 1


@pytest.mark.parametrize(
    ("row", "samples", "ending"),
    [
        ("ops", {OURS: 40, "Ray": 2, "Monarch": 8}, "the fastest peer: 5.00 (Monarch) | **no** |"),
        ("call", {OURS: 100, "torch RPC": 250}, "≥ 2 times as fast as torch RPC: 2.50 | yes |"),
        ("call", {OURS: 100}, "| ≥ 2 times as fast as torch RPC | not measured |"),
        ("encrypted put", {OURS: 3, SSL: 4}, "≥ 0.8 times as fast as ssl socket: 0.750 | **no** |"),
        ("distilgpt2", {OURS: 11, "floor: local": 10}, "the cost of local: 1.10 | yes |"),
        ("idle worker", {OURS: 300, BARE: 200}, "| ≤ 80 MiB over import torch: 100 | **no** |"),
        ("idle CPU", {OURS: 0.5}, "| ≤ 1 % of a core: 0.500 | yes |"),
        ("hand-offs in a call", {OURS: 4}, "| 4.00 |  |  |"),
    ],
)
def test_each_kind_of_target_is_judged(row, samples, ending):
    results = Results({row: {system: [value] for system, value in samples.items()}})
    assert report(results).splitlines()[2].endswith(ending)


@pytest.mark.parametrize(
    ("others", "met"),
    [
        ({"torch RPC": [1], COPY: [9]}, "yes"),
        ({"torch RPC": [3], COPY: [4]}, "yes"),
        ({"torch RPC": [3], COPY: [9]}, "**no**"),
        ({COPY: [4]}, "yes"),
        ({COPY: [9]}, "not measured"),
    ],
)
def test_either_of_two_targets_is_enough(others, met):
    assert report(Results({"put": {OURS: [3], **others}})).splitlines()[2].endswith(f"| {met} |")


def test_a_new_failure_replaces_old_samples_and_new_samples_an_old_failure(results):
    results.update(Results({"ops": {"Ray": [20_000]}}, {"call": {OURS: "it failed"}}))
    assert results.speed("ops", "Ray") == 2
    assert results.speed("call", "Ray") is None
    assert results.missing == {"ops": {}, "call": {OURS: "it failed"}}


def test_the_chart_draws_wins_to_the_right_and_losses_to_the_left(results):
    svg = ElementTree.fromstring(chart(results))
    _, win, loss = svg.findall("{*}rect")
    loss_ends = float(loss.get("x")) + float(loss.get("width"))
    assert loss_ends == pytest.approx(float(win.get("x")), abs=0.2)
    assert {"5.00 (Monarch)", "0.250 (Ray: Compiled Graph)"} <= set(svg.itertext())


def test_saved_samples_are_shown_beside_a_peer_that_is_not_installed(results, tmp_path, capsys):
    saved = tmp_path / "samples.json"
    results.save(saved)
    arguments = ["--load", saved, "--only", "tensorflow", "--peers-python", tmp_path / "none"]
    assert run.main([*map(str, arguments), "--rows", "ops"]) == 0
    printed = capsys.readouterr().out
    assert "5.00 (Monarch)" in printed
    assert "TensorFlow is missing from ops: tensorflow-cpu is not installed" in printed


def test_rows_are_chosen_by_their_first_words(capsys):
    assert run.parse(["--rows", "step,call"]).rows == ["call", "step h=64", "step h=1024"]
    with pytest.raises(SystemExit):
        run.parse(["--rows", "stop"])
    assert "'stop' is none of: ops, round trip" in capsys.readouterr().err


def test_every_row_is_measured_for_opmesh_and_beside_whatever_its_targets_name():
    measured = {(row, entry.system) for entry in ENTRIES for row in entry.rows}
    assert {row for row, system in measured if system == OURS} == set(UNITS)
    named = {(row, target.against) for row, targets in TARGETS.items() for target in targets}
    assert set(TARGETS) <= set(UNITS)
    assert {pair for pair in named if pair[1] in {e.system for e in ENTRIES}} - measured == {
        ("distilgpt2", "floor: local")  # opmesh's own program measures it, in turns.
    }


def test_each_kind_of_growth_is_measured_in_processes_that_have_done_nothing_else():
    growing = [entry.rows for entry in ENTRIES if any("growth" in row for row in entry.rows)]
    assert sorted(growing) == sorted(
        (f"growth of {kind} in time", f"growth of {kind} in memory") for kind in GROWING
    )


def test_peers_get_the_allocator_settings_of_a_worker():
    assert int(REUSING["MALLOC_MMAP_THRESHOLD_"]) == allocator._REUSED_BYTES
    assert int(REUSING["MALLOC_ARENA_MAX"]) == allocator._ARENAS
    assert int(FRUGAL["MALLOC_MMAP_THRESHOLD_"]) == allocator._REUSED_WHEN_FRUGAL


def test_bytecodes_are_counted_in_a_thread_that_was_already_running():
    script = """
import threading
from benchmarks import bytecodes
def loop():
    go.wait()
    for _ in range(10_000):
        pass
go, thread = threading.Event(), threading.Thread(target=loop)
thread.start()
bytecodes.start()
go.set()
thread.join()
print(bytecodes.executed())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=launching.ROOT)
    assert 30_000 <= int(printed) < 45_000  # Three or four for each turn.


def test_delayed_rows_are_skipped_with_the_reason_where_no_link_can_be_delayed(monkeypatch, capsys):
    monkeypatch.setattr(launching, "_can_isolate", lambda: False)
    monkeypatch.setattr(launching, "_lack_of_delay", launching._lack_of_delay.__wrapped__)
    assert run.main(["--rows", "delayed step h=64", "--peers-python", sys.executable]) == 0
    printed = capsys.readouterr().out
    assert "| delayed step h=64, ms | skipped | skipped |" in printed
    assert "- DDP is skipped in delayed step h=64: a delayed link needs a network" in printed


def test_gpu_rows_are_skipped_with_the_reason_where_there_are_none(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launching._lack_of_gpus.cache_clear()
    assert run.main(["--rows", "gpu", "--peers-python", sys.executable]) == 0
    printed = capsys.readouterr().out
    assert "| GPU all-reduce 4 B, ms | skipped | skipped |" in printed
    assert "- DDP is skipped in GPU step h=64, GPU step h=1024: two GPUs are needed" in printed


def test_a_skip_leaves_the_samples_of_another_machine():
    row = "GPU step h=64"
    results = Results({row: {OURS: [1]}})
    results.update(Results(skipped={row: {OURS: "no GPU", "DDP": "no GPU"}}))
    assert "| GPU step h=64, ms | 1.00 | skipped |" in report(results)
    results.update(Results({row: {"DDP": [2]}}))
    assert "skipped" not in report(results)
