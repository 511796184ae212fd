"""Reads a service's flags, each of which has an OPMESH_* variable."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from opmesh_runtime.base.errors import InvalidArgumentError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Flag(Generic[T_co]):
    """One setting, which a command-line flag or its OPMESH_* variable gives."""

    name: str
    #: What its value is called in the help. A flag without one is a switch.
    value: str | None
    #: Raises ValueError, with a whole sentence, for a bad value.
    parse: Callable[[str], T_co]
    default: T_co
    help: str

    @property
    def variable(self) -> str:
        return "OPMESH_" + self.name.removeprefix("--").replace("-", "_").upper()


@dataclass(frozen=True, repr=False)
class FlagValues:
    """What the command line and the environment say, not yet checked."""

    arguments: Mapping[str, str]
    environ: Mapping[str, str]

    def source(self, flag: Flag[object]) -> str:
        """The flag's name, or its variable's if that gives the value."""
        from_environ = flag.name not in self.arguments and self.environ.get(flag.variable)
        return flag.variable if from_environ else flag.name

    def get(self, flag: Flag[T]) -> T:
        """The flag wins over its variable, and an empty variable counts as unset."""
        text = self.arguments.get(flag.name, self.environ.get(flag.variable) or None)
        if text is None:
            return flag.default
        try:
            return flag.parse(text)
        except ValueError as problem:
            raise InvalidArgumentError(f"Bad {self.source(flag)}: {problem}") from None


def read(
    program: str,
    description: str,
    flags: Sequence[Flag[object]],
    argv: Sequence[str] | None,
    environ: Mapping[str, str],
) -> FlagValues:
    """Exits, as argparse does, for --help and for a flag that it does not know."""
    parser = argparse.ArgumentParser(
        prog=program,
        description=description,
        epilog="The cluster's token comes from OPMESH_TOKEN or --token-file.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for flag in flags:
        help = f"{flag.help} [{flag.variable}]"
        if flag.value is None:
            parser.add_argument(
                flag.name, dest=flag.name, action="store_const", const="1", help=help
            )
        else:
            parser.add_argument(flag.name, dest=flag.name, metavar=flag.value, help=help)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:  # Only the first, without its value: someone will try `--token SECRET`.
        parser.exit(2, f"{program}: Unknown argument {unknown[0].split('=')[0]}. See --help.\n")
    return FlagValues(vars(arguments), dict(environ))


def integer(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.strip().isdigit() and lowest <= int(text) <= highest):
            raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}.")
        return int(text)

    return parse


def seconds(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            raise ValueError(f"{text!r} is not a number of seconds from {lowest:g} to {highest:g}.")
        return value

    return parse


def one_of(choices: Mapping[str, T]) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if text.strip().lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}.")
        return choices[text.strip().lower()]

    return parse


switch = one_of({"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False})
