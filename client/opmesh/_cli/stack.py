"""`opmesh stack`: where every thread of every client's process on the workers is."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor

from opmesh._cli import options
from opmesh._cli.options import CoordinatorChannel
from opmesh._cli.status import printable, size
from opmesh_protos.v1.coordinator_pb2 import GetStatusResponse
from opmesh_protos.v1.report_pb2 import ProcessReport
from opmesh_runtime.base.collective_errors import listing
from opmesh_runtime.base.device_spec import DeviceSpec, matches, short_task
from opmesh_runtime.base.errors import InvalidArgumentError, NotFoundError, OpmeshError
from opmesh_runtime.status.summary import summarise, summarise_process

_MOST_AT_ONCE = 64


def add_to(commands: options.Commands) -> None:
    parser = commands.add_parser(
        "stack",
        help="show where every thread of each client's process on the workers is",
        description="Shows the Python stack of every thread of each client's process on a worker.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "target",
        nargs="?",
        metavar="TASK|CONTEXT",
        help="only this, like /job:worker/task:0, /job:ps or the start of a context's id",
    )
    CoordinatorChannel.add_flags(parser)
    parser.set_defaults(command=_stack)


def _stack(arguments: argparse.Namespace) -> int:
    with CoordinatorChannel(arguments) as coordinator, ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        tasks, context = _choose(coordinator.status(), arguments.target)
        answers = [pool.submit(coordinator.stacks, task, context) for task in tasks]
        processes, failures = list[ProcessReport](), []
        for answer in answers:
            try:
                processes += answer.result()
            except OpmeshError as error:
                failures.append(f"opmesh: {printable(error.message)}\n")
    if arguments.json:
        fields = [
            dataclasses.asdict(summarise_process(p)) | {"stacks": p.stacks} for p in processes
        ]
        print(json.dumps(fields, indent=2))
    elif processes or not failures:
        print("\n\n".join(map(_render, processes)) or "No client has a process there.")
    sys.stderr.writelines(failures)
    return 1 if failures else 0


def _choose(status: GetStatusResponse, target: str | None) -> tuple[list[str], int]:
    """The tasks to ask, and the context to ask about or 0."""
    live = [task.endpoint.task for task in status.tasks if task.alive]
    if target is None:
        return live, 0
    if ":" not in target:
        ids = [context.id for context in summarise("", status).contexts]
        if len(found := [id for id in ids if id.startswith(target.lower())]) != 1:
            raise NotFoundError(
                f"{target!r} is not the start of exactly one context's id, nor a task like "
                f"/job:worker/task:0. The contexts are: {listing(ids) or 'none'}."
            )
        return live, int(found[0], 16)
    try:
        wanted = dataclasses.replace(
            DeviceSpec.from_string(target), device_type=None, device_index=None
        )
    except ValueError as problem:
        raise InvalidArgumentError(str(problem)) from None
    if not (chosen := [task for task in live if matches(wanted, DeviceSpec.from_string(task))]):
        names = listing(list(map(short_task, live))) or "none"
        raise NotFoundError(f"No live task matches {target}. The live ones are: {names}.")
    return chosen, 0


def _render(report: ProcessReport) -> str:
    process = summarise_process(report)
    client = f" ({process.client})" if process.client else ""
    heading = (
        f"== {process.task}, context {process.context}{client}: "
        f"pid {process.pid}, {size(process.bytes)}"
    )
    return "\n".join(map(printable, [heading, *report.stacks.splitlines()]))
