"""`opmesh status`: what the cluster holds, and who is waiting for whom."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import time

from opmesh._cli import options, tables
from opmesh._cli.coordinator import Coordinator
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.status.summary import summarise

_REFRESH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_to(commands: options.Commands) -> None:
    parser = commands.add_parser(
        "status",
        help="show tasks, memory, clients, groups, and who is waiting for whom",
        description="Shows tasks, devices, memory, contexts, groups, and who is waiting for whom.",
        allow_abbrev=False,
    )
    Coordinator.add_flags(parser)
    parser.add_argument("--watch", action="store_true", help="show it every second, until Ctrl-C")
    parser.set_defaults(command=_status)


def _status(arguments: argparse.Namespace) -> int:
    with Coordinator(arguments) as coordinator:
        page = _page(coordinator, arguments)
        if arguments.watch:
            _watch(page, coordinator, arguments)
        print(page)
    return 0


def _watch(page: str, coordinator: Coordinator, arguments: argparse.Namespace) -> None:
    """Outlasts the coordinator's restarts, once it has been reached."""
    while True:
        if not arguments.json:
            page = _CLEAR_SCREEN + page if sys.stdout.isatty() else page + "\n"
        print(page, flush=True)
        time.sleep(_REFRESH_SECONDS)
        try:
            page = _page(coordinator, arguments)
        except UnavailableError as error:
            page = json.dumps({"error": error.message}) if arguments.json else error.message


def _page(coordinator: Coordinator, arguments: argparse.Namespace) -> str:
    summary = summarise(coordinator.address, coordinator.status())
    if not arguments.json:
        return tables.render(summary)
    return json.dumps(dataclasses.asdict(summary), indent=None if arguments.watch else 2)
