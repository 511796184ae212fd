"""Runs one entry in namespaces of its own, and collects what it reports."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.entries import Entry
from benchmarks.measuring import MARK, PLAN_VARIABLE, Plan
from benchmarks.results import AFTERWARDS, Results
from benchmarks.rows import work_of

ROOT = Path(__file__).resolve().parent.parent

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or else a restart might include compiling.
}
# The entry decides these, whatever the caller's environment says.
_NOT_INHERITED = ("MALLOC_", "GLIBC_TUNABLES", "THP_", "OPMESH_SHARED_MEMORY", "OPMESH_TLS")
# Some peers listen on every interface, or look for an outside address, so they get only loopback.
# With process ids of its own, whatever a contestant starts ends with it.
_ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "-"),
]


def launch(entry: Entry, python: str, seconds: float, quick: bool, timeout: float) -> Results:
    """What the entry measured, and why anything is missing."""
    results = Results()
    works = {row: work_of(row) for row in entry.rows}
    plan = Plan(entry.system, list(works.values()), seconds, quick, entry.device, entry.delay)
    package = entry.package or "opmesh"
    failure: str | None
    if (version := _version(python, package)) is None:
        output, failure = "", f"{package} is not installed"
    elif reason := _reason_to_skip(entry, python):
        return Results(skipped={row: {entry.system: reason} for row in entry.rows})
    elif entry.package and not _can_isolate():
        output, failure = "", "peers need a network namespace, and `unshare` cannot make one here"
    else:
        results.versions = {"Python": platform.python_version(), package: version}
        if not entry.package and (torch := _version(python, "torch")):
            results.versions["torch"] = torch
        results.processors = [_processor()]
        output, failure = _run(entry, python, plan, timeout)
    for line in output.splitlines():
        if line.startswith(MARK):
            work, system, samples = json.loads(line.removeprefix(MARK))
            for row in entry.rows:
                if works[row] == work:
                    results.samples.setdefault(row, {})[system] = samples
    for row in entry.rows:
        if entry.system not in results.samples.get(row, {}):
            results.missing.setdefault(row, {})[entry.system] = failure or "it reported nothing"
    if failure and not results.missing:  # It may have had a variant still to measure.
        results.missing[entry.rows[-1]] = {entry.system + AFTERWARDS: failure}
    return results


def _run(entry: Entry, python: str, plan: Plan, timeout: float) -> tuple[str, str | None]:
    command = [python, "-m", f"benchmarks.contestants.{entry.module}"]
    if entry.delay:
        command = _delayed(entry.delay, command)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)},
            **_ENVIRONMENT,
            **entry.allocator,
            **entry.environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "TMPDIR": scratch,
            "HOME": scratch,  # Some peers leave files there.
            PLAN_VARIABLE: json.dumps(dataclasses.asdict(plan)),
        }
        process = subprocess.Popen(
            [*_ISOLATED, *command] if _can_isolate() else command,
            env=environment,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            failure = f"it ended with status {code}" if (code := process.wait(timeout)) else None
        except subprocess.TimeoutExpired:
            failure = f"it did not finish in {timeout:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        errors.seek(0)
        if failure and (log := errors.read().strip()):
            with tempfile.NamedTemporaryFile(
                "w", prefix="bench-", suffix=".log", delete=False
            ) as f:
                f.write(log)
            failure += f": {log.splitlines()[-1][:200]} (see {f.name})"
        return output.read(), failure


def _delayed(delay: float, command: list[str]) -> list[str]:
    return [sys.executable, "-m", "benchmarks.delaying", str(delay), *command]


def _processor() -> str:
    names = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def _reason_to_skip(entry: Entry, python: str) -> str | None:
    if entry.device == "gpu":
        return _lack_of_gpus(python)
    return _lack_of_delay(entry.delay) if entry.delay else None


@functools.cache
def _lack_of_delay(delay: float) -> str | None:
    if not _can_isolate():
        return "a delayed link needs a network namespace, and `unshare` cannot make one here"
    command = [*_ISOLATED, *_delayed(delay, ["true"])]
    trial = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if trial.returncode == 0:
        return None
    cause = trial.stderr.strip().rpartition("\n")[2]
    return f"a delayed link needs a TUN device and routing rules: {cause}"


@functools.cache
def _can_isolate() -> bool:
    return _output_of([*_ISOLATED, "true"]) is not None


@functools.cache
def _version(python: str, package: str) -> str | None:
    return _output_of(
        [python, "-c", f"import importlib.metadata as m; print(m.version({package!r}))"]
    )


@functools.cache
def _lack_of_gpus(python: str) -> str | None:
    """NCCL refuses two workers on one GPU."""
    question = (
        "import torch; print(torch.__version__, torch.version.cuda, torch.cuda.device_count())"
    )
    if (answer := _output_of([python, "-c", question])) is None:
        return "torch cannot be imported"
    version, cuda, count = answer.split()[-3:]
    if cuda == "None":
        return f"two GPUs are needed, and torch {version} is built without CUDA"
    return f"two GPUs are needed, and CUDA finds {count}" if int(count) < 2 else None


def _output_of(command: list[str]) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
