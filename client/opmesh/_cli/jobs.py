"""`opmesh jobs`, `logs`, `cancel`, `download` and `delete`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opmesh._cli import options
from opmesh._cli.status import printable, size, table
from opmesh._jobs.client import JobsClient, summarise
from opmesh._jobs.download import download
from opmesh_protos.v1.jobs_pb2 import GetJobResponse, JobRecord
from opmesh_runtime.base.collective_errors import listing
from opmesh_runtime.base.errors import CancelledError, UnavailableError
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.jobs.records import state_of, title_of

# A wait that has lasted this many seconds says what it is for.
_QUIET_SECONDS, _CANCEL_SECONDS = 5.0, 20.0
_VALUES_LISTED, _EVENTS_LISTED = 3, 20
# What a log must not do to a terminal: anything but colours, and what progress bars need.
_CONTROL = re.compile(
    rb"\x1b(?!\[[0-9;]*[mAK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f]|\xc2[\x80-\x9f]"
)

_Command = Callable[[JobsClient, argparse.Namespace], int]


def add_to(commands: options.Commands) -> None:
    def add(name: str, run: _Command, help: str, nargs: str | None = None) -> Any:
        def command(arguments: argparse.Namespace) -> int:
            with options.connect(arguments) as coordinator:
                return run(JobsClient(coordinator), arguments)

        description = f"{help[0].upper()}{help[1:]}."
        parser = commands.add_parser(name, help=help, description=description, allow_abbrev=False)
        parser.add_argument("job", metavar="JOB", nargs=nargs, help="an id, its start, or a name")
        options.add_cluster_flags(parser)
        parser.set_defaults(command=command)
        return parser

    options.add_json(add("jobs", _jobs, "list the jobs, or describe one", nargs="?"))
    logs = add("logs", _logs, "print a job's log")
    logs.add_argument("--follow", "-f", action="store_true", help="go on until the job has ended")
    add("cancel", _cancel, "end a job: it gets SIGTERM, and SIGKILL 10 s later")
    fetch = add("download", _download, "fetch the files that a job has written")
    fetch.add_argument("folder", metavar="DIR", type=Path, help="where to put them")
    fetch.add_argument("--overwrite", action="store_true", help="replace files that differ")
    add("delete", _delete, "remove the record, the log and the files of a job that has ended")


def follow(client: JobsClient, id: str) -> JobRecord:
    """Prints its log until it has ended, also through restarts of the coordinator."""
    start = 0
    for attempt in _through_outages():
        with attempt:
            _await(client, id, lambda job: bool(job.started or job.ended), _QUIET_SECONDS)
            for piece in client.log(id, start, follow=True):
                _print_log(piece.data)
                start = piece.next
            job = client.get(id).job
            break
    return job


def exit_code_of(job: JobRecord) -> int:
    """It says why, where the script's own output does not."""
    if job.outcome == JobRecord.OUTCOME_CANCELLED or not job.HasField("exit_code"):
        _say(f"Job {job.id} has ended. {job.reason}")
    return job.exit_code or int(job.outcome != JobRecord.OUTCOME_SUCCEEDED)


def _jobs(client: JobsClient, arguments: argparse.Namespace) -> int:
    if arguments.job is None:
        summaries = client.summaries(brief=not arguments.json)
        rows = table("ID NAME STATE WORKERS PRIORITY TIME STATUS", list(map(_row, summaries)))
        lines = rows or ["No jobs. `opmesh submit SCRIPT` starts one."]
    else:
        found = client.get(client.find(arguments.job).id)
        summaries = [summarise(found.job, found.progress)]
        lines = _description(summaries[0], found)
    print(json.dumps(summaries, indent=2) if arguments.json else "\n".join(map(printable, lines)))
    return 0


def _logs(client: JobsClient, arguments: argparse.Namespace) -> int:
    job = client.find(arguments.job)
    if arguments.follow:
        follow(client, job.id)
    else:
        for piece in client.log(job.id):
            _print_log(piece.data)
        if not job.started and sys.stderr.isatty():
            _say(f"Job {job.id} has not started. {job.reason}")
    return 0


def _cancel(client: JobsClient, arguments: argparse.Namespace) -> int:
    job = client.find(arguments.job)
    client.cancel(job.id)
    for attempt in _through_outages():
        with attempt:
            job = _await(client, job.id, lambda job: bool(job.ended), _CANCEL_SECONDS)
            break
    state = state_of(job)
    print(
        printable(f"Job {title_of(job)} {'is' if state == 'cancelled' else 'had already'} {state}.")
    )
    return 0


def _download(client: JobsClient, arguments: argparse.Namespace) -> int:
    job = client.find(arguments.job)
    tree = download(client, job.id, arguments.folder, arguments.overwrite)
    sizes = [entry.size for entry in tree.entries if entry.HasField("digest")]
    so_far = "" if job.ended else " so far"
    if sizes:
        files = f"{len(sizes):,} file{'s' * (len(sizes) != 1)}, {size(sum(sizes))}"
        print(printable(f"{arguments.folder} has what job {title_of(job)} wrote{so_far}: {files}."))
    else:
        print(printable(f"Job {title_of(job)} has written no files{so_far}."))
    return 0


def _delete(client: JobsClient, arguments: argparse.Namespace) -> int:
    job = client.find(arguments.job, strict=True)
    client.delete(job.id)
    print(printable(f"Deleted job {title_of(job)}."))
    return 0


def _await(
    client: JobsClient, id: str, condition: Callable[[JobRecord], bool], quiet: float
) -> JobRecord:
    speak_from, said, backoff = time.monotonic() + quiet, "", Backoff(0.05, 1.0)
    while not condition(job := client.get(id).job):
        reason = "Its workers are sending its files." if job.outcome else job.reason
        if job.unfenced:
            reason = "Its script may still be running on a worker that was cut off."
        if time.monotonic() > speak_from and reason != said:
            _say(f"Waiting for job {id}. {(said := reason)}")
        backoff.wait()
    return job


def _through_outages() -> Iterator[contextlib.AbstractContextManager[None]]:
    """Scopes for one attempt after another. Each swallows the coordinator's absence."""
    said = False

    @contextlib.contextmanager
    def attempt() -> Iterator[None]:
        nonlocal said
        try:
            yield
        except (UnavailableError, CancelledError) as error:
            if not said:
                said = True
                _say(f"{error.message} This goes on if it comes back. Ctrl-C stops waiting.")

    return (attempt() for _ in Backoff(0.2, 2.0))


def _print_log(data: bytes) -> None:
    sys.stdout.buffer.write(_CONTROL.sub(b"?", data) if sys.stdout.isatty() else data)
    sys.stdout.buffer.flush()


def _say(text: str) -> None:
    print(f"opmesh: {printable(text)}", file=sys.stderr)


def _row(job: dict[str, Any]) -> list[str]:
    values = ", ".join(_values(job)[:_VALUES_LISTED])
    cells = job["id"], job["name"], job["state"], _workers(job), job["priority"], _time(job)
    return [*map(str, cells), job["reason"] or values or "-"]


def _description(job: dict[str, Any], found: GetJobResponse) -> list[str]:
    facts = {
        "Job": title_of(found.job),
        "State": f"{job['state']}. {job['reason']}" if job["reason"] else job["state"],
        "Command": shlex.join(job["command"]),
        "Workers": f"{_workers(job)}{': ' * bool(job['tasks'])}{listing(job['tasks'])}",
        "Rank 0 on" if job["min_ranks"] else "Script on": job["host"],
        "Priority": str(job["priority"]),
        "Restarts": f"{job['restarts']} of {job['max_restarts']}",
        "Time": _time(job),
        "Exit code": None if job["exit_code"] is None else str(job["exit_code"]),
        "Progress": ", ".join(_values(job)),
    }
    # Of several saves in a row only the last matters, and they would crowd the rest out.
    runs = itertools.groupby(found.progress.events, lambda event: event.kind == "save")
    kept = [event for saves, run in runs for event in (list(run)[-1:] if saves else run)]
    events = ["(The dashboard has the earlier events.)"] * (len(kept) > _EVENTS_LISTED) + [
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(event.time))}  {event.text}"
        for event in kept[-_EVENTS_LISTED:]
    ]
    lines = [f"{name + ':':<11}{text}" for name, text in facts.items() if text]
    return [*lines, *[""] * bool(events), *events]


def _values(job: dict[str, Any]) -> list[str]:
    def shown(value: float) -> str:
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"

    return [f"{name} {shown(float(value))}" for name, value in job["report"].items()]


def _workers(job: dict[str, Any]) -> str:
    unit = "ranks" if job["min_ranks"] else "workers"
    least, most = job[f"min_{unit}"], job[f"max_{unit}"]
    bounds = least if least == most else f"{least}:{most or 'all'}"
    if job["min_ranks"] and not job["ended"]:
        return f"{job['ranks'] if job['state'] == 'running' else 0} of {bounds} ranks"
    return "-" if job["ended"] else f"{job['workers']} of {bounds}"


def _time(job: dict[str, Any]) -> str:
    """For how long it has run or, until it starts, waited."""
    seconds = max((job["ended"] or time.time()) - (job["started"] or job["submitted"]), 0)
    return f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{int(seconds % 60):02}"
