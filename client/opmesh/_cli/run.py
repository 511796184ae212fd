"""`opmesh run`: a script against a fresh local cluster."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import sys

from opmesh._cli import options
from opmesh._cli.script import Script
from opmesh._cluster.processes import LocalProcesses, without_tls
from opmesh_runtime.base.errors import InvalidArgumentError


def add_to(commands: options.Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script against a fresh local cluster",
        description="Starts a local cluster, runs the script, and passes on its exit code. "
        "In the script, om.connect() needs no arguments.",
        usage="%(prog)s [--workers N] [--ps N] [--devices SPEC] SCRIPT [ARG...]",
        allow_abbrev=False,
    )
    options.add_cluster_size(parser)
    # One list for both, since argparse would drop a "--" that follows a positional of its own.
    parser.add_argument(
        "script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="a Python file and its arguments"
    )
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    _check_script(command)
    # Until the script starts, these unwind the stack. Then they are passed on to it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    cluster = LocalProcesses(arguments.workers, arguments.ps, arguments.devices)
    with contextlib.closing(cluster):
        environ = without_tls(os.environ)
        environ |= {"OPMESH_ADDRESS": cluster.address, "OPMESH_TOKEN": cluster.token}
        environ.pop("OPMESH_TOKEN_FILE", None)
        with contextlib.closing(Script([sys.executable, "--", *command], environ)) as script:
            cluster.adopt(script.target)
            return script.wait()


def _check_script(command: list[str]) -> None:
    if not command:
        raise InvalidArgumentError("No script is named. Try `opmesh run train.py`.")
    path = command[0]
    if not os.path.exists(path) and re.fullmatch(r"python[\d.]*|torchrun", path):
        raise InvalidArgumentError(f"`opmesh run` starts Python itself. Leave out `{path}`.")
    if not os.path.exists(path):
        problem = "there is no such file"
    elif os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        problem = "it is a folder"
    elif not os.access(path, os.R_OK):
        problem = "it cannot be read"
    else:
        return
    raise InvalidArgumentError(f"Cannot run {path}: {problem}. Give the path of a Python script.")
