"""Flags that several commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from opmesh_runtime.base.device_spec import parse_devices
from opmesh_runtime.service.flags import FlagValues
from opmesh_runtime.service.settings import TOKEN_FILE, TOKEN_VARIABLE

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Has argparse show the ValueError's own message."""

    def check(text: str) -> T:
        try:
            return parse(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return check


def add_cluster_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", metavar="N", type=_count, default=2, help="default 2")
    parser.add_argument(
        "--ps", metavar="N", type=_count, default=0, help="parameter servers (default 0)"
    )
    parser.add_argument(
        "--devices",
        metavar="SPEC",
        type=checked(_devices),
        default="cpu:1",
        help="each task's devices, like cpu:2, gpu or xla:4 (default cpu:1)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def add_token_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        TOKEN_FILE.name, metavar="FILE", help=f"{TOKEN_FILE.help} (default: {TOKEN_VARIABLE})"
    )


def given(arguments: argparse.Namespace) -> FlagValues:
    """For reading the token and TLS from the same places as a service does."""
    texts = {name: text for name, text in vars(arguments).items() if isinstance(text, str)}
    return FlagValues({f"--{n.replace('_', '-')}": text for n, text in texts.items()}, os.environ)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _devices(text: str) -> str:
    parse_devices(text)
    return text
